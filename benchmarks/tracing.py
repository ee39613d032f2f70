"""What the tracer's benchmarks share: their contenders, and how long those are measured."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.turns import Contender, Turns, ratio, take_turns
from gpulab import Session, open_session
from gpulab.errors import GpulabError
from gpulab.project import project_root
from gpulab.readers.detect import reader_for
from gpulab.remote import commands
from gpulab.remote.provision import tracer_build
from gpulab.session.manifest import Manifest, Workload
from gpulab.session.tables import TableWriter

HERE = project_root() / "benchmarks"
IN_A_SET = 4  # processes for each contender, where the claim is a few percent


@dataclass(frozen=True)
class Bench:
    python: str
    tracer: str
    rounds: int
    folder: Path
    show: Callable[[str], None]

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
        return take_turns(contenders, self.folder, self.show, self.rounds)

    def run_until_narrow(
        self, contenders: dict[str, Contender], width: float, **length: Any
    ) -> list[Turns]:
        """Run new sets of processes, until each ratio to the first contender is known so closely.

        More turns would not do, since each process keeps a speed of its own. `rounds` is the most
        sets, and `length` says how long each takes turns.
        """
        several = {name: replace(each, processes=IN_A_SET) for name, each in contenders.items()}
        sets: list[Turns] = []
        while len(sets) < self.rounds:
            sets.append(take_turns(several, self.folder, self.show, **length))
            found = intervals(sets, next(iter(contenders))).values()
            if all(high - low < width for low, _, high in found):
                break
        return sets

    def read_trace(self) -> Session:
        folder = self.folder / "session"
        with TableWriter(folder / "trace/tables") as tables:
            reader_for(self.folder / "trace")[1](tables)
        Manifest(workload=Workload()).save(folder)
        return open_session(folder)


def intervals(sets: list[Turns], reference: str) -> dict[str, list[float]]:
    totals = [turns.totals for turns in sets]
    return {name: ratio(totals, name, reference) for name in totals[0] if name != reference}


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
