"""invoke sweep: time variants of a workload, as small sessions, and judge them."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gpulab.common.cache import write_json
from gpulab.errors import INVOKE, GpulabError
from gpulab.progress import say, warn
from gpulab.report import sweep_page as report
from gpulab.report import wording
from gpulab.session.folder import check_out_folder, create_folder, in_use
from gpulab.session.manifest import Plan, Workload
from gpulab.session.session import Session, open_session
from playbooks import flags
from playbooks.sessions import SWEEP, locate
from playbooks.staging import builtin, secrets
from playbooks.trials import advice, goals, rerun
from playbooks.trials.grid import parse_grid
from playbooks.trials.interruption import explaining_ctrl_c
from playbooks.trials.variants import FIX, Variant
from playbooks.trials.versions import Versions
from playbooks.tuning import fixes
from playbooks.tuning.signs import Signs

FORMAT_VERSION = 1
STEPS_FOR_EACH_WORKER = 5


@dataclass(frozen=True)
class Request:
    """The flags that describe neither a workload nor a plan, as they were typed."""

    vary: Sequence[str] = ()
    goals: Sequence[str] = ()
    price: str | None = None
    advice: str | None = None
    settings: Sequence[str] = ()
    python: str | None = None
    steps: str | None = None
    out: str | None = None
    yes: bool = False


class Sweep:
    """The variants so far. Its files are written anew after each run, so Ctrl-C loses none."""

    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan, self.request = plan, request
        self.limits = goals.parse_goals(request.goals)
        self.price = None if request.price is None else goals.parse_price(request.price)
        self.variants: list[Variant] = []
        self.taking_turns = 0  # how many of them ran in the same rounds as the first
        self.advice: dict[str, Any] | None = None
        self.versions: Versions | None = None  # which prove the fixes of a program
        self.state = "running"

    @contextmanager
    def running(self, workload: Workload) -> Iterator[None]:
        secrets.take_out(workload, self.plan)
        self.workload = workload
        self.folder = create_folder(self.request.out, f"sweep {workload.label}")
        kept = f"The rows so far are in {self.folder / report.PAGE}"
        with in_use(self.folder), explaining_ctrl_c(self.folder, kept):
            self._save()
            try:
                yield
                self.state = "complete"
            except BaseException as error:
                self.state = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                raise
            finally:
                self._save()

    def measure(self, variants: list[Variant]) -> None:
        """Run variants in rounds, so that drift hits all alike. Later rounds are shuffled."""
        order = list(enumerate(variants, len(self.variants) + 1))
        self.variants += variants
        self.taking_turns = self.taking_turns or len(variants)
        for repeat in range(1, self.plan.repeats + 1):
            for number, variant in order:
                if not (variant.has_failed or (self.advice and self.variants[0].has_failed)):
                    self._run(number, variant, repeat)
            random.shuffle(order)

    @property
    def result(self) -> dict[str, Any]:
        tried = [variant for variant in self.variants if variant.facts]
        # Advice is judged against the workload as it was, or not at all.
        reference = next((each for each in tried if each.works or self.advice), None)
        rows = [
            each.row(reference or each, took_turns=place < self.taking_turns)
            for place, each in enumerate(tried)
        ]
        decision = goals.decide(rows, self.limits) if self.limits else None
        is_met = not decision or decision["choice"] is not None
        return {
            "format_version": FORMAT_VERSION,
            "sweep": str(self.folder),
            "state": self.state,
            "ok": bool(reference and reference.works and is_met),
            "workload": next(filter(None, (r["workload"] for r in rows)), self.workload.label),
            "options": self.workload.options,
            "steps": self.workload.steps,
            "repeats": self.plan.repeats,
            "advice": self.advice,
            "goal": decision,
            "rows": rows,
        }

    def _run(self, number: int, variant: Variant, repeat: int) -> None:
        label = wording.label(variant.changes)
        which_run = f", run {repeat}" if self.plan.repeats > 1 else ""
        say(f"\nVariant {number}: {label}{which_run}", "bold")
        name = re.sub(r"[^a-z0-9]+", "-", f"{number:02} {label}".lower())[:64].strip("-")
        folder = self.folder / (name if repeat == 1 else f"{name}-run-{repeat}")
        variant.run(self.workload, self.plan, folder, self.price)
        if self.versions and variant.works and variant.changes and repeat == 1:
            variant.prove(self.versions)
        if variant.has_failed:
            warn(variant.facts["problem"])
        self._save()

    def _save(self) -> None:
        result = self.result
        write_json(self.folder / SWEEP, result)
        (self.folder / report.PAGE).write_text(report.render(result), "utf-8", "replace")


def run(workload: Workload | None, plan: Plan, request: Request) -> dict[str, Any]:
    check_out_folder(request.out)
    sweep = Sweep(plan, request)
    if request.advice and not (workload or request.vary):
        session = open_session(locate(request.advice))
        if model := session.manifest.workload.model:
            _try_switches(sweep, session, model)
        else:
            _try_fixes(sweep, session)
    elif workload and (request.vary or request.goals) and not request.advice:
        variants = list(map(Variant, parse_grid(workload, plan, request.vary)))
        _span_the_workers(workload, request, variants)
        say(f"Variants: {len(variants)}, each run {_times(plan.repeats)}.")
        with sweep.running(workload):
            sweep.measure(variants)
    else:
        raise GpulabError(
            "Give either --model or --command with --vary, or --advice with a session.",
            "For example: --model flan-t5 --vary dtype=fp32,bf16 --vary batch=1,8",
        )
    return sweep.result


def _try_fixes(sweep: Sweep, session: Session) -> None:
    """Try each fix that the session of a command suggests, and then together those that help."""
    request, signs = sweep.request, Signs(session)
    findings = [finding["id"] for finding in session.summary["findings"]]
    names = [n for n in fixes.suggested(signs) if n not in session.manifest.workload.fixes]
    if not names or session.summary["steps"]["basis"] != "step":
        raise GpulabError(
            f"No fix answers this session's findings ({', '.join(findings) or 'it has none'}).",
            f"Make a change of your own, profile again, and judge it with `{INVOKE} compare`.",
        )
    workload, sweep.plan = rerun.in_place_of(session, sweep.plan, request.python, request.yes)
    if request.steps:
        workload.duration_seconds = None
        flags.add_steps(workload, request.steps)
    sweep.plan.counts_calls = True
    answered = {name: [f for f in findings if f in fixes.FIXES[name].answers] for name in names}
    untried = [name for name in findings if not any(name in ids for ids in answered.values())]
    sweep.advice = {"session": str(session.folder), "untried": untried}
    say(f"Variants: at most {len(names) + 2}, each run {_times(sweep.plan.repeats)} and proved.")
    with sweep.running(workload):
        sweep.versions = Versions(workload, sweep.plan, sweep.folder / "proofs")
        sweep.versions.learn_from(signs)
        sweep.measure([Variant({}), *(Variant({FIX: n}, ids) for n, ids in answered.items())])
        together: list[str] = []
        for row in sweep.result["rows"]:
            if advice.seems_to_help(row):
                together = fixes.with_fix(together, row["changes"][FIX])
        if len(together) > 1:
            sweep.measure([Variant({FIX: "+".join(together)})])


def _try_switches(sweep: Sweep, session: Session, model: str) -> None:
    request = sweep.request
    fixed = builtin.parse_settings(model, request.settings)
    trials = advice.trials(session, fixed)
    findings = [finding["id"] for finding in session.summary["findings"]]
    if not trials:
        raise GpulabError(
            f"No switch answers this session's findings ({', '.join(findings) or 'it has none'}).",
            f"Try some of your own: {INVOKE} sweep --model {model} --vary batch=1,8",
        )
    workload, sweep.plan = rerun.in_place_of(session, sweep.plan, request.python, request.yes)
    workload.options |= fixed
    workload.duration_seconds = None
    flags.add_steps(workload, request.steps)
    # The session's own times may be of another day or host, so it runs again first.
    variants = [Variant({}), *(Variant(dict([trial]), ids) for trial, ids in trials.items())]
    _span_the_workers(workload, request, variants)

    untried = [name for name in findings if not any(name in ids for ids in trials.values())]
    sweep.advice = {"session": str(session.folder), "untried": untried}
    say(f"Variants: at most {len(variants) + 1}, each run {_times(sweep.plan.repeats)}.")
    with sweep.running(workload):
        sweep.measure(variants)
        together = advice.together(model, workload.options, sweep.result["rows"])
        if len(together) > 1:
            sweep.measure([Variant(together)])


def _span_the_workers(workload: Workload, request: Request, variants: Sequence[Variant]) -> None:
    """Make the default steps span several of the bursts in which loader workers deliver."""
    if workload.model and not request.steps:
        workers = max(int((workload.options | v.changes).get("workers", 0)) for v in variants)
        workload.steps = max(flags.MODEL_STEPS, STEPS_FOR_EACH_WORKER * workers)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
