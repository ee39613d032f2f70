"""`with gpulab.record():` profiles the PyTorch code inside it, in the caller's own process."""

import importlib.util
import linecache
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

from gpulab.analysis.sources import AROUND
from gpulab.api.calls import analyze_quietly
from gpulab.api.opened import Session
from gpulab.errors import GpulabError
from gpulab.project import project_root
from gpulab.readers.hook_files import FOUND_STEPS, found_steps, read_pass
from gpulab.readers.pytorch_trace import read_pytorch_ranks
from gpulab.remote.workspace import excerpts
from gpulab.session.folder import TABLES, check_out_folder
from gpulab.session.manifest import Details, Manifest, Pass, Workload
from gpulab.session.step_names import FOUND_STEP
from gpulab.session.tables import TableWriter

HOOK = "gpulab_hook"
NO_BASELINE = (
    "No step was timed without the profiler, which slows Python code down but not kernels. For "
    "true times, run ten or more steps in the block, and call `step()` after each if there is no "
    "optimizer."
)
CUT_SHORT = "The block ran so many lines that only its start was profiled. Move set-up out of it."


class Recording:
    """A `with` block. Afterwards, `session` has its profile."""

    def __init__(self, out: str | os.PathLike[str] | None = None) -> None:
        self._out = os.fspath(out) if out else None
        self._block: Any = None
        self._session: Session | None = None

    def __enter__(self) -> Self:
        check_out_folder(self._out)
        block = _block_module()
        if sys.modules["torch"].autograd._profiler_enabled():
            raise GpulabError("Another profiler is running.", "End it first: only one can run.")
        self._scratch = tempfile.TemporaryDirectory(prefix="gpulab-")
        for name in ("baseline", "torch"):
            Path(self._scratch.name, name).mkdir()
        caller = sys._getframe(1)
        self._label = (
            f"the block at {Path(_named(caller.f_code.co_filename)).name}:{caller.f_lineno}"
        )
        self._block = block.Block(Path(self._scratch.name), caller, _named)
        return self

    def step(self) -> None:
        """End a step. A loop that calls `optimizer.step()` can do without this."""
        if not self._block:
            raise GpulabError("This recording is not running.", "Call step() inside its block.")
        if not self._block.mark_step():
            raise GpulabError(
                "The optimizer's steps have already been taken for the steps.",
                "Call step() once as the block's first line, too.",
            )

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Write the session, also for a loop that the user has interrupted."""
        block, self._block = self._block, None
        with self._scratch as folder:
            places = block.stop()
            if kind in (None, KeyboardInterrupt):
                _store(Path(folder), self._label, block, places)
                self._session = analyze_quietly(folder, self._out)

    @property
    def session(self) -> Session:
        if not self._session:
            raise GpulabError(
                "There is no session.", "One is written when the block ends without an error."
            )
        return self._session

    def _repr_html_(self) -> str | None:
        return self._session._repr_html_() if self._session else None


def record(out: str | os.PathLike[str] | None = None) -> Recording:
    """Profile the PyTorch code in a `with` block. `out` names the session's folder."""
    return Recording(out)


def _block_module() -> Any:
    """Import the code that runs inside any workload, which is not a part of this package."""
    if not importlib.util.find_spec("torch"):
        raise GpulabError("record() profiles PyTorch code, and torch is missing.", "Install it.")
    if HOOK not in sys.modules:
        first = project_root() / "workloads" / HOOK / "__init__.py"
        spec = importlib.util.spec_from_file_location(HOOK, first)
        assert spec
        sys.modules[HOOK] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{HOOK}.block")


def _named(file: str) -> str:
    """Give a notebook's cell the name that its tracebacks have, such as In[3]."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return str(cell[1]) if cell else file


def _store(folder: Path, label: str, block: Any, places: set[tuple[str, int]]) -> None:
    steps = [step for path in folder.glob(f"baseline/{FOUND_STEPS}") for step in found_steps(path)]
    has_baseline = any(step["name"] == FOUND_STEP for step in steps)
    if has_baseline:
        with TableWriter(folder / "baseline" / TABLES) as tables:
            read_pass(folder / "baseline", tables)
    with TableWriter(folder / "torch" / TABLES) as tables:
        read_pytorch_ranks(list(folder.glob("torch/torch-trace*")), tables, is_ours=True)
        for step in block.ranges:
            tables.add("ranges", process=0, domain="", **step)
        for message in [*[NO_BASELINE] * (not has_baseline), *[CUT_SHORT] * block.is_cut_short]:
            tables.add("warnings", message=message)
        _add_source_lines(tables, places)
    for path in folder.iterdir():
        if path.is_file():  # what the step counter tells a runner
            path.unlink()
    workload = Workload(file=label, details=Details(captured_with="with gpulab.record(): ..."))
    passes = dict.fromkeys([*["baseline"] * has_baseline, "torch"], Pass(state="imported"))
    Manifest(workload=workload, passes=passes, state="complete").save(folder)


def _add_source_lines(tables: TableWriter, places: set[tuple[str, int]]) -> None:
    wanted: dict[str, set[int]] = defaultdict(set)
    for file, line in places:
        wanted[file].update(range(line - AROUND, line + AROUND + 1))
    for file, numbers in wanted.items():
        text = "".join(linecache.getlines(file))
        for line, shown in excerpts.lines_of(text, sorted(numbers), {}):
            tables.add("source_lines", file=_named(file), line=line, text=shown)
