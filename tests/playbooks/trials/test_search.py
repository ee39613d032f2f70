"""What the search of `tune` keeps, given a program whose every run has a chosen outcome."""

import math
import time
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

    def __init__(self, factors, crashes=(), wrong=(), idle=(), leaks=(), seconds=math.inf):
        self.factors, self.crashes, self.wrong, self.idle = factors, crashes, wrong, idle
        self.leaks, self.deadline = leaks, time.monotonic() + seconds
        self.original = Version([])
        self.time(self.original)

    def time(self, version):
        if set(version.fixes) & set(self.crashes):
            raise GpulabError("The program failed.", "", "RuntimeError: view size")
        step = 100 * math.prod(self.factors[name] for name in version.fixes)
        version.runs.append(of_steps([[step + len(version.runs) % 2 / 10] * 8]))
        version.applied = {name: None for name in version.fixes if name not in self.idle}
        version.run_seconds = 10
        return version.runs[-1]

    def prove(self, version):
        is_wrong = set(version.fixes) & set(self.wrong)
        verdict = (agreement.NOT_PROVED, "It differs.") if is_wrong else (agreement.IDENTICAL,)
        return agreement.Agreement(*verdict)

    def profile(self, version, _has_gpu=True):
        self.time(version)
        findings = [{"id": "memory-leak"} for name in version.fixes if name in self.leaks]
        summary = {"findings": findings, "steps": {"gpu_busy_ns": 100}}
        return SimpleNamespace(summary=summary, has_gpu=True, step_ns=100)


@pytest.fixture
def searched(monkeypatch):
    def searched(factors, unseen=(), **outcomes):
        program = Program(factors, **outcomes)
        for name in factors:
            took_effect = lambda *_, name=name: name not in unseen  # noqa: E731
            precision = "bfloat16" if name == "lower" else None
            fix = SimpleNamespace(replaces=(), precision=precision, took_effect=took_effect)
            monkeypatch.setitem(fixes.FIXES, name, fix)
        monkeypatch.setattr(fixes, "suggested", lambda _: list(factors))
        monkeypatch.setattr(search, "Signs", lambda signs: signs)
        done = search.Search(program, program.profile(program.original))
        done.run()
        return done

    return searched


@pytest.mark.parametrize(
    ("factor", "outcome", "reason"),
    [
        (0.5, "crashes", "The program failed. RuntimeError: view size"),
        (0.5, "wrong", "It differs."),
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
    assert done.gain.ratio == pytest.approx(0.5, rel=0.01)


def test_a_fix_with_which_memory_leaks_is_not_kept(searched):
    done = searched({"bad": 0.5}, leaks=["bad"])

    assert (done.best.fixes, done.gain) == ([], None)


def test_a_small_gain_is_found_by_taking_turns(searched):
    assert searched({"small": 0.93}).best.fixes == ["small"]


def test_the_gain_is_also_timed_without_lower_precision(searched):
    done = searched({"lower": 0.5, "exact": 0.5})

    assert done.exact.fixes == ["exact"]
    assert (done.gain.ratio, done.exact_gain.ratio) == pytest.approx((0.25, 0.5), rel=0.01)


def test_the_budget_keeps_time_to_confirm_what_was_found(searched):
    done = searched({"first": 0.5, "second": 0.5}, seconds=50)

    assert (done.best.fixes, done.trials["second"].reason) == (["first"], search.NO_TIME)
