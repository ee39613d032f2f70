"""compare --rounds: run both sides again in one place, in pairs, so that drift hits them alike."""

import itertools
import random
import time
from dataclasses import replace
from pathlib import Path

from gpulab.comparison.judgement import Judgement, gate, judge, why_incomparable
from gpulab.comparison.result import Evidence, lack_their_code
from gpulab.comparison.timings import Timings, pooled, timings
from gpulab.errors import GpulabError
from gpulab.progress import say
from gpulab.session.manifest import Pass, Plan, Workload
from gpulab.session.session import Session, open_session
from gpulab.session.step_clocks import baseline_ends_early
from playbooks.profile import profile
from playbooks.staging import consent
from playbooks.targets.connect import connect
from playbooks.trials import rerun, turns

SIDES = ("before", "after")
MOST_SECONDS = 300  # for rounds whose number is not given
ONE_HOST = "The rounds ran on one host, so the verdict leaves out how the sessions' hosts differ."
IN_PODS = "Each run had a pod of its own, perhaps on another node, which can widen the interval."


def running_order(rounds: int, chance: random.Random) -> list[tuple[int, int]]:
    """Let each side lead in half of the rounds, or going first would pass for speed."""
    pairs = [(0, 1), (1, 0)]
    return chance.sample(pairs * (rounds // 2) + chance.sample(pairs, rounds % 2), rounds)


class Rounds:
    """Two sessions that are ready to run again, in one place."""

    def __init__(
        self, sessions: tuple[Session, Session], host: str | None, folder: Path, yes: bool
    ) -> None:
        if lack_their_code(*sessions):
            raise GpulabError(
                "Neither session has a copy of its code, so rounds would run today's files on "
                "both sides.",
                "Profile each version with --command and --sync, or leave out --rounds.",
            )
        for session in sessions:
            rerun.check_runnable(session, yes)
        with connect(host, start=True, like=sessions[0].manifest) as target:
            self._sides = [rerun.fit(session.manifest, target, host) for session in sessions]
        for side, session in zip(self._sides, sessions, strict=True):
            side.plan.best_steps = rerun.best_steps(session)
        self._sessions, self._folder, self._is_in_pods = sessions, folder, target.pod
        self._timer = "trace" if any(map(baseline_ends_early, sessions)) else "baseline"
        self._runs: turns.Runs = ([], [])

    def fixed(self, rounds: int) -> Evidence:
        for side in itertools.chain(*running_order(rounds, random.Random())):
            self._run(side, f" of {rounds}")
        before, after = map(pooled, self._runs)
        return self._evidence(judge(before, after, interleaved=True))

    def until_decided(self, limit: float | None) -> Evidence:
        """Take turns until there is a verdict or, with a limit, until the gate is decided."""
        began = time.monotonic()

        def is_decided(judgement: Judgement) -> bool:
            if limit is None:
                return judgement.verdict != "unclear"
            return gate(judgement, limit) != "undecided"

        def has_time_for(rounds: int) -> bool:
            done = len(self._runs[0])
            return (time.monotonic() - began) * (done + rounds) / done < MOST_SECONDS

        against = 1 + (limit or 0)
        _, judgement = turns.until_clear(self._run, is_decided, has_time_for, against=against)
        return self._evidence(judgement)

    def _run(self, side: int, of_how_many: str = "") -> Timings:
        number, sessions, runs = len(self._runs[side]) + 1, self._sessions, self._runs
        say(f"Round {number}{of_how_many}: {SIDES[side]}", "bold")
        out = self._folder / f"{number}-{SIDES[side]}"
        run = _time(self._sides[side], self._timer, out)
        _require_recorded(sessions[side], sessions[1 - side], run.manifest.workload)
        runs[side].append(timings(run))
        if all(runs) and (reason := why_incomparable(runs[0][-1], runs[1][-1])):
            raise GpulabError("More rounds would give no verdict.", reason)
        return runs[side][-1]

    def _evidence(self, judgement: Judgement) -> Evidence:
        if self._is_in_pods:
            judgement = replace(judgement, notes=[*judgement.notes, IN_PODS])
        elif len({session.manifest.host_name for session in self._sessions}) > 1:
            judgement = replace(judgement, notes=[*judgement.notes, ONE_HOST])
        before, after = map(pooled, self._runs)
        return Evidence(before, after, judgement, len(self._runs[0]))


def why_not_unasked(sessions: tuple[Session, Session]) -> str | None:
    """Say why these may not run again without --rounds. Nothing may be billed, or be a surprise."""
    manifests = [session.manifest for session in sessions]
    plans = [manifest.plan for manifest in manifests if manifest.plan]
    if len(plans) < 2 or not all(map(consent.is_own, manifests)):
        return "they were not both recorded by you on this machine"
    if lack_their_code(*sessions):
        return "neither has a copy of its code"
    if any(m.workload.in_place or m.workload.shared for m in manifests):
        return "they may change your own files"
    if any(m.lab or plan.pod for m, plan in zip(manifests, plans, strict=True)):
        return "they ran in a lab or a cluster, which bills"
    if len({manifest.host_name for manifest in manifests}) > 1:
        return "they ran on different hosts"
    round_ns = sum(m.passes.get("baseline", Pass()).wall_ns or 0 for m in manifests)
    if turns.LOOKS[0] * round_ns > 2 * MOST_SECONDS * 1e9:
        return f"{turns.LOOKS[0]} rounds would take over {2 * MOST_SECONDS // 60} minutes"
    return None


def _time(side: rerun.Rerun, pass_name: str, out: Path) -> Session:
    plan = Plan(
        **side.plan.model_dump(
            include={"host", "pod", "cwd", "device", "timeout_seconds", "best_steps"}
        ),
        passes=[pass_name],
    )
    profile(side.workload.model_copy(deep=True), plan, str(out))
    return open_session(out)


def _require_recorded(session: Session, other: Session, ran: Workload) -> None:
    """Refuse a run whose installers fell back on other code or packages than were recorded."""
    recorded = session.manifest.workload
    if recorded.code and ran.code and recorded.code.content_hash != ran.code.content_hash:
        commit = f"commit {recorded.code.commit}" if recorded.code.commit else "that code"
        raise GpulabError(
            f"The code of {session.folder} is no longer on the host or in {recorded.code.folder}, "
            "so the rounds would judge other code.",
            f"Check out {commit} and profile it again on this host, or leave out --rounds.",
        )
    theirs = other.manifest.workload.packages
    if theirs and (lost := sorted(set(recorded.packages) - {*theirs, *ran.packages})):
        raise GpulabError(
            f"The sessions differ in {lost[0]}, which the host's Python no longer has.",
            "Give each side an environment of its own (--python, or --sync with a "
            "requirements.txt) and profile both again, or leave out --rounds.",
        )
