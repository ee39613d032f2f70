"""What the tracer costs, beside CUPTI's floor, Nsight Systems and torch.profiler."""

import json
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.analysis import Result
from benchmarks.turns import Contender, Turns, take_turns
from gpulab import Session, open_session
from gpulab.errors import GpulabError
from gpulab.project import project_root
from gpulab.readers.detect import reader_for
from gpulab.remote import commands
from gpulab.remote.provision import tracer_build
from gpulab.session.manifest import Manifest, Workload
from gpulab.session.tables import TableWriter

HERE = project_root() / "benchmarks"
STORM_LAUNCHES = 100_000
TRAINING_STEPS = 10
CLOSE_RIVALS = 2  # processes each for gpulab and the floor
CLOSE_CALL = 4  # processes for each contender, where the claim is a few percent
TOKENS_IN_A_STEP = 20
CONTINUOUS_STEPS = 2
CONTINUOUS_ROUNDS = 6
CONTINUOUS = {"GPULAB_DURATION": "500ms", "GPULAB_EVERY": "7s"}
NSYS_OPTIONS = ["-t", "cuda,nvtx", "-s", "none", "--cpuctxsw=none"]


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
        return take_turns(contenders, self.rounds, self.folder, self.show)

    def read_trace(self) -> Session:
        folder = self.folder / "session"
        with TableWriter(folder / "trace/tables") as tables:
            reader_for(self.folder / "trace")[1](tables)
        Manifest(workload=Workload()).save(folder)
        return open_session(folder)


def flan_t5(bench: Bench) -> Result:
    result = _against_peers(bench, bench.pytorch("generation", 1), is_pytorch=True)
    kernels = _kernels(bench.read_trace())
    for name, files in (("trace", "trace/*"), ("tables", "session/trace/tables/*")):
        size = sum(path.stat().st_size for path in bench.folder.glob(files))
        result[f"{name}_bytes_per_kernel"] = round(size / kernels, 1)
    return result


def over_floor(bench: Bench) -> Result:
    """Set the full trace of FLAN-T5 beside the floor. A turn is one token, for a host's speed
    changes within a step."""
    plain = bench.pytorch("tokens", 1)
    bench = replace(bench, rounds=bench.rounds * TOKENS_IN_A_STEP)
    ours = {"gpulab": bench.traced(plain), "gpulab, sampling": bench.sampled(plain)}
    contenders = {"floor": bench.floor(plain), **ours}
    turns = bench.run({n: replace(c, processes=CLOSE_CALL) for n, c in contenders.items()})
    return {"intervals": {name: turns.ratio(name, "floor") for name in ours}}


def training(bench: Bench) -> Result:
    return _against_peers(bench, bench.pytorch("training", TRAINING_STEPS), is_pytorch=True)


def storm(bench: Bench) -> Result:
    program = bench.folder / "storm"
    _compile(["nvcc", "-O2", "-arch=native", HERE / "storm.cu", "-o", program])
    result = _against_peers(bench, Contender([str(program), str(STORM_LAUNCHES)]), is_pytorch=False)
    launched = STORM_LAUNCHES * (bench.rounds + 1) * CLOSE_RIVALS
    return result | {"launched": launched, "lost": launched - _kernels(bench.read_trace())}


def continuous(bench: Bench) -> Result:
    """Time continuous mode over many turns, so that its windows fall evenly among them."""
    return _duty_cycle(replace(bench, rounds=bench.rounds * CONTINUOUS_ROUNDS), "auto")


def continuous_attached(bench: Bench) -> Result:
    """Time continuous mode with CUPTI never detached, as in programs with threads or graphs."""
    return _duty_cycle(bench, "never")


def _duty_cycle(bench: Bench, detach: str) -> Result:
    """Compare total times, since a median would pass over the turns that met a window."""
    plain = bench.pytorch("generation", CONTINUOUS_STEPS)
    traced = bench.traced(plain, **CONTINUOUS, GPULAB_DETACH=detach)
    turns = bench.run({"untraced": plain, "gpulab": traced})
    times, session = turns.times, bench.read_trace()
    # The process idles between its turns, so windows count only as far as it launched in them.
    (in_windows,) = session.query(
        "SELECT sum(gap) AS ns FROM ("
        " SELECT start_ns - lag(start_ns) OVER (ORDER BY start_ns) AS gap FROM calls"
        " WHERE start_ns > ?"
        ") WHERE gap < 5e6",
        turns.began_ns,
    )
    total = sum(times["gpulab"])
    return _ratios(times) | {
        "total_time_ratio": round(total / sum(times["untraced"]), 3),
        "share_of_time_traced": round(float(in_windows["ns"] or 0) / total, 3),
    }


BENCHMARKS = {
    "flan-t5": flan_t5,
    "over-floor": over_floor,
    "training": training,
    "storm": storm,
    "continuous": continuous,
    "continuous-attached": continuous_attached,
}


def _against_peers(bench: Bench, plain: Contender, is_pytorch: bool) -> Result:
    contenders = {
        "untraced": plain,
        "untraced again": plain,
        "floor": replace(bench.floor(plain), processes=CLOSE_RIVALS),
        "gpulab": replace(bench.traced(plain), processes=CLOSE_RIVALS),
        "nsys": Contender([_find_nsys(), "profile", *NSYS_OPTIONS, *plain.argv], plain.env),
    }
    for mode in ("cuda", "stacks") if is_pytorch else ():
        argv = [*plain.argv, "--torch-profiler", mode]
        contenders[f"torch.profiler, {mode}"] = Contender(argv, plain.env)
    return _ratios(bench.run(contenders).times)


def _ratios(times: dict[str, list[int]]) -> Result:
    untraced = times["untraced"]
    ratios = {
        name: _quartiles(turns, untraced) for name, turns in times.items() if name != "untraced"
    }
    return {"untraced_turn_ms": round(statistics.median(untraced) / 1e6, 1), "ratios": ratios}


def _quartiles(times: list[int], reference: list[int]) -> list[float]:
    per_round = [time / base for time, base in zip(times, reference, strict=True)]
    return [round(ratio, 3) for ratio in statistics.quantiles(per_round, method="inclusive")]


def _kernels(session: Session) -> int:
    return int(session.query("SELECT count(*) AS kernels FROM kernels")[0]["kernels"])


def _build_floor(folder: Path) -> Path:
    includes = tracer_build.installed_headers() or tracer_build.wheel_headers()
    cupti = next(
        path for include in includes for path in include.parent.glob("lib*/libcupti.so.1?")
    )
    library = folder / "libfloor.so"
    source = ["g++", "-O2", "-shared", "-fPIC", *(f"-I{i}" for i in includes), HERE / "floor.cpp"]
    _compile([*source, cupti, f"-Wl,-rpath,{cupti.parent}", "-o", library])
    return library


def _compile(argv: list[Any]) -> None:
    advice = "The benchmarks need the CUDA toolkit, with nvcc on the PATH."
    if not shutil.which(argv[0]):
        raise GpulabError(f"{argv[0]} is missing.", advice)
    commands.run(argv, f"{argv[0]} failed.", advice)


def _find_nsys() -> str:
    bundled = sorted(Path("/opt/nvidia").glob("nsight-*/**/target-linux-x64/nsys"))
    found = shutil.which("nsys") or (bundled and str(bundled[-1]))
    if not found:
        raise GpulabError("nsys, one of the peers, is missing.", "Install Nsight Systems.")
    return found
