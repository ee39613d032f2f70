"""One variant of a sweep: run it as sessions of one process each, and read its row from those."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from gpulab.comparison import statistics
from gpulab.comparison.judgement import START_UP_JITTER_NS
from gpulab.comparison.statistics import Process
from gpulab.comparison.timings import (
    LOAD,
    PROCESS,
    REQUEST,
    STEP,
    Timings,
    pooled,
    ratio_of_calls,
    timings,
)
from gpulab.errors import GpulabError
from gpulab.readers.hook_files import RESULT
from gpulab.remote.runner.control import LOG
from gpulab.session.manifest import Plan, Workload
from gpulab.session.session import open_session
from gpulab.session.step_clocks import clocks
from gpulab.session.tables import Row
from playbooks.passes.outcome import OUT_OF_GPU_MEMORY, NothingCaptured
from playbooks.profile import profile
from playbooks.staging import builtin
from playbooks.trials.price import gpu_of, price_of
from playbooks.trials.versions import Version, Versions, counted_timings
from playbooks.tuning.agreement import IDENTICAL, NOT_PROVED, WITHIN_ROUNDING

PLACES = ("device", "host")
FIX = "fix"  # the change whose value is some fixes, joined by +
PROVED = {IDENTICAL: "same", WITHIN_ROUNDING: "close", NOT_PROVED: "differ"}
SELECTED_LAB = "lab"
OUT_OF_MEMORY = re.compile(
    f"(?i)out of memory|can't allocate memory|is too large for|ALLOC_FAILED|{OUT_OF_GPU_MEMORY}"
)
# The largest difference between two variants' values, over the largest value.
SAME_WITHIN, CLOSE_WITHIN = 1e-3, 0.05
# With two, Student's paired interval is wider than that of sessions taken apart.
FEWEST_PAIRS = 3
PERCENTILES = (90, 95, 99)
# The first of these figures that a variant has gives its throughput.
ITEMS = {STEP: "step", REQUEST: "request", LOAD: "load", PROCESS: "run"}
UNKNOWN = (
    *("problem", "workload", "gpu", "slice", "item", "items_per_second", "latency_ns"),
    *(f"p{percent}_ns" for percent in PERCENTILES),
    *("peak_memory_bytes", "usd_per_million", "price", "finite"),
    *("gain", "interval", "verdict", "outputs", "margin"),
)

Changes = dict[str, str]


@dataclass
class Variant:
    changes: Changes
    findings: list[str] = field(default_factory=list)  # those that suggest it
    sessions: list[str] = field(default_factory=list)
    runs: list[Timings] = field(default_factory=list)
    facts: Row = field(default_factory=dict)  # of its row: all but the times
    outputs: dict[str, Any] | None = None
    proved: str | None = None  # how a fix's results compare with the original's

    @property
    def has_failed(self) -> bool:
        return bool(self.facts.get("problem"))

    @property
    def works(self) -> bool:
        return bool(self.runs) and not self.has_failed

    def run(self, workload: Workload, plan: Plan, folder: Path, price: float | None) -> None:
        """Run the variant one more time. A failure is recorded, and is a row like any other."""
        changed, plan = _changed(workload, plan, self.changes)
        try:
            if changed.model and (problem := builtin.clash(changed.model, changed.options)):
                raise GpulabError(problem, "")
            profile(changed, plan, str(folder))
            self._read(folder, price)
            self.runs[-1] = _by_kernels(changed, plan, folder) or self.runs[-1]
        except GpulabError as error:
            self.facts = _failure(folder, error)
        if changed.code:  # later runs get this content, though its folder be edited meanwhile
            workload.code = changed.code.model_copy(update={"host_folder": None})
        if folder.exists():
            self.sessions.append(folder.name)

    def prove(self, versions: Versions) -> None:
        version = Version([*versions.original.fixes, *self.changes[FIX].split("+")])
        try:
            version.add(open_session(versions.folder.parent / self.sessions[0]))
            if not version.applied.keys() >= set(version.fixes):
                raise GpulabError("The fix found nothing to change.", "")
            self.proved = PROVED[versions.prove(version).verdict]
        except GpulabError as error:
            self.facts |= {"state": "failed", "problem": error.cause}

    def row(self, reference: "Variant", took_turns: bool) -> Row:
        """Return its row, with its gain over the reference and whether it computes the same."""
        row: Row = {"changes": self.changes, "findings": self.findings, "sessions": self.sessions}
        row |= {"session": next(iter(self.sessions), None), **dict.fromkeys(UNKNOWN), **self.facts}
        if not self.works:
            return row
        item, times = self._item_times()
        # By the mean: a loader's workers deliver in bursts, which a median would pass over.
        per_second = 1e9 / statistics.typical(times, fmean)
        row |= {"item": item, "items_per_second": per_second, **_latencies(pooled(self.runs))}
        if row["price"]:
            row["usd_per_million"] = row["price"]["hourly_usd"] / 3600 / per_second * 1e6
        if self is reference or not reference.works:
            return row
        its_item, before = reference._item_times()
        if its_item != item:
            return row
        sides = pooled(reference.runs), pooled(self.runs)
        if work := ratio_of_calls(*sides):  # of all the steps, where items are counted in one
            before, times = (side.figures[STEP] for side in sides)
        if took_turns and len(before) == len(times) >= FEWEST_PAIRS:
            estimate = statistics.paired(before, times, fmean)
        else:
            jitter = START_UP_JITTER_NS if item in (ITEMS[PROCESS], ITEMS[LOAD]) else 0
            estimate = statistics.apart(before, times, fmean, jitter)
        estimate = estimate.for_equal_work(work or 1)
        outputs = agreement(reference.outputs, self.outputs or {}) if reference.outputs else None
        return row | {
            "gain": 1 / estimate.ratio,
            "interval": [1 / estimate.high, 1 / estimate.low],
            "verdict": estimate.verdict,
            "outputs": self.proved or outputs,
        }

    def _read(self, folder: Path, typed_price: float | None) -> None:
        session = open_session(folder)
        manifest = session.manifest
        # A server that refuses its requests answers them quickly.
        if problem := manifest.passes["baseline"].problem:
            raise GpulabError(problem, "")
        self.runs.append(counted_timings(session))
        if not ITEMS.keys() & pooled(self.runs).figures.keys():
            raise GpulabError(
                "Its runs timed no known amount of work.", "Mark the program's steps."
            )
        price, (gpu, profile) = price_of(manifest, typed_price), gpu_of(manifest)
        self.facts = {
            "state": "ok",
            "workload": manifest.workload.label,
            "gpu": manifest.workload.details.get("gpu", gpu),
            "slice": profile,
            "price": vars(price) if price else None,
            "peak_memory_bytes": self.runs[-1].peak_memory_bytes,
        }
        if manifest.workload.model:
            outputs = json.loads((folder / "baseline" / RESULT).read_bytes())["outputs"]
            self.outputs, self.facts["finite"] = outputs, outputs["finite"]

    def _item_times(self) -> tuple[str, list[Process]]:
        """Return what it works through, and for each process the times that one such item took."""
        runs = pooled(self.runs)
        figure = next(name for name in ITEMS if name in runs.figures)
        if figure == STEP and (count := runs.items_per_step):
            return runs.item, [[ns / count for ns in process] for process in runs.figures[STEP]]
        return ITEMS[figure], runs.figures[figure]


def agreement(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """Compare two outputs: same, close or differ, or None if their inputs were not the same."""
    if before["inputs"] != after["inputs"]:
        return None
    pairs = list(zip(before["values"], after["values"], strict=False))  # as many steps as both took
    error = max(abs(a - b) for a, b in pairs) / (max(abs(a) for a, _ in pairs) or 1)
    if before["tokens"] != after["tokens"] or error > CLOSE_WITHIN:
        return "differ"
    return "same" if error <= SAME_WITHIN else "close"


def _by_kernels(workload: Workload, plan: Plan, folder: Path) -> Timings | None:
    """Time marked steps by a trace, if it shows that the baseline timed only their queueing."""
    session = open_session(folder)
    has_gpu = session.manifest.host and session.manifest.host.gpus
    if not (workload.command and has_gpu and clocks(session, "baseline") == {"cpu"}):
        return None
    traced = Plan.model_validate(plan.model_dump(exclude={"id", "folder"}) | {"passes": ["trace"]})
    try:
        session = open_session(profile(workload, traced, str(folder / "traced"))["session"])
    except NothingCaptured:  # so nothing was queued
        return None
    return timings(session) if clocks(session, "trace") == {"kernels"} else None


def _changed(workload: Workload, plan: Plan, changes: Changes) -> tuple[Workload, Plan]:
    """Apply changes. What is not a place is a built-in's switch, or a command's variable."""
    places = {name: value for name, value in changes.items() if name in PLACES}
    workload = workload.model_copy(deep=True)
    settings = workload.options if workload.model else workload.env
    settings |= {name: value for name, value in changes.items() if name not in (*places, FIX)}
    workload.fixes += changes[FIX].split("+") if FIX in changes else []
    plan = Plan.model_validate(plan.model_dump(exclude={"id", "repeats"}) | places)
    plan.host = None if plan.host == SELECTED_LAB else plan.host
    return workload, plan


def _latencies(runs: Timings) -> Row:
    """Return the latencies of the steps, or those that a server's load printed."""
    if steps := runs.figures.get(STEP) or runs.figures.get(PROCESS):
        tails = np.percentile(np.concatenate(steps), PERCENTILES, method="inverted_cdf")
        return {"latency_ns": round(statistics.typical(steps, fmean))} | {
            f"p{percent}_ns": round(ns) for percent, ns in zip(PERCENTILES, tails, strict=True)
        }
    labels = {"latency_ns": "median latency"} | {f"p{p}_ns": f"p{p} latency" for p in PERCENTILES}
    printed = {key: runs.figures.get(label) for key, label in labels.items()}
    return {key: round(statistics.typical(times)) for key, times in printed.items() if times}


def _failure(folder: Path, error: GpulabError) -> Row:
    output = "".join(log.read_text(errors="replace") for log in folder.glob(f"*/{LOG}"))
    if "outputs are not finite" in output:
        problem = "Its outputs are not finite, so its speed would mean nothing."
        return {"state": "not finite", "finite": False, "problem": problem}
    state = "out of memory" if OUT_OF_MEMORY.search(f"{error.cause}\n{output}") else "failed"
    parts = [error.cause, *error.evidence.splitlines()[-1:], error.next_step]
    return {"state": state, "problem": " ".join(filter(None, parts))}
