"""The step waits for the CPU: one rule over the budget, with the advice for each of its causes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.causes import Charge
from gpulab.analysis.findings import loaders, remedies
from gpulab.analysis.findings.case import Case, Finding, rule
from gpulab.analysis.findings.remedies import Costs, Remedy
from gpulab.analysis.sources import own_line, place
from gpulab.session.roles import source_of
from gpulab.session.summary_format import Place
from gpulab.units import format_share, format_time

FEWEST_WITHOUT_STEPS = 5
ALIKE_WITHIN = 1.5
UNRECORDED_SHARE = 0.2
MOST_OF_IT = 0.8
A_FEW_SAMPLES_NS = 1e6  # in all steps together, however often the sampler looks
WRAPPER = re.compile(r"<locals>|wrap|^inner$|^decorate|^\(backward\)$")
# Under a load, these may be a server's waits for its requests.
BLOCKED = (causes.SLEEP, causes.IO, causes.WAITING)
# Seen only once, these are most likely the end of the warm-up.
WARMS_UP = (causes.COMPILE, causes.ALLOCATION, causes.LOADING)
# Where our tracer lost calls along with their work, nothing shows where that was.
INCOMPLETE = """
SELECT 1 FROM losses UNION ALL SELECT 1 FROM warnings WHERE $1
UNION ALL SELECT 1 FROM processes WHERE capture = 'duty-cycle'
"""


class Stall(NamedTuple):
    causes: Sequence[str]
    title: str
    doing: str
    remedy: Callable[[Case, Costs], Remedy]
    tries: Sequence[str] = ()
    is_one_function: bool = False  # the same cause elsewhere needs another fix


STALLS = {
    "input-starved": Stall(
        [causes.DATA],
        "The step waits for its input",
        "a batch is loaded",
        loaders.remedy,
        tries=["workers=cpus", "pinned=on"],
    ),
    "cpu-bound": Stall(
        [causes.CPU],
        "The step waits for slow code on the CPU",
        "the CPU runs other code",
        remedies.for_slow_code,
        is_one_function=True,
    ),
    "sleep-or-io": Stall(
        BLOCKED,
        "The step waits for a sleep, a file, the network or a lock",
        "the thread is blocked",
        remedies.for_blocking,
        is_one_function=True,
    ),
    "logging": Stall(
        [causes.LOGGING],
        "Logging or metrics hold the step up",
        "values are logged or metrics computed",
        remedies.for_logging,
    ),
    "checkpoints": Stall(
        [causes.CHECKPOINT],
        "Saving checkpoints holds the step up",
        "a checkpoint is saved",
        remedies.for_checkpoints,
    ),
    "garbage-collection": Stall(
        [causes.GC],
        "Python's garbage collector holds the step up",
        "garbage is collected",
        remedies.for_collections,
    ),
    "recompiles": Stall(
        [causes.COMPILE],
        "The program keeps compiling",
        "code is compiled",
        remedies.for_recompiles,
    ),
    "allocator-stalls": Stall(
        [causes.ALLOCATION],
        "Memory is freed and allocated again in the step",
        "the driver allocates, frees or pins memory",
        remedies.for_allocations,
    ),
    "kernel-loading": Stall(
        [causes.LOADING],
        "Kernels are loaded, or graphs built, in the step",
        "the driver loads kernels or builds graphs",
        remedies.for_loading,
    ),
    "anomaly-mode": Stall(
        [causes.ANOMALY],
        "Anomaly detection is on",
        "autograd notes each operator's stack and checks each gradient",
        remedies.for_anomaly_mode,
    ),
    "gil-contention": Stall(
        [causes.GIL],
        "Another thread holds the GIL",
        "the stepping thread waits for the GIL",
        remedies.for_the_gil,
    ),
    "too-few-cores": Stall(
        [causes.CORES],
        "The program has too few cores",
        "the step, or a worker that it waits for, is ready to run and has no core",
        remedies.for_cores,
    ),
}


def stalled(stall: Stall, case: Case) -> Finding | None:
    budget = case.budget
    inside, between = (_costs(case, stall, each) for each in (budget.costs, budget.between_steps))
    costs: Costs = {c: inside.get(c, 0) + between.get(c, 0) for c in {**inside, **between}}
    if stall.is_one_function:
        costs = _in_costliest_function(case, costs)
    saved = sum(costs.values())
    is_chance = (
        source_of(budget.schema).is_our_tracer and saved * budget.step_count < A_FEW_SAMPLES_NS
    )
    if is_chance or not case.matters(saved) or (how_often := _how_often(case, costs)) is None:
        return _unrecorded(case) if causes.CPU in stall.causes else None
    remedy = stall.remedy(case, costs)
    lines = budget.sources.by_line((c.stack, ns) for c, ns in (remedy.blamed or costs).items())
    source = next((line for line, _ in lines if line), None)
    paused = sum(ns for charge, ns in between.items() if charge in costs)
    times = [case.part(saved - paused)] * (saved - paused >= 1)
    times += [f"{format_time(paused)} between steps"] * (paused >= 1)
    evidence = f"For {' and '.join(times)}, {stall.doing}{how_often}."
    where = _where(case, costs, source, lines[0][1] / saved) if not remedy.blamed else ""
    evidence = " ".join(filter(None, [evidence, where, remedy.evidence]))
    return Finding(stall.title, evidence, remedy.advice, saved, source, between_steps_ns=paused)


for name, each in STALLS.items():
    rule(name, each.tries, needs=())(partial(stalled, each))


def _costs(case: Case, stall: Stall, all_costs: Costs) -> Costs:
    """Choose a stall's costs. The GPU work that a side job launches would go with it."""
    is_confined, is_loading = loaders.is_confined(case, all_costs), _is_mostly_loading(all_costs)
    costs = {}
    for charge, ns in all_costs.items():
        cause = charge.cause
        if cause == causes.DATA and is_confined:
            cause = causes.CORES
        if (cause, charge.phase) == (causes.GC, causes.DATA) and is_loading:
            cause = causes.DATA
        if cause in causes.ON_GPU and set(stall.causes) <= set(causes.SIDE_JOBS):
            cause = case.meanings.of(charge.stack).cause or cause
        may_be_idle = case.is_serving and cause in (*BLOCKED, causes.DATA)
        if cause in stall.causes and not may_be_idle:
            costs[charge] = ns
    return costs


