"""comparison.json: the verdict on two sessions, with all that explains it."""

import os
import shlex
from dataclasses import dataclass, replace
from typing import Any

from gpulab.analysis import basis, hotspots
from gpulab.analysis.flame import Graph
from gpulab.analysis.steps import step_figures
from gpulab.comparison import changes, environment, statistics
from gpulab.comparison.judgement import Judgement, judge
from gpulab.comparison.timings import Timings, finished_passes, timings_of_both
from gpulab.errors import INVOKE, GpulabError
from gpulab.session.session import Session, open_session

FORMAT_VERSION = 1
ALIKE_PERIODS = 1.1  # in their number of kernels
OF_PERIODS = "Neither file marks steps, so a step here is one round of the kernels that repeat."
USUAL_ROUNDS = 10
OTHER_WORK = 1.15
INPUTS = {"command", "load", "env", "python", "data", "code", "fixes"}

Named = Session | str | os.PathLike[str]


@dataclass(frozen=True)
class Evidence:
    before: Timings
    after: Timings
    judgement: Judgement
    rounds: int | None = None


def compare(before: Named, after: Named) -> dict[str, Any]:
    """Compare two sessions or their folders as `invoke compare --json` does, writing nothing."""
    sessions = open_sides(before, after)
    return describe(*sessions, stored_evidence(*sessions))[0]


def open_sides(before: Named, after: Named) -> tuple[Session, Session]:
    """Open both. Periods that were found apart are compared only if they look like one loop."""
    old, new = _open_side(before), _open_side(after)
    if old.has_periods and new.has_periods:
        fewer, more = sorted(step_figures(side)["kernels"] or 0 for side in (old, new))
        if old.steps_taken_from == new.steps_taken_from or more <= ALIKE_PERIODS * fewer:
            return old, new
    old, new = (Session(s.folder, with_periods=False) if s.has_periods else s for s in (old, new))
    return old, new


def _open_side(named: Named) -> Session:
    session = open_session(named.folder if isinstance(named, Session) else named)
    require_finished_pass(session)
    return session


def require_finished_pass(session: Session) -> None:
    """Refuse a session with no finished pass, whose tables would pass for an idle run."""
    manifest = session.manifest
    if not finished_passes(session):
        again = ["analyze", manifest.workload.file] if manifest.workload.file else []
        finish = shlex.join([INVOKE, *(again or ["profile", "--resume", str(session.folder)])])
        raise GpulabError(
            f"{session.folder} has no finished pass: the session is {manifest.state}.",
            f"Finish it first: {finish}",
        )


def stored_evidence(before: Session, after: Session) -> Evidence:
    """Judge by the stored times. A busy host cannot explain a change that the work bears out."""
    old, new = timings_of_both(before, after)
    trusting = replace(old, unsteady=0), replace(new, unsteady=0)
    judgement = judge(*trusting)
    if judgement.verdict not in _verdicts_of_the_work(before, after):
        judgement = judge(old, new)
    return Evidence(old, new, judgement)


def _verdicts_of_the_work(before: Session, after: Session) -> set[str]:
    """Say which way GPU time, and the numbers of kernels and of operators, have clearly moved."""
    sides = []
    for session in (before, after):
        steps = step_figures(session)
        operators = None if steps["kernels"] else hotspots.operator_figures(session)
        count = operators and basis.of_host(session, "operators").mean(operators["count"])
        sides.append([steps["gpu_busy_ns"], steps["kernels"], count])
    ratios = [new / old for old, new in zip(*sides, strict=True) if old and new]
    return {"slower" if r > 1 else "faster" for r in ratios if max(r, 1 / r) > OTHER_WORK}


