"""The loop of `tune`: profile, try what that suggests, keep what is faster and agrees, repeat."""

import time
from dataclasses import dataclass, field, replace

from gpulab.comparison.judgement import Judgement, judge
from gpulab.comparison.statistics import Estimate
from gpulab.errors import DiskFull, GpulabError, HostUnreachable
from gpulab.progress import warn
from playbooks.trials import turns
from playbooks.trials.versions import Version, Versions
from playbooks.tuning import agreement, fixes
from playbooks.tuning.fixes import FIXES
from playbooks.tuning.signs import Signs

TRIAL_LOOKS, FINAL_LOOKS = (3, 4, 6), (3, 5, 8)
# Less is not worth a change. A first run may miss it by more, the more the host's load matters.
LEAST_GAIN, NOISE_OF_A_RUN = 1.03, 0.15
# The runs that must fit in the budget after a trial: its proof, a profile, and the final rounds.
RESERVED_RUNS = 1 + 3 + 2 * FINAL_LOOKS[0]
NO_TIME = "The budget ran out before it could be tried."


@dataclass
class Trial:
    version: Version
    before: Version
    estimate: Estimate | None = None
    reason: str | None = None  # why it was not kept


@dataclass
class Search:
    versions: Versions
    signs: Signs  # of the best version so far
    trials: dict[str, Trial] = field(default_factory=dict)
    gain: Estimate | None = None
    exact: Version | None = None  # the best, less the fixes that lower precision
    exact_gain: Estimate | None = None

    def __post_init__(self) -> None:
        self.best, self.first_signs = self.versions.original, self.signs

    def run(self) -> None:
        while names := [n for n in fixes.suggested(self.signs) if self._is_worth_trying(n)]:
            began_with = self.best
            for name in names:
                self.trials[name] = trial = self._try(name)
                self.best = self.best if trial.reason else trial.version
            if self.best is began_with:
                break
            self._profile_again(began_with)
        if self.best is not self.versions.original:
            self._confirm()

    def _is_worth_trying(self, name: str) -> bool:
        """Try a fix again if its gain was too small to see, and the step has since halved."""
        if not (trial := self.trials.get(name)):
            return not any(name == kept or name in FIXES[kept].replaces for kept in self.best.fixes)
        was_unclear = trial.estimate and trial.estimate.verdict in ("same", "unclear")
        has_halved = self.best.runs[-1].mean_step_ns < trial.before.runs[-1].mean_step_ns / 2
        return bool(was_unclear and has_halved and self._has_time_for(1))

    def _try(self, name: str) -> Trial:
        trial = Trial(Version(fixes.with_fix(self.best.fixes, name)), self.best)
        try:
            trial.reason = self._why_not_faster(name, trial) if self._has_time_for(1) else NO_TIME
            if not trial.reason:
                trial.reason = self.versions.prove(trial.version).reason
        except (HostUnreachable, DiskFull):
            raise
        except GpulabError as error:
            said = [line for line in error.evidence.splitlines() if line.strip()][-1:]
            trial.reason = " ".join([error.cause, *said])[:400]
        if trial.reason:
            warn(f"{name} is not kept. {trial.reason}")
        return trial

    def _why_not_faster(self, name: str, trial: Trial) -> str | None:
        first = self.versions.time(trial.version)
        if name not in trial.version.applied:
            return "It found nothing to change."
        unsteady = self._unsteady_share()
        before, after = (
            replace(run, unsteady=min(run.unsteady, unsteady))
            for run in (self.best.runs[-1], first)
        )
        trial.estimate = _estimate(judge(before, after))
        may_gain = trial.estimate.ratio < 1 + NOISE_OF_A_RUN * before.unsteady
        is_open = trial.estimate.verdict == "unclear" and may_gain
        if is_open and self._has_time_for(2 * TRIAL_LOOKS[0]):
            trial.estimate = self._in_turns(self.best, trial.version, TRIAL_LOOKS, RESERVED_RUNS)
        elif is_open:
            return "The budget ran out before its gain was clear."
        if trial.estimate.verdict == "slower":
            return "It is slower."
        is_faster = trial.estimate.verdict == "faster" and trial.estimate.ratio * LEAST_GAIN < 1
        return None if is_faster else "It is not clearly faster."

    def _profile_again(self, began_with: Version) -> None:
        """Drop what the profile shows no sign of, or all of this round if memory now leaks."""
        after = Signs(self.versions.profile(self.best, self.signs.has_gpu))
        leaks = [
            any(f["id"] == "memory-leak" for f in s.summary["findings"])
            for s in (self.signs, after)
        ]
        added = [name for name in self.best.fixes if name not in began_with.fixes]
        for name in added:
            if leaks == [False, True]:
                self.trials[name].reason = "With it, memory grows in every step."
            elif not FIXES[name].took_effect(self.signs, after):
                self.trials[name].reason = "The profile shows no sign that it took effect."
        dropped = [name for name in added if self.trials[name].reason]
        if dropped == added:
            self.best = began_with
            return
        if dropped:
            self.best = Version([name for name in self.best.fixes if name not in dropped])
            after = Signs(self.versions.profile(self.best, self.signs.has_gpu))
        self.signs = after

    def _confirm(self) -> None:
        """Time the result in runs of its own, since those that chose it may have been lucky."""
        original, kept = self.versions.original, self.best.fixes
        reason = self.versions.prove(self.best).reason
        if not reason:
            self.gain = self._in_turns(original, self.best, FINAL_LOOKS, reserved=0)
            is_faster = self.gain.verdict == "faster"
            reason = None if is_faster else "In the final rounds, the gain did not hold."
        if reason:
            for name in set(kept) - set(original.fixes):
                self.trials[name].reason = reason
            self.best, self.signs, self.gain = original, self.first_signs, None
            return
        exact = [name for name in kept if not FIXES[name].precision or name in original.fixes]
        if original.fixes != exact != kept:
            tried = (trial.version for trial in self.trials.values())
            version = next((each for each in tried if each.fixes == exact), Version(exact))
            if self.versions.prove(version).verdict != agreement.NOT_PROVED:
                self.exact = version
                self.exact_gain = self._in_turns(original, version, FINAL_LOOKS, reserved=0)

    def _in_turns(
        self, before: Version, after: Version, looks: tuple[int, ...], reserved: int
    ) -> Estimate:
        _, judgement = turns.until_clear(
            lambda side: self.versions.time((before, after)[side]),
            lambda judgement: judgement.verdict != "unclear",
            lambda rounds: self._has_time_for(2 * rounds, reserved),
            looks,
        )
        return _estimate(judgement)

    def _unsteady_share(self) -> float:
        busy_ns = self.signs.summary["steps"]["gpu_busy_ns"] or 0
        return max(0, 1 - busy_ns / self.signs.step_ns)

    def _has_time_for(self, runs: int, reserved: int | None = None) -> bool:
        """Until something is kept, no time is set aside for confirming it."""
        if reserved is None or self.best is self.versions.original:
            reserved = 0 if self.best is self.versions.original else RESERVED_RUNS
        needed = (runs + reserved) * self.best.run_seconds
        return time.monotonic() + needed < self.versions.deadline


def _estimate(judgement: Judgement) -> Estimate:
    if not judgement.figures:
        raise GpulabError(judgement.notes[0], "")
    return judgement.figures[0].estimate