def _is_mostly_loading(costs: Costs) -> bool:
    """Say whether the loader's own code costs more than the collections that it sets off."""
    signs = {causes.DATA: 1, causes.GC: -1}
    return sum(ns * signs.get(c.cause, 0) for c, ns in costs.items() if c.phase == causes.DATA) > 0


def _in_costliest_function(case: Case, costs: Costs) -> Costs:
    functions: dict[object, dict[Charge, float]] = {}
    for charge, ns in costs.items():
        key = case.budget.sources.function(charge.stack) or _callee(case, charge.stack)
        # A whole model may run under one line of the user's, with a little Python everywhere.
        library = case.budget.sources.charged_frames(charge.stack)[1:]
        file = library[0]["file"] if library and charge.phase != causes.OTHER else None
        functions.setdefault((key, file), {})[charge] = ns
    return max(functions.values(), key=lambda own: sum(own.values()), default={})


def _how_often(case: Case, costs: Costs) -> str | None:
    """Say in which steps it happens, or nothing if it may not happen again."""
    occasions: Counter[int] = Counter()
    for charge, ns in costs.items():
        if charge.occasion is not None:
            occasions[charge.occasion] += round(ns)
    so_far = np.cumsum([ns for _, ns in occasions.most_common()])
    count = int(np.searchsorted(so_far, MOST_OF_IT * occasions.total())) + 1
    steps = case.budget.steps_of_a_process
    if case.steps["basis"] != "step":
        return "" if count >= MOST_OF_IT * FEWEST_WITHOUT_STEPS else None
    if steps == 1 or count > steps / 3 or occasions.total() < sum(costs.values()) / 2:
        return ""
    if count > 1:
        return f". That is an average: most of it falls in {count:,} of the {steps:,} steps"
    main = max(costs, key=costs.__getitem__)
    if main.cause in WARMS_UP or main.detail in ("automatic", "inferred") or not main.stack:
        return None
    return f". It happened once in {steps:,} steps, so measure more to learn its true average"


