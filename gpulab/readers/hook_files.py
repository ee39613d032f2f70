"""Reads a pass of our own: the tracer's and the sampler's files, and what the hook wrote beside."""

import json
from pathlib import Path

from gpulab.readers.trace import PATTERN, Trace
from gpulab.session.step_names import FOUND_STEP, FOUND_WARMUP
from gpulab.session.tables import COLUMNS, Row, TableWriter

RESULT = "result.json"  # a built-in workload's
FOUND_STEPS = "steps-*.jsonl"
PROBED = "probes-*.json"  # what the probes found in each process of a user's program
OWN_MARKS = "own marks"
OWN_PROFILER = "own-profiler.txt"  # holds the line that starts it
OF_OWN_PROFILER = (
    "The program starts a profiler of its own at {}. That slows the steps which it covers, and "
    "only one profiler gets the GPU's records. Turn it off, and profile again."
)


def json_lines(path: Path) -> list[Row]:
    """Read the hook's rows, without a last one that was cut short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def found_steps(path: Path) -> list[Row]:
    """Return a process's steps and their warm-up, from the last source that had any measured.

    Steps that were then measured again are warm-up.
    """
    steps = json_lines(path)
    if not (last := next((step for step in reversed(steps) if step["name"] == FOUND_STEP), None)):
        return steps
    repeat = last.get("repeat", 0)
    return [
        step | {"name": FOUND_WARMUP} if step.get("repeat", 0) < repeat else step
        for step in steps
        if step.get("attempt") == last.get("attempt") and step.get("repeat", 0) <= repeat
    ]


def read_pass(folder: Path, tables: TableWriter) -> None:
    compiled = (json.loads(path.read_bytes()) for path in folder.glob("compiled-*.json"))
    trace = Trace(tables, [row for rows in compiled for row in rows])
    trace.read(list(folder.glob(PATTERN)))
    for path in sorted(folder.glob(FOUND_STEPS)):
        steps = found_steps(path)
        _add_ranges(trace, steps)
        _note_measured_marks(trace, [step for step in steps if step["name"] == FOUND_STEP])
    if (folder / RESULT).exists():
        _add_ranges(trace, json.loads((folder / RESULT).read_bytes())["ranges"])
    for path in folder.glob("gpu-steps-*.jsonl"):
        for step in json_lines(path):
            tables.add("gpu_steps", **step)
    for path in folder.glob("events-*.jsonl"):
        process = trace.process_with(path.stem.partition("-")[2]).number
        for event in json_lines(path):
            tables.add("events", process=process, **event | {"stack": trace.stack(event["stack"])})
    for path in (*folder.glob(PROBED), *folder.glob(RESULT)):
        found = json.loads(path.read_bytes())
        if "peak_memory_bytes" in found:
            tables.add("usage", **{key: found.get(key) for key in COLUMNS["usage"]})
        if (batch := found.get("batch")) and path.name != RESULT:
            tables.add("batches", pid=int(path.stem.partition("-")[2]), **batch)
    for path in folder.glob("no-samples.txt"):
        tables.add("warnings", message=f"The CPU was not sampled: {path.read_text()}.")
    for path in folder.glob(OWN_PROFILER):
        tables.add("warnings", message=OF_OWN_PROFILER.format(path.read_text()))
    trace.write_processes()


def _note_measured_marks(trace: Trace, measured: list[Row]) -> None:
    """Note which of the program's own marks count, where the hook has had to choose them."""
    if measured and (last := measured[-1]).get("counts_marks"):
        until_ns = last["start_ns"] + last["duration_ns"]
        trace.process_with(str(last["pid"])).measured_ns = measured[0]["start_ns"], until_ns


def _add_ranges(trace: Trace, ranges: list[Row]) -> None:
    """Add what Python has timed. A program's own marks are NVTX's, if the tracer saw those."""
    for timed in ranges:
        process = trace.process_with(str(timed.get("pid", f"rank {timed.get('rank')}")))
        known: Row = {
            "capture": "all",
            "rank": str(timed.get("rank")),
            "steps": timed.get("found_by"),
        }
        process.facts = known | process.facts
        if timed["start_ns"] + timed["duration_ns"] > float(process.facts.get("failed_ns", "inf")):
            continue  # it would pass for a step with an idle GPU
        if not (process.range_begins and timed.get("source", OWN_MARKS) == OWN_MARKS):
            trace.tables.add("ranges", process=process.number, domain="", **timed)