def describe(
    before: Session, after: Session, evidence: Evidence
) -> tuple[dict[str, Any], Graph | None]:
    """Return the comparison, and the data of its flame graph."""
    figures = [
        {
            "label": figure.label,
            "before_ns": figure.before_ns,
            "after_ns": figure.after_ns,
            "ratio": figure.estimate.ratio,
            "interval": [figure.estimate.low, figure.estimate.high],
        }
        for figure in evidence.judgement.figures
    ]
    explained, flame = changes.explain(before, after)
    differences = environment.differences(before, after)
    return {
        "format_version": FORMAT_VERSION,
        "verdict": evidence.judgement.verdict,
        "ratio": figures[0]["ratio"] if figures else None,
        "interval": figures[0]["interval"] if figures else None,
        "confidence": statistics.CONFIDENCE,
        "same_within": statistics.SAME_WITHIN,
        "rounds": evidence.rounds,
        "before": _side(before, evidence.before),
        "after": _side(after, evidence.after),
        "figures": figures,
        "notes": [
            *evidence.judgement.notes,
            *([OF_PERIODS] if before.has_periods else []),
            *_unfinished(before, after),
            *([] if evidence.rounds else _other_gpu(differences)),
            *_other_load(before, after, evidence),
        ],
        "next_step": _next_step(before, after, evidence),
        "changes": explained,
        "same_kernels": changes.kernel_match(before, after),
        "environment": differences,
    }, flame


def _side(session: Session, timings: Timings) -> dict[str, object]:
    return {
        "session": str(session.folder),
        "workload": session.manifest.workload.label,
        "basis": timings.basis,
        "timed_by": timings.timed_by,
        "processes": timings.processes,
        "peak_memory_bytes": timings.peak_memory_bytes,
    }


def _unfinished(*sessions: Session) -> list[str]:
    return [
        f"{session.folder.name} is not complete, so only its finished passes were timed."
        for session in {session.folder: session for session in sessions}.values()
        if session.manifest.state != "complete"
    ]


def _other_gpu(differences: list[environment.Difference]) -> list[str]:
    return [
        f"BEFORE ran on {row['before']} and AFTER on {row['after']}: the verdict includes that."
        for row in differences
        if (row["group"], row["name"]) == ("gpu", "name") and None not in row.values()
    ]


def _other_load(before: Session, after: Session, evidence: Evidence) -> list[str]:
    """Warn of other load on the host. It cannot decide: the workload's threads count too."""
    if evidence.rounds or evidence.judgement.verdict not in ("faster", "slower"):
        return []
    old, new = map(environment.busy_cpus, (before, after))
    if old is None or new is None:
        return []
    more_on_the_slow_side = new - old if evidence.judgement.verdict == "slower" else old - new
    if more_on_the_slow_side < max(0.5, 0.25 * old):
        return []
    return [
        f"{old:.1f} of the host's CPUs were busy before and {new:.1f} after. If other programs "
        "made that difference, they may have made this one too: --rounds would tell."
    ]


def _next_step(before: Session, after: Session, evidence: Evidence) -> str | None:
    if evidence.judgement.verdict != "unclear" or not evidence.judgement.figures:
        return None
    if before.manifest.workload.file or after.manifest.workload.file:
        return f"Record both programs with `{INVOKE} profile`, and compare them with --rounds."
    if evidence.judgement.figures[0].estimate.verdict != "unclear" and evidence.rounds:
        return None  # a note says why the verdict was withheld, and more rounds would not help
    rounds = max(USUAL_ROUNDS, 4 * (evidence.rounds or 0))  # which halves the interval
    folders = shlex.join([str(before.folder), str(after.folder)])
    if lack_their_code(before, after):
        return f"Profile each version with --command and --sync, then add --rounds {rounds}."
    return f"{INVOKE} compare {folders} --rounds {rounds}"


def lack_their_code(before: Session, after: Session) -> bool:
    """Run again, both would run today's files, which would hide an edit."""
    workload, other = before.manifest.workload, after.manifest.workload
    if workload.model:
        scripts = {each.details.get("scripts_hash") for each in (workload, other)} - {None}
        return workload.model == other.model and len(scripts) > 1
    old, new = (
        (m.workload.model_dump(include=INPUTS), m.plan and (m.plan.cwd, m.plan.device))
        for m in (before.manifest, after.manifest)
    )
    return old == new and before.folder != after.folder and not workload.code
