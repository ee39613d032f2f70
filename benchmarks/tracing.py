"""What the tracer's benchmarks share: their contenders, and how long those are measured."""

import json
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.turns import Contender, Figures, Group, Turns, ratio, running
from gpulab import Session, open_session
from gpulab.errors import GpulabError
from gpulab.project import project_root
from gpulab.readers.detect import reader_for
from gpulab.remote import commands
from gpulab.remote.provision import tracer_build
from gpulab.session.manifest import Manifest, Workload
from gpulab.session.tables import TableWriter

HERE = project_root() / "benchmarks"
PROCESSES = 4  # for each contender, where the claim is a few percent
SETTLING, SETTLING_ROUNDS = 2, 5  # after a tracer is loaded: in `round_seconds`, and then in turns


@dataclass(frozen=True)
class Bench:
    python: str
    tracer: str
    rounds: int
    folder: Path
    show: Callable[[str], None]
    round_seconds: float = 2  # where turns are too short to be counted

    def pytorch(self, workload: str, steps: int) -> Contender:
        argv = [self.python, "-m", "benchmarks.contender", workload, str(steps)]
        path = f"{project_root()}:{project_root() / 'workloads'}"
        return Contender(argv, {"PYTHONPATH": path, "PYTHONHASHSEED": "0"})

    def traced(self, plain: Contender, **settings: str) -> Contender:
        injected = dict.fromkeys(["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"], self.tracer)
        folder = {"GPULAB_TRACE_DIR": str(self.folder / "trace")}
        return Contender(plain.argv, {**plain.env, **injected, **folder, **settings})

    def floor(self, plain: Contender) -> Contender:
        library = str(_build_floor(self.folder))
        return Contender(plain.argv, {**plain.env, "CUDA_INJECTION64_PATH": library})

    def sampled(self, plain: Contender) -> Contender:
        """Trace as the trace pass does: with the sampler, whose gate is a path that exists."""
        folder = str(self.folder / "sampled")
        Path(folder).mkdir()
        sampler = json.dumps({"library": self.tracer, "folder": folder, "gate": folder})
        return self.traced(plain, GPULAB_TRACE_DIR=folder, GPULAB_SAMPLER=sampler)

    def run(self, contenders: dict[str, Contender]) -> Turns:
        with running(contenders, self.folder, self.show) as group:
            return group.take_turns(self.rounds)

    def untraced_at_first(
        self, plain: Contender, contenders: dict[str, Contender]
    ) -> AbstractContextManager[Group]:
        """Start each contender as the plain one. It gets its own variables when it is loaded."""
        env = {**plain.env, "GPULAB_BENCH_LOADS_LATER": "1"}
        waiting = {n: replace(each, env=env, later=each.env) for n, each in contenders.items()}
        return running(waiting, self.folder, self.show)

    def cost_of_loading(self, group: Group, names: Collection[str] = ()) -> Figures:
        """Time each process before and after it loads its tracer, and so as its own control."""
        seconds = self.rounds * self.round_seconds
        before = group.take_turns(seconds=seconds, only=names)
        group.load()
        group.take_turns(seconds=SETTLING * self.round_seconds)
        group.take_turns(SETTLING_ROUNDS)
        return group.take_turns(seconds=seconds, only=names).since(before)

    def read_trace(self) -> Session:
        folder = self.folder / "session"
        with TableWriter(folder / "trace/tables") as tables:
            reader_for(self.folder / "trace")[1](tables)
        Manifest(workload=Workload()).save(folder)
        return open_session(folder)


def several(contenders: dict[str, Contender]) -> dict[str, Contender]:
    return {name: replace(each, processes=PROCESSES) for name, each in contenders.items()}


def intervals(figures: Figures, reference: str) -> dict[str, list[float]]:
    return {name: ratio(figures, name, reference) for name in figures if name != reference}


def compile_program(argv: list[Any]) -> None:
    advice = "The benchmarks need the CUDA toolkit, with nvcc on the PATH."
    if not shutil.which(argv[0]):
        raise GpulabError(f"{argv[0]} is missing.", advice)
    commands.run(argv, f"{argv[0]} failed.", advice)


def _build_floor(folder: Path) -> Path:
    includes = tracer_build.installed_headers() or tracer_build.wheel_headers()
    cupti = next(
        path for include in includes for path in include.parent.glob("lib*/libcupti.so.1?")
    )
    library = folder / "libfloor.so"
    source = ["g++", "-O2", "-shared", "-fPIC", *(f"-I{i}" for i in includes), HERE / "floor.cpp"]
    compile_program([*source, cupti, f"-Wl,-rpath,{cupti.parent}", "-o", library])
    return library
