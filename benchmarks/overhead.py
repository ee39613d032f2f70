"""What a full trace costs, beside CUPTI's floor, Nsight Systems and torch.profiler."""

import shutil
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.analysis import Result
from benchmarks.tracing import HERE, Bench, compile_program, intervals, several
from benchmarks.turns import Contender, ratio
from gpulab import Session
from gpulab.errors import GpulabError

STORM_LAUNCHES, STORM_PROCESSES = 20_000, 8
TRAINING_STEPS = 10
CLOSE_RIVALS = 2  # processes each for gpulab, the floor and nsys
NSYS_OPTIONS = ["-t", "cuda,nvtx", "-s", "none", "--cpuctxsw=none"]


def flan_t5(bench: Bench) -> Result:
    result = _against_peers(bench, bench.pytorch("generation", 1), is_pytorch=True)
    kernels = _kernels(bench.read_trace())
    for name, files in (("trace", "trace/*"), ("tables", "session/trace/tables/*")):
        size = sum(path.stat().st_size for path in bench.folder.glob(files))
        result[f"{name}_bytes_per_kernel"] = round(size / kernels, 1)
    return result


def over_floor(bench: Bench) -> Result:
    """Set FLAN-T5's trace beside the floor, token by token: a host's speed changes in a step."""
    plain = bench.pytorch("tokens", 1)
    contenders = {
        "floor": bench.floor(plain),
        "gpulab, without stacks": bench.traced(plain, GPULAB_STACKS="none"),
        "gpulab": bench.traced(plain),
        "gpulab, sampling": bench.sampled(plain),
    }
    with bench.untraced_at_first(plain, {"untraced": plain} | several(contenders)) as group:
        return {"intervals": intervals(bench.cost_of_loading(group), "floor")}


def training(bench: Bench) -> Result:
    return _against_peers(bench, bench.pytorch("training", TRAINING_STEPS), is_pytorch=True)


def storm(bench: Bench) -> Result:
    program = bench.folder / "storm"
    compile_program(["nvcc", "-O2", "-arch=native", HERE / "storm.cu", "-o", program])
    plain = Contender([str(program), str(STORM_LAUNCHES)])
    result = _against_peers(bench, plain, is_pytorch=False, processes=STORM_PROCESSES)
    launched = STORM_LAUNCHES * (bench.rounds + 1) * STORM_PROCESSES
    return result | {"launched": launched, "lost": launched - _kernels(bench.read_trace())}


BENCHMARKS = {"flan-t5": flan_t5, "over-floor": over_floor, "training": training, "storm": storm}


def _against_peers(
    bench: Bench, plain: Contender, is_pytorch: bool, processes: int = CLOSE_RIVALS
) -> Result:
    nsys = Contender([_find_nsys(), "profile", *NSYS_OPTIONS, *plain.argv], plain.env)
    rivals = {"floor": bench.floor(plain), "gpulab": bench.traced(plain), "nsys": nsys}
    contenders = {"untraced": plain, "untraced again": plain}
    contenders |= {name: replace(each, processes=processes) for name, each in rivals.items()}
    for mode in ("cuda", "stacks") if is_pytorch else ():
        argv = [*plain.argv, "--torch-profiler", mode]
        contenders[f"torch.profiler, {mode}"] = Contender(argv, plain.env)
    turns = bench.run(contenders)
    over_nsys = {"gpulab over nsys": ratio(turns.means, "gpulab", "nsys")}
    return _ratios(turns.times) | {"intervals": over_nsys}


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


def _find_nsys() -> str:
    bundled = sorted(Path("/opt/nvidia").glob("nsight-*/**/target-linux-x64/nsys"))
    found = shutil.which("nsys") or (bundled and str(bundled[-1]))
    if not found:
        raise GpulabError("nsys, one of the peers, is missing.", "Install Nsight Systems.")
    return found