def _where(case: Case, costs: Costs, source: Place | None, share: float) -> str:
    callees: Counter[str] = Counter()
    for charge, ns in costs.items():
        line = case.budget.sources.line(charge.stack)
        if not source or (
            line and (line["file"], line["line"]) == (source["file"], source["line"])
        ):
            callees[_callee(case, charge.stack)] += round(ns)
    callee, ns = callees.most_common(1)[0]
    inside = f"`{callee}`" if callee and ns > callees.total() / 2 else ""
    if not source:
        return inside and f"Most of that is in {inside}."
    where = ", in ".join(filter(None, [f"`{place(own_line(source))}`", inside]))
    return f"{format_share(share)} of that is at {where}."


def _callee(case: Case, stack: int | None) -> str:
    """Name what the user's line called or, with no such line, the innermost range or operator."""
    sources, names = case.budget.sources, list[str]()
    for frame in sources.outwards(stack):
        # A worker's stack begins with that of the process that forked it.
        if sources.is_users(frame) or (frame["file"] or "").endswith("data/_utils/fetch.py"):
            return names[-1] if names else ""
        if not ("gpulab_hook" in (frame["file"] or "") or WRAPPER.search(frame["function"])):
            names.append(frame["function"][:80])
    return names[0] if names else ""


def _unrecorded(case: Case) -> Finding | None:
    """Find long gaps that recur, in a profile that does not show what the CPU did in them."""
    accounts, basis = case.budget.accounts, case.steps["basis"]
    is_ours = source_of(case.session.profile).is_our_tracer
    if not accounts.long_gaps or basis == "load" or case.session.query(INCOMPLETE, is_ours):
        return None
    gaps = accounts.long_gaps if basis == "step" else _alike(accounts.long_gaps)
    saved = case.idle_ns(sum(gaps), causes.UNEXPLAINED)
    recurs = case.step_count == 1 or MOST_OF_IT * sum(gaps) >= max(gaps, default=0)
    if not saved or saved < UNRECORDED_SHARE * case.step_ns or not recurs:
        return None
    return Finding(
        title="The GPU waits while the CPU does something else",
        evidence=(
            f"The CPU leaves the GPU without work {case.times(len(gaps))} in {case.scope}, for up "
            f"to {format_time(max(gaps))} while profiled. These long gaps add up to "
            f"{case.part(saved)}. The profile shows only the launches that end them."
        ),
        advice=remedies.SEE_THE_SERVER if case.is_serving else remedies.SEE_THE_CPU,
        most_saved_ns=saved,
        source=case.source(accounts.long_gap_stacks.items()),
    )


def _alike(gaps: list[int]) -> list[int]:
    """Return the costliest gaps of about one length. Those of a start-up are of all lengths."""
    ordered = np.sort(gaps)
    ends = np.searchsorted(ordered, ALIKE_WITHIN * ordered, "right")
    so_far = np.r_[0, np.cumsum(ordered)]
    is_frequent = ends - np.arange(len(ends)) >= FEWEST_WITHOUT_STEPS
    if not is_frequent.any():
        return []
    first = np.argmax((so_far[ends] - so_far[:-1]) * is_frequent)
    return list(ordered[first : ends[first]].tolist())
