"""What the search of `tune` keeps, given a program whose every run has a chosen outcome."""

import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpulab.comparison.timings import of_steps
from gpulab.errors import GpulabError
from playbooks.trials import search
from playbooks.trials.versions import Version
from playbooks.tuning import agreement, fixes


class Program:
    """Stands in for Versions and Signs. `factors` say by how much each fix shortens the step."""

    has_gpu, step_ns = True, 100

    crashes = crashes_later = wrong = idle = leaks = ()  # the fixes with each outcome
    together = 1  # what "lower" does once it is compiled
    calls = ()  # pairs of a fix, and how many times as often the model is called with it

    def __init__(self, factors, seconds=math.inf, noise=(1, 1.001), **outcomes):
        self.noise = noise  # of a fixed version's runs, in turn
        self.factors, self.deadline = factors, time.monotonic() + seconds
        vars(self).update(outcomes)
        self.original, self.proofs = Version([]), set()
        self.time(self.original)

    def time(self, version, _seconds=None):
        if set(version.fixes) & set(self.crashes):
            raise GpulabError("The program failed.", "", "RuntimeError: view size")
        step = 100 * math.prod(self.factors[name] for name in version.fixes)
        step *= self.together if {"lower", "compiled"} <= set(version.fixes) else 1
        noise = self.noise[len(version.runs) % len(self.noise)] if version.fixes else 1
        run = of_steps([[step * noise] * 8])
        calls = math.prod(times for name, times in self.calls if name in version.fixes)
        unsteady = float("compiled" in self.factors)
        version.runs.append(replace(run, unsteady=unsteady, calls_per_step=calls))
        version.applied = {name: None for name in version.fixes if name not in self.idle}
        version.run_seconds, is_cold = 10, not (version.fixes or version.start_ups_ns)
        version.start_ups_ns.append(5000 if is_cold else 1000 * ("compiled" in version.fixes))
        return version.runs[-1]

    def prove(self, version):
        self.proofs.add(tuple(version.fixes))
        is_wrong = set(version.fixes) & set(self.wrong)
        verdict = (agreement.NOT_PROVED, "It differs.") if is_wrong else (agreement.IDENTICAL,)
        version.agreement = agreement.Agreement(*verdict)
        return version.agreement

    def profile(self, version, _has_gpu=True):
        self.time(version)
        if set(version.fixes) & set(self.crashes_later):
            raise GpulabError("It failed in the torch pass.", "", "TypeError: no momentum")
        findings = [{"id": "memory-leak"} for name in version.fixes if name in self.leaks]
        summary = {"findings": findings, "steps": {"gpu_busy_ns": 20}}
        return SimpleNamespace(summary=summary, has_gpu=True, step_ns=100)


@pytest.fixture
def searched(monkeypatch):
    def searched(factors, unseen=(), overtime=0, **outcomes):
        program = Program(factors, **outcomes)
        for name in factors:
            took_effect = lambda *_, name=name: name not in unseen  # noqa: E731
            precision = "bfloat16" if name == "lower" else None
            fix = SimpleNamespace(replaces=(), precision=precision, took_effect=took_effect)
            fix.compiles, fix.adds_launches = name == "compiled", name == "lower"
            monkeypatch.setitem(fixes.FIXES, name, fix)
        monkeypatch.setattr(fixes, "suggested", lambda _: list(factors))
        monkeypatch.setattr(search, "Signs", lambda signs: signs)
        done = search.Search(program, program.profile(program.original), overtime)
        done.run()
        return done

    return searched


@pytest.mark.parametrize(
    ("factor", "outcome", "reason"),
    [
        (0.5, "crashes", "The program failed. RuntimeError: view size"),
        (0.5, "crashes_later", "It failed in the torch pass. TypeError: no momentum"),
        (0.5, "wrong", "It differs."),
        (0.5, "leaks", "With it, memory grows in every step."),
        (0.5, "idle", "It found nothing to change."),
        (0.5, "unseen", "The profile shows no sign that it took effect."),
        (2.0, None, "It is slower."),
        (1.0, None, "It is not clearly faster."),
        (0.99, None, "It is not clearly faster."),
    ],
)
def test_a_fix_that_is_not_kept_has_its_reason_and_spoils_no_other(
    searched, factor, outcome, reason
):
    done = searched({"bad": factor, "good": 0.5}, **({outcome: ["bad"]} if outcome else {}))

    assert (done.best.fixes, done.trials["bad"].reason) == (["good"], reason)
    assert done.final.gain.ratio == pytest.approx(0.5, rel=0.01)


def test_a_fix_with_which_memory_leaks_is_not_kept(searched):
    done = searched({"bad": 0.5}, leaks=["bad"])

    assert (done.best.fixes, done.final) == ([], None)


def test_a_small_gain_is_found_by_taking_turns(searched):
    assert searched({"small": 0.93}).best.fixes == ["small"]


def test_a_fix_that_looks_no_faster_gets_no_more_rounds(searched):
    done = searched({"useless": 0.99}, noise=(1, 1.06, 0.94))

    assert len(done.trials["useless"].version.runs) == 1 + 3


def test_a_gain_that_is_not_yet_clear_gets_overtime(searched):
    busy = {"seconds": 30, "noise": (1, 1.12, 0.88)}

    assert searched({"good": 0.6}, overtime=20, **busy).best.fixes == ["good"]
    reason = searched({"good": 0.6}, **busy).trials["good"].reason
    assert reason.startswith("In the final rounds the result ran 1.67x as fast (0.9")


