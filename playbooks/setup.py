"""invoke setup: read a host's facts, change what differs, and check the result."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gpulab.errors import INVOKE, GpulabError, HostUnreachable
from gpulab.health import Check
from gpulab.lab import mig
from gpulab.lab.mig_profiles import MODELS
from gpulab.progress import if_interrupted, plain, say, stage, warn
from gpulab.remote.machine import facts
from playbooks.targets import host_checks, prepare
from playbooks.targets.connect import connect
from playbooks.targets.setup_steps import NEEDS_EARLIER_STEP, Machine, Step, steps_for
from playbooks.targets.target import Target

State = Literal["ok", "changed", "planned", "skipped", "failed"]
NEEDS_YES = "It needs --yes."
GO_ON = "Finished steps of set-up are kept, and running this again does the rest."
NEEDS_SUDO = "It needs root, or sudo without a password."


@dataclass(frozen=True)
class Outcome:
    step: Step
    state: State
    detail: str = ""


def setup(host: str | None, layout: str | None, dry_run: bool, yes: bool) -> dict[str, Any]:
    with connect(host, start=not dry_run) as target, _explaining_a_stop(target):
        machine = Machine(target)
        if not dry_run and machine.survey.is_booting:
            with stage("Waiting for the host to finish booting") as show:
                target.agent.follow(show, facts.await_boot)
            machine.refresh()
        _check_driver(machine.target)
        placements = None if layout is None else _solve(machine, layout)
        steps = steps_for(machine, placements)
        allowed = yes or target.lab is not None
        run = _plan if dry_run else _apply
        outcomes = list(run(machine, steps, allowed))

    result = {
        "host": target.agent.host.name,
        "gpus": len(machine.facts.gpus),
        "steps": [
            {"name": o.step.name, "title": o.step.title, "state": o.state, "detail": o.detail}
            for o in outcomes
        ],
        "lost_passes": _lost_passes(machine),
    }
    undone = [o for o in outcomes if o.state == "failed"]
    if placements is not None and not dry_run and not machine.survey.has_layout(placements):
        undone += [o for o in outcomes if o.state == "skipped" and o.step.name in ("mig", "reboot")]
    if undone:
        raise GpulabError(
            f"Set-up could not do this: {undone[0].step.title}.",
            "Put that right and run it again; finished steps are kept.",
            "\n".join(_lines(result)),
        )
    return result


def ensure_ready(target: Target) -> Target:
    """Set a lab up for `profile`. No step's failure ends a session: most passes do without it."""
    _check_driver(target)
    if target.pod:  # which is otherwise set up as it is made
        return prepare.complete_image(target)
    if not target.lab:
        return target
    machine = Machine(target)
    steps = steps_for(machine, layout=None)
    if machine.survey.rebooted_before and machine.survey.option_written and machine.counters_closed:
        steps = [step for step in steps if step.name != "reboot"]
        warn(f"A reboot did not open the GPU's counters. `{INVOKE} setup` tries another.")
    outcomes = list(_apply(machine, steps, allowed=True))
    for outcome in outcomes:
        if outcome.state == "failed":
            warn(f"{outcome.step.title}: {outcome.detail}")
    if skipped := [outcome.step.name for outcome in outcomes if outcome.state == "skipped"]:
        say(f"Set-up left out: {', '.join(skipped)}. `{INVOKE} setup --dry-run` says why.", "dim")
    return machine.target


def check_host(target: Target) -> list[Check]:
    """Check the driver, the counters and the tools, for `invoke doctor`."""
    return host_checks.check(Machine(target))


def print_steps(result: dict[str, Any]) -> None:
    print(plain("\n".join(_lines(result))))


@contextmanager
def _explaining_a_stop(target: Target) -> Iterator[None]:
    try:
        yield
    except HostUnreachable as error:
        from playbooks.targets.lab_vm import was_stopped

        if not (target.lab and was_stopped(target.lab)):
            raise
        why = "was preempted, or reached its run limit" if target.lab.spot else "stopped"
        raise HostUnreachable(f"During set-up, the lab {why}.", GO_ON) from error


