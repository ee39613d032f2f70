"""The table `source_lines`: the code around each line that launched work or took time in a pass.

Only a pass that has just run is given one. The files that an imported trace or a stored session
names are never read, since those could be any of the user's.
"""

import posixpath
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from gpulab.analysis.sources import AROUND, Sources
from gpulab.errors import GpulabError
from gpulab.hosts.agent import Agent
from gpulab.progress import warn
from gpulab.remote.workspace import excerpts
from gpulab.session.database import Database
from gpulab.session.manifest import Workload
from gpulab.session.tables import TableWriter
from playbooks.staging import secrets
from playbooks.staging.program import Program

TABLE = "source_lines"
MOST_PLACES = 500
STACKS = """
SELECT stack, sum(duration_ns)::BIGINT AS ns FROM (
    SELECT stack, duration_ns FROM {0}.calls UNION ALL SELECT stack, duration_ns FROM {0}.kernels
    UNION ALL SELECT stack, duration_ns FROM {0}.samples
    UNION ALL SELECT stack, greatest(duration_ns, 1e9) FROM {0}.events
    UNION ALL SELECT stack, bytes FROM {0}.allocations
) GROUP BY stack ORDER BY stack
"""


def keep(agent: Agent, folder: Path, name: str, workload: Workload, program: Program) -> None:
    """Fetch the lines from the host, and add them to the pass's tables."""
    session = Database(folder)
    if not session.is_stored("frames", name):
        return
    sources = Sources(session, name)
    wanted = _wanted(session, sources, name, program)
    try:
        found = agent.call(excerpts.read, list(wanted.values()), secrets.values(workload))
    except GpulabError as error:
        warn(f"The report will show no source lines. {error.cause}")
        return
    with tempfile.TemporaryDirectory(dir=folder / name, prefix=".") as unfinished:
        with TableWriter(Path(unfinished)) as tables:
            for file, lines in zip(wanted, found, strict=True):
                for line, text in lines:
                    tables.add(TABLE, file=sources.shown(file), line=line, text=text)
        for path in Path(unfinished).iterdir():
            path.rename(session.file_of(TABLE, name))


def _wanted(
    session: Database, sources: Sources, name: str, program: Program
) -> dict[str, excerpts.Wanted]:
    """Choose the lines of each file, around those that took longest."""
    places: Counter[tuple[str, int]] = Counter()
    for row in session.query(STACKS.format(name)):
        for frame in sources.charged_frames(row["stack"]):
            if frame["line"] and posixpath.isabs(frame["file"]):
                places[frame["file"], frame["line"]] += row["ns"] or 0
    lines: dict[str, set[int]] = defaultdict(set)
    for (file, line), _ in places.most_common(MOST_PLACES):
        lines[file].update(range(line - AROUND, line + AROUND + 1))

    # The pass's own copies are gone. They were made of a snapshot, or of the host's own files.
    snapshot = program.workspace and program.workspace["snapshot"]
    started_ns = session.manifest.passes[name].started_ns
    wanted: dict[str, excerpts.Wanted] = {}
    for file, numbers in lines.items():
        path = sources.shown(file)
        is_synced = not posixpath.isabs(path)
        wanted[file] = {
            "path": f"{snapshot}/tree/{path}" if is_synced else path,
            "lines": sorted(numbers),
            "unchanged_since_ns": None if is_synced else started_ns,
        }
    return wanted
