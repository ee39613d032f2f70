"""Sessions for tests to look at."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpulab import open_session
from gpulab.project import project_root
from gpulab.readers.detect import reader_for
from gpulab.session.manifest import Manifest, Pass, Workload
from gpulab.session.tables import TableWriter

INVOKE = [sys.executable, "-m", "invoke", "--search-root", str(project_root())]
FIXTURES = project_root() / "tests/fixtures"


def invoke(*arguments, **options):
    argv = [*INVOKE, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=600, **options)


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def failure_of(done):
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr.replace("| Traceback", ""), done.stderr
    return done.stderr


def session_from(**fillers):
    """A session whose passes are filled by these functions of a TableWriter."""
    folder = Path(tempfile.mkdtemp())
    for name, fill in fillers.items():
        with TableWriter(folder / name / "tables") as tables:
            fill(tables)
    Manifest(workload=Workload(command="test"), passes=dict.fromkeys(fillers, Pass())).save(folder)
    return open_session(folder)


def read(path):
    name, reader = reader_for(path)
    return session_from(**{name: reader})


def column(session, sql, *parameters):
    return [next(iter(row.values())) for row in session.query(sql, *parameters)]


def count(session, table):
    return column(session, f"SELECT count(*) FROM {table}")[0]


def sampled_ms(session):
    """The time of the samples by thread, state and functions, as in "outer > inner"."""
    frames = {row["frame"]: row for row in session.query("FROM frames")}
    totals = Counter()
    for row in session.query("FROM samples"):
        functions, frame = [], frames.get(row["stack"])
        while frame:
            functions.insert(0, frame["function"])
            frame = frames.get(frame["caller"])
        totals[row["thread"], row["state"], " > ".join(functions)] += row["duration_ns"]
    return {key: total / 1e6 for key, total in totals.items()}


def stacks_by_kernel(session):
    """For each kernel name, the [file, function, line] of its launch, innermost first."""
    frames = {row["frame"]: row for row in session.query("FROM frames")}
    launches = "SELECT name, calls.stack FROM kernels JOIN calls USING (process, correlation)"
    stacks = {}
    for launch in session.query(launches):
        stack, frame = [], frames.get(launch["stack"])
        while frame:
            stack.append([frame["file"], frame["function"], frame["line"]])
            frame = frames.get(frame["caller"])
        stacks[launch["name"]] = stack
    return stacks
