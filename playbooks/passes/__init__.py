"""The passes of a session. CUPTI serves one tool in a process, so each is a run of its own."""

import re

from gpulab.errors import GpulabError, suggest
from gpulab.session.roles import kind_name
from playbooks.passes.kind import PassKind
from playbooks.passes.ncu import NCU
from playbooks.passes.nsys import NSYS
from playbooks.passes.proof import PROOF
from playbooks.passes.pytorch import TORCH
from playbooks.passes.tracer import BASELINE, SAMPLE, TRACE

# In the order in which they run.
PASSES = {
    "baseline": BASELINE,
    "trace": TRACE,
    "sample": SAMPLE,
    "proof": PROOF,
    "torch": TORCH,
    "nsys": NSYS,
    "ncu": NCU,
}


def kind_of(name: str) -> PassKind:
    return PASSES[kind_name(name)]


def parse_names(text: str | None) -> list[str]:
    names = re.findall(r"[^\s,;]+", (text or "").lower())
    for name in names:
        if name not in PASSES:
            raise GpulabError(f"There is no pass named {name!r}.", suggest(name, PASSES))
    return in_order(names, repeats=1)


def in_order(names: list[str], repeats: int) -> list[str]:
    """Order the passes. Repeats, named baseline2 and so on, run once there is a first report."""
    stems = {kind_name(name) for name in names} | ({"baseline"} if repeats > 1 else set())
    chosen = [name for name in PASSES if name in stems]
    first = [name for name in chosen if not PASSES[name].is_extra]
    more = [f"baseline{number}" for number in range(2, repeats + 1)]
    return [*first, *more, *chosen[len(first) :]]
