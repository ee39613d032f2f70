"""What is slow and what to try. A rule says nothing unless its evidence is clear.

To add a finding, write a function with `@rule` in any module of this package.
"""

import functools
import importlib
import pkgutil

from gpulab.analysis.findings.case import RULES, Case, Finding
from gpulab.analysis.model.memory import memory_of
from gpulab.session.summary_format import RankedFinding

__all__ = ["RULES", "find"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def find(case: Case) -> list[RankedFinding]:
    """Run the rules, and rank their findings by the time, and then the bytes, that they save."""
    has = functools.cache(case.has)
    rules = {name: rule for name, rule in RULES.items() if all(map(has, rule.needs))}
    if (memory := memory_of(case.session)) and memory.failure:  # its last steps are not typical
        rules = {name: rule for name, rule in rules.items() if "allocations" in rule.needs}
    checked = {name: rule.check(case) for name, rule in rules.items()}
    found = [(name, finding) for name, finding in checked.items() if finding]
    found.sort(key=lambda pair: (-pair[1].most_saved_ns, -pair[1].most_saved_bytes))
    return [_stored(case, name, finding) for name, finding in found]


def _stored(case: Case, name: str, finding: Finding) -> RankedFinding:
    stored = RankedFinding(
        id=name,
        title=finding.title,
        evidence=finding.evidence,
        advice=finding.advice,
        most_saved_ns=round(min(finding.most_saved_ns, case.step_ns + finding.between_steps_ns)),
        source=finding.source,
    )
    if finding.most_saved_bytes:
        stored["most_saved_bytes"] = round(finding.most_saved_bytes)
    if finding.between_steps_ns >= 1:
        stored["between_steps_ns"] = round(finding.between_steps_ns)
    if finding.process is not None:
        stored["process"] = finding.process
    return stored
