"""invoke bench: the tracer on this machine's GPU, and what needs no GPU."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import analysis, overhead, production, transfers, verdicts
from benchmarks.diagnosis import score
from benchmarks.model import agreement
from benchmarks.tracing import Bench
from benchmarks.tuning import gains
from gpulab.errors import GpulabError, suggest
from gpulab.progress import say, stage
from gpulab.remote.workspace import venvs
from playbooks.targets import prepare
from playbooks.targets.connect import connect

TRACER_ROUNDS = 12
WITHOUT_GPU: dict[str, Callable[[int | None, Path, analysis.Show], analysis.Result]] = {
    **analysis.SELF_CONTAINED,
    **analysis.WITH_SHARED_DATA,
    "compare": verdicts.measure,
    "upload": transfers.measure,
}
OF_SESSIONS = {"diagnosis": score.measure, "model": agreement.measure, "tune": gains.measure}
OF_THE_TRACER = overhead.BENCHMARKS | production.BENCHMARKS
WITH_GPU = [*OF_THE_TRACER, *OF_SESSIONS]
NAMES = [*WITH_GPU, *WITHOUT_GPU]
RANGES = {"ratios": "quartiles", "intervals": "95% interval"}


def bench(only: str | None, rounds: str | None, python: str | None) -> dict[str, Any]:
    chosen = (only or "").replace(",", " ").split()
    for name in chosen:
        if name not in NAMES:
            raise GpulabError(f"There is no benchmark {name!r}.", suggest(name, NAMES))
    if rounds and (not rounds.isdecimal() or int(rounds) < 2):
        raise GpulabError(f"--rounds cannot be {rounds!r}.", "Give a whole number, 2 or more.")
    turns = int(rounds) if rounds else None

    with connect("local") as target:
        gpu = next(iter(target.facts.gpus), None)
        names = chosen or _possible(has_gpu=bool(gpu))
        if traces := set(WITH_GPU) & set(names):
            if not gpu:
                raise GpulabError(
                    f"These benchmarks need a GPU: {', '.join(sorted(traces))}.",
                    f"Use a machine that has one. These need none: {', '.join(WITHOUT_GPU)}.",
                )
            if python:
                python = target.agent.call(venvs.find_python, name=python)
            python = python or prepare.workload_python(target, prepare.workload_pins(on_gpu=True))
            library = prepare.build_tracer(target)["library"]

    results: dict[str, analysis.Result] = {}
    for name in names:
        with stage(f"Benchmark {name}") as show, tempfile.TemporaryDirectory() as folder:
            if name in WITHOUT_GPU:
                results[name] = WITHOUT_GPU[name](turns, Path(folder), show)
            elif name in OF_SESSIONS:
                results[name] = OF_SESSIONS[name](str(python), Path(folder), show)
            else:
                setting = (str(python), library, turns or TRACER_ROUNDS, Path(folder), show)
                results[name] = OF_THE_TRACER[name](Bench(*setting))
        if name != names[-1]:  # a later one may fail, or be interrupted
            say(_table(results[name]))
    return {
        "gpu": gpu and gpu.name,
        "driver": gpu and gpu.driver,
        "rounds": turns or (TRACER_ROUNDS if traces - OF_SESSIONS.keys() else None),
        "benchmarks": results,
    }


def _possible(has_gpu: bool) -> list[str]:
    left_out = {} if has_gpu else {"a GPU": WITH_GPU}
    if not analysis.SHARED_DATA.is_dir():
        left_out[f"the traces in {analysis.SHARED_DATA}"] = list(analysis.WITH_SHARED_DATA)
    for need, names in left_out.items():
        say(f"Left out, for want of {need}: {', '.join(names)}.")
    return [name for name in NAMES if not any(name in names for names in left_out.values())]


def print_results(run: dict[str, Any]) -> None:
    print(f"{run['gpu']}, driver {run['driver']}" if run["gpu"] else "No GPU")
    for name, result in run["benchmarks"].items():
        print(f"\n{name}\n{_table(result)}")


def _table(result: analysis.Result) -> str:
    rows = list(_rows(result))
    width = max(26, *(len(label) + 2 for label, _ in rows))
    return "\n".join(f"  {label:<{width}}{shown}".rstrip() for label, shown in rows)


def _rows(result: analysis.Result, indent: str = "") -> Iterator[tuple[str, object]]:
    for key, value in result.items():
        if key in RANGES:
            yield from ((indent + name, _ratio(each, RANGES[key])) for name, each in value.items())
        elif isinstance(value, dict):
            yield indent + key.replace("_", " "), ""
            yield from _rows(value, indent + "  ")
        else:
            yield indent + key.replace("_", " "), value


def _ratio(values: list[float], range_name: str) -> str:
    low, middle, high = values
    return f"{middle:.3f}x ({range_name} {low:.3f} to {high:.3f})"
