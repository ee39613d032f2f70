"""invoke compare: a verdict on two sessions, a page that explains it, and a gate for CI."""

import os
import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from gpulab.common.cache import write_json
from gpulab.comparison import judgement, result
from gpulab.errors import GpulabError
from gpulab.progress import say, stage, warn
from gpulab.report import markdown
from gpulab.report.comparison import render
from gpulab.session.folder import check_out_folder
from gpulab.session.session import Session
from gpulab.units import parse_count
from playbooks.sessions import COMPARISON, locate

PAGE, MARKDOWN = "comparison.html", "comparison.md"
FEWEST_ROUNDS = 3
UNDECIDED = 2  # the exit status


class Limits(NamedTuple):
    time: float | None = None
    memory: float | None = None


def parse_limits(time: str | None, memory: str | None) -> Limits:
    typed = {"--fail-above": time, "--fail-memory-above": memory}
    return Limits(
        *(None if text is None else parse_limit(text, flag) for flag, text in typed.items())
    )


def compare(
    before: str,
    after: str,
    fail_above: str | None = None,
    rounds: str | None = None,
    host: str | None = None,
    out: str | None = None,
    yes: bool = False,
    fail_memory_above: str | None = None,
) -> dict[str, Any]:
    limits, count = parse_limits(fail_above, fail_memory_above), parse_rounds(rounds)
    if host and not count:
        raise GpulabError("--host says where --rounds runs.", "Add --rounds 10, or leave it out.")
    if out and (count or not _holds_only_a_comparison(Path(out).expanduser())):
        check_out_folder(out)
    sessions = result.open_sides(locate(before), locate(after))
    evidence = result.stored_evidence(*sessions)
    is_wanted = bool(count) or (count is None and is_open(evidence, limits))
    if is_wanted and not count:
        from playbooks.trials.rounds import why_not_unasked

        if reason := why_not_unasked(sessions):
            say(f"The sessions leave it open, and are not run again unasked: {reason}.", "dim")
            is_wanted = False
        else:
            say("The sessions leave it open, so both run again in turns. --rounds 0 prevents that.")
            host = plan.host if (plan := sessions[0].manifest.plan) else None
    folder = Path(out).expanduser().absolute() if out else _usual_folder(*sessions, is_wanted)
    if not is_wanted:
        return conclude(sessions, evidence, limits, folder)
    try:
        return by_rounds(sessions, count, host, limits, folder, yes)
    except GpulabError as error:
        if count:
            raise
        warn(f"They could not be run again. {error.cause}")
        return conclude(sessions, evidence, limits, folder)


def parse_rounds(text: str | None) -> int | None:
    if text is None:
        return None
    return 0 if text.strip() == "0" else parse_count("--rounds", text, FEWEST_ROUNDS)


def is_open(evidence: result.Evidence, limits: Limits) -> bool:
    """Say whether running both sides again could settle what their stored times do not."""
    judged = evidence.judgement
    if limits.time is not None:
        return judgement.gate(judged, limits.time) == "undecided"
    return bool(judged.figures) and judged.figures[0].estimate.verdict == "unclear"


def by_rounds(
    sessions: tuple[Session, Session],
    count: int | None,
    host: str | None,
    limits: Limits,
    folder: Path,
    yes: bool,
) -> dict[str, Any]:
    from playbooks.trials.interruption import explaining_ctrl_c
    from playbooks.trials.rounds import Rounds

    runs = folder / "rounds"
    kept = f"There is no verdict. The rounds that ran are sessions in {runs}"
    with explaining_ctrl_c(runs, kept):
        rounds = Rounds(sessions, host, runs, yes)
        evidence = rounds.fixed(count) if count else rounds.until_decided(limits.time)
        return conclude(sessions, evidence, limits, folder)


def conclude(
    sessions: tuple[Session, Session], evidence: result.Evidence, limits: Limits, folder: Path
) -> dict[str, Any]:
    with stage("Comparing"):
        comparison, flame = result.describe(*sessions, evidence)
        gates: dict[str, Any] = {"gate": None, "memory_gate": None}
        if limits.time is not None:
            state: str = judgement.gate(evidence.judgement, limits.time)
            gates["gate"] = {"fail_above": limits.time, "state": state}
        if limits.memory is not None:
            state = judgement.memory_gate(evidence.before, evidence.after, limits.memory)
            gates["memory_gate"] = {"fail_above": limits.memory, "state": state}
        unpassed = {gate["state"] for gate in gates.values() if gate} - {"passed"}
        comparison |= gates | {
            "ok": not unpassed,
            "exit_status": UNDECIDED if unpassed == {"undecided"} else int(bool(unpassed)),
            "page": str(folder / PAGE),
            "markdown": str(folder / MARKDOWN),
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / COMPARISON, comparison)
        (folder / PAGE).write_text(render(comparison, flame), encoding="utf-8", errors="replace")
        (folder / MARKDOWN).write_text(markdown.of_comparison(comparison), "utf-8", "replace")
    return comparison


def parse_limit(text: str, flag: str = "--fail-above") -> float:
    """Parse a percentage. It needs its sign: 0.05 or 5 may mean 5%, and a guess disarms a gate."""
    if not (typed := re.fullmatch(r"\+?([0-9]{1,6}(?:\.[0-9]+)?|\.[0-9]+)\s*%", text.strip())):
        raise GpulabError(
            f"{flag} cannot be {text!r}.", "Give a percentage with its sign: 5% or 2.5%."
        )
    return float(typed[1]) / 100


def _holds_only_a_comparison(folder: Path) -> bool:
    return {path.name for path in folder.glob("*")} - {MARKDOWN} == {PAGE, COMPARISON}


def _usual_folder(before: Session, after: Session, rounds: bool) -> Path:
    """Choose a folder. A plain comparison replaces the last; rounds are measurements, and stay."""
    if not os.access(after.folder, os.W_OK):
        return Path(tempfile.mkdtemp(prefix="gpulab-comparison-"))
    when = f"-rounds-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}" if rounds else ""
    return after.folder / "comparisons" / f"{before.folder.resolve().name}{when}"
