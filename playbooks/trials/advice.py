"""From a session's findings to the switches worth trying."""

from collections.abc import Mapping, Sequence

from gpulab.analysis.findings import RULES
from gpulab.session.session import Session
from gpulab.session.tables import Row
from playbooks.staging import builtin, fit
from playbooks.trials.variants import Changes

MOST_WORKERS = 8
BATCH_GROWTH = 8
PROMISING = 1.15


def trials(session: Session, fixed: Mapping[str, str]) -> dict[tuple[str, str], list[str]]:
    """Return each change that applies and is not yet made, with the findings that suggest it."""
    workload = session.manifest.workload
    known = builtin.entry_of(str(workload.model)).switches
    current = workload.options | dict(workload.details.get("switches", {}))
    suited = _suited_values(session, current)
    found: dict[tuple[str, str], list[str]] = {}
    for finding in session.summary["findings"]:
        if finding["id"] not in RULES:
            continue
        for switch in RULES[finding["id"]].tries:
            name, _, value = switch.partition("=")
            value = suited.get(switch, value)
            if value and name in known and name not in fixed and current.get(name) != value:
                found.setdefault((name, value), []).append(finding["id"])
    return found


def seems_to_help(row: Row) -> bool:
    """Say whether a change is worth trying with others. One run seldom makes a gain certain."""
    is_promising = row["verdict"] == "unclear" and (row["gain"] or 0) > PROMISING
    return (row["verdict"] == "faster" or is_promising) and row["outputs"] != "differ"


def together(model: str, options: Mapping[str, str], rows: Sequence[Row]) -> Changes:
    """Combine the best value of each switch that helped by itself, as far as they do not clash."""
    changes: Changes = {}
    helped = filter(seems_to_help, rows)
    for row in sorted(helped, key=lambda row: -row["gain"]):
        joined = row["changes"] | changes
        if not builtin.clash(model, {**options, **joined}):
            changes = joined
    return dict(sorted(changes.items()))


def _suited_values(session: Session, current: Changes) -> Changes:
    """Choose values for this session's GPU, host and batch. An empty one cannot be tried."""
    host, devices = session.manifest.host, session.summary["devices"]
    is_modern = all(float(each["capability"] or fit.AMPERE) >= fit.AMPERE for each in devices)
    return {
        "batch=larger": str(int(current.get("batch", 1)) * BATCH_GROWTH),
        "dtype=half": "bf16" if is_modern else "fp16",
        "dtype=tf32": "tf32" if is_modern else "",
        "workers=cpus": str(min(host.cpus, MOST_WORKERS) if host else MOST_WORKERS),
    }