def test_the_step_times_that_are_shown_have_the_ratio_of_the_gain(searched):
    final = searched({"good": 0.6}, noise=(1, 1.12, 0.88)).final

    assert final.after_ns / final.before_ns == pytest.approx(final.gain.ratio)


def test_a_fix_whose_episodes_happen_to_be_shorter_is_no_gain(searched):
    assert searched({"lucky": 0.4}, calls=[("lucky", 0.4)]).best.fixes == []


@pytest.mark.parametrize("calls", [0.5, 1.5])
def test_a_gain_is_for_equal_work_and_its_interval_also_covers_the_step_times(searched, calls):
    final = searched({"good": 0.25 * calls}, calls=[("good", calls)]).final

    assert [final.gain.ratio, final.after_ns / final.before_ns] == pytest.approx([0.25] * 2, 0.01)
    assert all(final.gain.low < ratio < final.gain.high for ratio in (0.25, 0.25 * calls))


def test_the_gain_is_also_timed_without_lower_precision(searched):
    done = searched({"lower": 0.5, "exact": 0.5})

    assert done.exact.fixes == ["exact"]
    assert (done.final.gain.ratio, done.final.exact.gain.ratio) == pytest.approx(
        (0.25, 0.5), rel=0.01
    )


def test_the_budget_keeps_time_to_confirm_what_was_found(searched):
    done = searched({"first": 0.5, "second": 0.5}, seconds=50)

    assert (done.best.fixes, done.trials["second"].reason) == (["first"], search.NO_TIME)


def test_on_a_short_budget_fixes_get_one_run_each_and_one_proof_so_that_compiling_is_tried(
    searched,
):
    done = searched({"small": 0.9, "hidden": 1.05, "compiled": 0.5}, seconds=200)

    assert done.best.fixes == ["small", "hidden", "compiled"]
    assert [len(done.trials[name].version.runs) for name in ("small", "hidden")] == [1, 1]
    assert done.versions.proofs == {("small", "hidden", "compiled")}
    assert done.final.gain.verdict == "faster"


@pytest.mark.parametrize(("crashes", "kept"), [([], ["lower", "compiled"]), (["compiled"], [])])
def test_a_fix_that_adds_launches_waits_for_the_compiler_however_much_time_there_is(
    searched, crashes, kept
):
    done = searched({"lower": 1.06, "compiled": 0.9}, together=0.5, crashes=crashes)

    assert done.best.fixes == kept


def test_lower_precision_that_gains_nothing_even_when_compiled_is_not_handed_over(searched):
    done = searched({"lower": 1.25, "compiled": 0.5})

    assert (done.best.fixes, done.trials["lower"].reason) == (["compiled"], search.NOT_NEEDED)
    assert (done.final.gain.ratio, done.exact) == (pytest.approx(0.5, rel=0.01), None)


@pytest.mark.parametrize("outcome", ["wrong", "leaks", "unseen"])
def test_what_waited_for_the_compiler_goes_with_it_at_any_later_check(searched, outcome):
    factors = {"good": 0.8, "lower": 1.12, "compiled": 0.5}

    for seconds in (200, math.inf):
        assert searched(factors, seconds=seconds, **{outcome: ["compiled"]}).best.fixes == ["good"]


def test_what_waited_for_the_compiler_is_dropped_if_that_fails(searched):
    factors = {"hidden": 1.05, "small": 0.8, "compiled": 0.5}

    done = searched(factors, seconds=200, crashes=["compiled"])

    assert (done.best.fixes, done.trials["hidden"].reason) == (["small"], search.NO_FASTER)


@pytest.mark.parametrize(("factor", "kept"), [(0.9, ["unlucky"]), (1, [])])
def test_time_that_is_left_settles_a_fix_whose_one_run_was_unlucky(searched, factor, kept):
    noise = (1.1, *[1, 1.001] * 20)

    done = searched(
        {"unlucky": factor, "compiled": 1}, seconds=300, noise=noise, crashes=["compiled"]
    )

    assert done.best.fixes == kept
    assert done.trials["unlucky"].reason == (None if kept else search.UNCLEAR)


@pytest.mark.parametrize(
    ("factors", "seconds", "steps"),
    [
        ({"compiled": 0.5}, 200, 20),
        ({"good": 0.5, "compiled": 0.5}, math.inf, 40),
        ({"good": 0.5, "compiled": 0.9}, 200, None),
        ({"good": 0.5}, math.inf, None),
    ],
)
def test_compiling_is_said_to_pay_only_by_a_gain_that_is_clear(searched, factors, seconds, steps):
    done = searched(factors, seconds=seconds)

    assert done.best.fixes == list(factors)
    assert done.steps_to_break_even() == pytest.approx(steps, abs=1)


def test_a_wrong_fix_among_several_that_are_proved_together_is_found(searched):
    factors = {"good": 0.8, "bad": 0.8, "compiled": 0.5}

    done = searched(factors, seconds=200, wrong=["bad"])

    assert (done.best.fixes, done.trials["bad"].reason) == (["good", "compiled"], "It differs.")


def test_on_a_short_budget_a_fix_that_ran_much_slower_is_not_kept(searched):
    assert searched({"slow": 1.3, "compiled": 0.5}, seconds=200).best.fixes == ["compiled"]