def _plan(machine: Machine, steps: list[Step], allowed: bool) -> Iterator[Outcome]:
    """Say what each step would do. A dry run takes an earlier step that it planned as done."""
    planned = False
    for step in steps:
        refusal = _refusal(machine, step, allowed=True)
        if step.is_done(machine):
            yield Outcome(step, "ok")
        elif refusal and not (planned and refusal == NEEDS_EARLIER_STEP):
            yield Outcome(step, "skipped", refusal)
        else:
            planned = True
            yield Outcome(step, "planned", NEEDS_YES if step.privileged and not allowed else "")


def _apply(machine: Machine, steps: list[Step], allowed: bool) -> Iterator[Outcome]:
    for step in steps:
        if step.is_done(machine):
            yield Outcome(step, "ok")
        elif refusal := _refusal(machine, step, allowed):
            yield Outcome(step, "skipped", refusal)
        else:
            yield _attempt(machine, step)


def _attempt(machine: Machine, step: Step) -> Outcome:
    try:
        with if_interrupted(lambda: GO_ON), machine.target.stage(step.title) as show:
            step.apply(machine, show)
            machine.refresh()
            if not step.is_done(machine):
                raise GpulabError("It ran, but did not take effect.", step.if_still_undone)
    except HostUnreachable:
        raise
    except GpulabError as error:
        machine.refresh()
        return Outcome(step, "failed", str(error))
    return Outcome(step, "changed")


def _refusal(machine: Machine, step: Step, allowed: bool) -> str:
    if step.privileged and machine.survey.become_root is None:
        return NEEDS_SUDO
    obstacle = step.obstacle(machine)
    if step.privileged and not allowed and obstacle in ("", NEEDS_EARLIER_STEP):
        return NEEDS_YES
    return obstacle


def _check_driver(target: Target) -> None:
    problem = target.facts.gpu_problem
    if problem and target.lab:
        raise GpulabError(
            "The lab's GPU driver does not work.",
            f"Restart the VM, or replace it: `{INVOKE} down`, then `{INVOKE} up`.",
            problem,
        )
    if problem:
        warn(f"nvidia-smi fails here, so no GPU is used: {problem.splitlines()[0]}")
    elif target.lab and not target.facts.gpus:
        warn("The lab has no NVIDIA driver, so its GPU is not used. Check its `image` setting.")


def _solve(machine: Machine, typed: str) -> list[mig.Placement]:
    """Place the slices of --mig: a short layout, off, FILE:NAME, or a file with one layout."""
    if typed.strip().lower() in mig.OFF:
        return []
    modes = machine.survey.mig_modes
    models = {mig.model_of(mode.pci_id) for mode in modes}
    model = models.pop() if len(models) == 1 and len(modes) == len(machine.facts.gpus) else None
    if not model:
        names = ", ".join(sorted({gpu.name for gpu in machine.facts.gpus})) or "no GPU"
        raise GpulabError(
            f"gpulab has no MIG layouts for this host ({names}).",
            f"Its GPUs must all be one of: {', '.join(MODELS)}.",
        )
    if in_file := re.fullmatch(r"(.*\.ya?ml|.*/[^:]*)(?::(.+))?", typed, re.IGNORECASE):
        file, name = Path(in_file[1]).expanduser(), in_file[2]
        return mig.plan(model, len(modes), file=file, name=name, pci_id=modes[0].pci_id)
    return mig.plan(model, len(modes), typed)


def _lost_passes(machine: Machine) -> list[str]:
    programs = host_checks.best_programs(machine)
    possible = {
        "trace": machine.facts.has_compiler,
        "nsys": "nsys" in programs,
        "ncu": "ncu" in programs and not machine.counters_closed,
    }
    return [name for name, works in possible.items() if not (works and machine.facts.gpus)]


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for step in result["steps"]:
        yield f"{step['state']:8} {step['title']}"
        yield from (f"{'':8} {line}" for line in step["detail"].splitlines())
    if not result["gpus"]:
        yield "The host has no working GPU, so there is nothing more to set up."
    elif result["lost_passes"]:
        yield f"As the host is now, these passes are lost: {', '.join(result['lost_passes'])}."
