"""The loop of `tune`: profile, try what that suggests, keep what is faster and agrees, repeat.

While there is time to spare, each fix is settled and proved as it is tried. Otherwise it gets one
run, and the fixes are proved together and timed together, so that the slow ones get their turn.
Time that is left goes to those that one run left in doubt.
"""

import math
import time
from dataclasses import dataclass, field, replace

from gpulab.comparison.judgement import judge
from gpulab.comparison.statistics import Estimate
from gpulab.errors import DiskFull, GpulabError, HostUnreachable
from gpulab.progress import warn
from playbooks.trials import speed_ups
from playbooks.trials.speed_ups import (
    FINAL_LOOKS,
    TRIAL_LOOKS,
    FinalRounds,
    estimate_of,
    looks_faster,
)
from playbooks.trials.versions import TOO_LONG_TO_COMPILE, Version, Versions
from playbooks.tuning import agreement, fixes
from playbooks.tuning.fixes import FIXES
from playbooks.tuning.signs import Signs

NOISE_OF_A_RUN = 0.15  # where the host's load decides all of a step
# The runs that must fit in the budget after a trial: its proof, a profile, and the final rounds.
RESERVED_RUNS = 1 + 3 + 2 * FINAL_LOOKS[0]
# On a busy host, the first of the final rounds settle only a gain of about twofold.
MORE_FINAL_RUNS = 2 * (FINAL_LOOKS[1] - FINAL_LOOKS[0])
# What compiling adds, in plain runs: twice with a cold cache, and then in each of those runs.
COMPILING_RUNS = 24
PACED_BY_THE_CPU = 0.3  # of a step
SLOWER, UNCLEAR = "It is slower.", "It is not clearly faster."
NO_FASTER = "Its one run was no faster."
NOT_NEEDED = "In the final rounds, the program was as fast without it."
LEAKS = "With it, memory grows in every step."
NO_TIME = "The budget ran out before it could be tried."


@dataclass
class Trial:
    version: Version
    before: Version
    estimate: Estimate | None = None
    reason: str | None = None  # why it was not kept
    is_repeat: bool = False

    @property
    def clearly_saved_ns(self) -> float:
        if not self.estimate or self.estimate.verdict != "faster":
            return 0
        return self.before.runs[-1].mean_step_ns * (1 - self.estimate.ratio)

    @property
    def is_in_doubt(self) -> bool:
        is_close = self.estimate and self.estimate.ratio < 1 + NOISE_OF_A_RUN
        return bool(is_close and self.reason == NO_FASTER and not self.is_repeat)


@dataclass
class Search:
    versions: Versions
    signs: Signs  # of the best version so far
    overtime_seconds: float  # past the deadline, rather than lose a gain that is not yet clear
    trials: dict[str, Trial] = field(default_factory=dict)
    final: FinalRounds | None = None
    exact: Version | None = None  # the best, less the fixes that lower precision

    def __post_init__(self) -> None:
        self.best, self.first_signs = self.versions.original, self.signs
        self._waiting: list[str] = []  # the fixes that this round has yet to try

    def run(self) -> None:
        while self._start_round():
            began_with = self.best
            while self._waiting:
                name = self._waiting.pop(0)
                self.trials[name] = trial = self._try(name)
                self.best = self.best if trial.reason else trial.version
                self._waiting = list(filter(self._is_worth_trying, self._waiting))
            if self.best is began_with:
                continue
            self._drop_what_waited_for_the_compiler(began_with)
            if self.best is not began_with:
                self._prove_round(began_with)
            if self.best is not began_with:
                self._profile_again(began_with)
        if self.best is not self.versions.original:
            self._confirm()

    def steps_to_break_even(self) -> int | None:
        """Count the steps after which compiling, with a cold cache, has clearly paid for itself."""
        original = self.versions.original
        added = self._added_since(original)
        trials = [self.trials[name] for name in added if FIXES[name].compiles]
        if not (trials and self.final):
            return None
        saved_ns = self.final.before_ns - self.final.after_ns
        if len(trials) < len(added):
            saved_ns = min(saved_ns, sum(trial.clearly_saved_ns for trial in trials))
        # The original's first run is no measure: it may have compiled too, or met a cold disk.
        spent_ns = max(t.version.start_ups_ns[0] for t in trials) - min(original.start_ups_ns)
        return math.ceil(max(0, spent_ns) / saved_ns) if saved_ns > 0 else None

    def _start_round(self) -> bool:
        self._waiting = list(filter(self._is_worth_trying, fixes.suggested(self.signs)))
        return bool(self._waiting)

    def _is_worth_trying(self, name: str) -> bool:
        """Try a fix again if there is now time for turns, or the step has halved or compiled."""
        if any(name == kept or name in FIXES[kept].replaces for kept in self.best.fixes):
            return False
        if not (trial := self.trials.get(name)):
            return True
        if trial.is_in_doubt and self._has_time_to_spare(1 + _runs_in_turns(name)):
            return True
        was_no_faster = trial.reason in (SLOWER, UNCLEAR, NO_FASTER)
        has_halved = self.best.runs[-1].mean_step_ns < trial.before.runs[-1].mean_step_ns / 2
        has_compiled = fixes.compiles(self.best.fixes) and not fixes.compiles(trial.version.fixes)
        return bool(was_no_faster and (has_halved or has_compiled) and self._has_time_to_spare(1))

    def _try(self, name: str) -> Trial:
        trial = Trial(Version(fixes.with_fix(self.best.fixes, name)), self.best)
        trial.is_repeat = name in self.trials
        try:
            trial.reason = self._why_no_time(name) or self._why_not_faster(name, trial)
            is_the_only_doubt = self.best is self.versions.original or self.best.agreement
            if not trial.reason and is_the_only_doubt and self._has_time_to_spare(1):
                trial.reason = self._why_not_proved(trial.version)
        except (HostUnreachable, DiskFull):
            raise
        except GpulabError as error:
            trial.reason = _told(error)
        if trial.reason:
            warn(f"{name} is not kept. {trial.reason}")
        return trial

    def _why_no_time(self, name: str) -> str | None:
        ran_out = any(trial.reason == TOO_LONG_TO_COMPILE for trial in self.trials.values())
        if ran_out and FIXES[name].compiles:
            return TOO_LONG_TO_COMPILE
        return None if self._has_time_for(1) else NO_TIME

    def _why_not_faster(self, name: str, trial: Trial) -> str | None:
        # A first run that compiles may take half of the time, since its proof compiles too.
        first = self.versions.time(trial.version, self._seconds_left(RESERVED_RUNS) / 2)
        if name not in trial.version.applied:
            return trial.version.withdrawn.get(name, "It found nothing to change.")
        unsteady = self._unsteady_share()
        before, after = (
            replace(run, unsteady=min(run.unsteady, unsteady))
            for run in (self.best.runs[-1], first)
        )
        trial.estimate = estimate = estimate_of(judge(before, after))
        if estimate.verdict == "unclear":
            # What saves the GPU's time may show only once the launches are compiled away.
            will_compile = fixes.compiles(self._waiting) and not FIXES[name].compiles
            is_paced = self.signs.has_gpu and before.unsteady >= PACED_BY_THE_CPU
            may_show_later = will_compile and is_paced
            if may_show_later and FIXES[name].adds_launches:  # turns would only show that
                return None
            if not self._has_time_to_spare(_runs_in_turns(name)):
                is_harmless = estimate.ratio < 1 + NOISE_OF_A_RUN
                stays = looks_faster(estimate) or (may_show_later and is_harmless)
                return None if stays else NO_FASTER
            if estimate.ratio < 1 + NOISE_OF_A_RUN * before.unsteady:
                trial.estimate = speed_ups.trial_rounds(
                    self.versions, self.best, trial.version, self._has_time_to_spare
                )
        if trial.estimate.verdict == "slower":
            return SLOWER
        is_faster = trial.estimate.verdict == "faster" and looks_faster(trial.estimate)
        return None if is_faster else UNCLEAR

    def _drop_what_waited_for_the_compiler(self, began_with: Version) -> None:
        if idle := self._waited_in_vain(self._added_since(began_with)):
            self._go_back_before(idle[0], NO_FASTER)

    def _waited_in_vain(self, added: list[str]) -> list[str]:
        idle = [name for name in added if not looks_faster(self.trials[name].estimate)]
        return [] if fixes.compiles(added) else idle

    def _go_back_before(self, name: str, reason: str) -> None:
        """Drop a fix. Those that were kept after it are tried anew."""
        warn(f"{name} is not kept. {reason}")
        for later in self.best.fixes[self.best.fixes.index(name) + 1 :]:
            del self.trials[later]
        self.trials[name].reason, self.best = reason, self.trials[name].before

    def _why_not_proved(self, version: Version) -> str | None:
        try:
            return self.versions.prove(version).reason
        except (HostUnreachable, DiskFull):
            raise
        except GpulabError as error:
            version.agreement = agreement.Agreement(agreement.NOT_PROVED, _told(error))
            return _told(error)

    def _prove_round(self, began_with: Version) -> None:
        """If the fixes fail together, drop the first that does."""
        if not self._why_not_proved(self.best):
            return
        for name in self._added_since(began_with):
            if reason := self._why_not_proved(self.trials[name].version):
                self._go_back_before(name, reason)
                self._drop_what_waited_for_the_compiler(began_with)
                return

    def _profile_again(self, began_with: Version) -> None:
        """Drop what the profile shows no sign of, or the first fix that it shows to do harm."""
        after = self._signs_or_harm(self.best)
        added = self._added_since(began_with)
        if isinstance(after, str):
            earlier = ((n, self._signs_or_harm(self.trials[n].version)) for n in added[:-1])
            harms = ((name, harm) for name, harm in earlier if isinstance(harm, str))
            self._go_back_before(*next(harms, (added[-1], after)))
            self._drop_what_waited_for_the_compiler(began_with)
            if self.best is not began_with:
                self._profile_again(began_with)
            return
        for name in added:
            if not FIXES[name].took_effect(self.signs, after):
                self.trials[name].reason = "The profile shows no sign that it took effect."
        for name in self._waited_in_vain([n for n in added if not self.trials[n].reason]):
            self.trials[name].reason = NO_FASTER
        dropped = [name for name in added if self.trials[name].reason]
        if dropped == added:
            self.best = began_with
            return
        if dropped:
            self.best = Version([name for name in self.best.fixes if name not in dropped])
            after = self._profile(self.best)
        self.signs = after

    def _added_since(self, earlier: Version) -> list[str]:
        return [name for name in self.best.fixes if name not in earlier.fixes]

    def _profile(self, version: Version) -> Signs:
        return Signs(self.versions.profile(version, self.signs.has_gpu))

    def _signs_or_harm(self, version: Version) -> Signs | str:
        try:
            signs = self._profile(version)
        except (HostUnreachable, DiskFull):
            raise
        except GpulabError as error:
            return _told(error)
        return LEAKS if _leaks(signs) and not _leaks(self.signs) else signs

    def _confirm(self) -> None:
        original = self.versions.original
        if not (reason := self._why_not_proved(self.best)):
            self.exact = self._at_full_precision()
            deadline = self.versions.deadline + self.overtime_seconds
            self.final = speed_ups.final_rounds(self.versions, self.best, self.exact, deadline)
            self._drop_needless_rounding(self.final)
            reason = self.final.why_not_faster
        if reason:
            for name in self._added_since(original):
                self.trials[name].reason = reason
            self.best, self.signs = original, self.first_signs
            self.final = self.exact = None

    def _drop_needless_rounding(self, final: FinalRounds) -> None:
        if not (self.exact and final.is_as_fast_at_full_precision):
            return
        if not isinstance(signs := self._signs_or_harm(self.exact), str):
            for name in self._added_since(self.exact):
                self.trials[name].reason = NOT_NEEDED
            self.best, self.signs, self.final, self.exact = self.exact, signs, final.exact, None

    def _at_full_precision(self) -> Version | None:
        """Leave out what lowers precision, and also what compiles if that would take too long."""
        given, kept = self.versions.original.fixes, self.best.fixes
        exact = [name for name in kept if not FIXES[name].precision or name in given]
        if exact != kept and not self._has_time_for(RESERVED_RUNS):
            exact = [name for name in exact if not FIXES[name].compiles or name in given]
        if exact in (given, kept):
            return None
        tried = (trial.version for trial in self.trials.values())
        version = next((each for each in tried if each.fixes == exact), Version(exact))
        return None if self._why_not_proved(version) else version

    def _unsteady_share(self) -> float:
        """Return the share of a step that the GPU does not pace. Fixes shorten its work."""
        busy_ns = self.signs.summary["steps"]["gpu_busy_ns"] or 0
        is_outdated = self.best.runs[-1].mean_step_ns < busy_ns * (1 - NOISE_OF_A_RUN)
        return 1 if is_outdated else max(0, 1 - busy_ns / self.signs.step_ns)

    def _has_time_to_spare(self, runs: int) -> bool:
        """Say whether these runs would still leave a turn for each fix that waits."""
        later = len(self._waiting) + COMPILING_RUNS * fixes.compiles(self._waiting)
        return self._has_time_for(runs + later, RESERVED_RUNS + MORE_FINAL_RUNS)

    def _has_time_for(self, runs: int, reserved: int | None = None) -> bool:
        """Until something is kept, no time is set aside for confirming it."""
        if reserved is None:
            reserved = 0 if self.best is self.versions.original else RESERVED_RUNS
        return self._seconds_left(runs + reserved) > 0

    def _seconds_left(self, after_runs: int) -> float:
        return self.versions.deadline - time.monotonic() - after_runs * self.best.run_seconds


def _runs_in_turns(name: str) -> int:
    return 2 * TRIAL_LOOKS[0] + COMPILING_RUNS * FIXES[name].compiles


def _leaks(signs: Signs) -> bool:
    return any(finding["id"] == "memory-leak" for finding in signs.summary["findings"])


def _told(error: GpulabError) -> str:
    said = [line for line in error.evidence.splitlines() if line.strip()][-1:]
    return " ".join([error.cause, *said])[:400]
