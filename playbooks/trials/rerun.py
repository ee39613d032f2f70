"""From a stored session to a workload and a plan that a given host can run."""

from dataclasses import dataclass
from pathlib import Path

from gpulab.analysis.steps import step_figures
from gpulab.comparison.environment import working_folder
from gpulab.errors import INVOKE, GpulabError, HostUnreachable
from gpulab.hosts.local import LocalHost
from gpulab.progress import warn
from gpulab.remote.workspace import venvs
from gpulab.session.manifest import Manifest, Plan, Pod, Workload
from gpulab.session.session import Session
from playbooks import passes
from playbooks.staging import consent, models, secrets
from playbooks.targets import devices
from playbooks.targets.connect import connect
from playbooks.targets.target import Target


@dataclass(frozen=True)
class Rerun:
    workload: Workload
    plan: Plan


def check_runnable(session: Session, yes: bool) -> None:
    workload = session.manifest.workload
    if not (workload.model or workload.command):
        raise GpulabError(
            f"{session.folder} was read from a file, so gpulab does not know how to run it.",
            f"Record the program with `{INVOKE} profile`, "
            "or compare two analysed files as they are.",
        )
    if workload.model:  # it may come from another release, or have been edited
        models.describe(workload.model, None, [f"{k}={v}" for k, v in workload.options.items()])
    consent.agree_to_run(session.folder, session.manifest, yes)
    secrets.values(workload)


def in_place_of(
    session: Session, plan: Plan, python: str | None, yes: bool
) -> tuple[Workload, Plan]:
    """Return a session's workload, and this plan with its folder, device and pod."""
    check_runnable(session, yes)
    recorded = session.manifest.host
    in_pod = plan.model_copy(deep=True) if plan.pod else None
    with connect(plan.host, start=True, plan=in_pod, like=session.manifest) as target:
        if recorded and recorded.gpus and not target.facts.gpus:
            raise GpulabError(
                f"The session ran on the {recorded.gpus[0].name}, and this host has no GPU.",
                f"Use a lab ({INVOKE} up), or --host USER@HOST.",
            )
        again = fit(session.manifest, target, plan.host, plan.device, python)
    own = {"cwd": again.plan.cwd, "device": again.plan.device, "pod": plan.pod or again.plan.pod}
    return again.workload, plan.model_copy(update=own)


def best_steps(session: Session) -> str | None:
    """Name what the hook took for steps, so that another run does not wait for better ones."""
    found = step_figures(session)["found_by"]
    return found.partition(", at ")[0] if found else None


def fit(
    manifest: Manifest,
    target: Target,
    host: str | None,
    device: str | None = None,
    python: str | None = None,
) -> Rerun:
    """Adapt a session to the target, with defaults for what it lacks. The old host is not asked."""
    recorded = manifest.plan or Plan()
    workload = Workload(**manifest.workload.replayed())
    workload.python = python or _python(target, workload.python)
    if workload.code:
        workload.code.host_folder = None  # two sessions never share one
    plan = Plan(**recorded.replayed(), host=host)
    plan.pod = (recorded.pod or Pod()).for_lab(target.pod.lab_pools) if target.pod else None
    plan.cwd = _cwd(target, working_folder(manifest))
    plan.device = device or _device(target, recorded.device, manifest.slice)
    plan.passes = _passes(target, manifest)
    plan.optional = [name for name in plan.passes if passes.kind_of(name).is_extra]
    return Rerun(workload, plan)


def _python(target: Target, recorded: str | None) -> str | None:
    if not recorded:
        return None
    try:
        target.agent.call(venvs.find_python, name=recorded)
        return recorded
    except HostUnreachable:
        raise
    except GpulabError:
        warn(f"The host has no {recorded}, so its default serves. --python names another.")
        return None


def _cwd(target: Target, recorded: str | None) -> str | None:
    if not (recorded and isinstance(target.agent.host, LocalHost)):
        return None
    if not Path(recorded).is_dir():
        warn(f"There is no folder {recorded} here, so the current one serves.")
        return None
    return recorded


def _device(target: Target, recorded: str | None, mig_slice: str | None) -> str | None:
    """Choose the nearest match: one device stays one device, even if it cannot be the same one."""
    if not recorded:
        return None
    slices = {}
    for name in filter(None, (recorded, mig_slice, "0", "0:0")):
        try:
            slices[name] = devices.pick(target, name)[1]
        except HostUnreachable:
            raise
        except GpulabError:
            continue
    chosen = min(slices, key=lambda name: slices[name] != mig_slice, default=None)
    if chosen and chosen != recorded:
        warn(f"Device {chosen} serves in place of {recorded}. --device names another.")
    return chosen


def _passes(target: Target, manifest: Manifest) -> list[str]:
    """Return the passes to run again; an empty list lets `profile` choose what the host allows."""
    had_gpu = bool(manifest.host and manifest.host.gpus)
    planned = manifest.plan.passes if manifest.plan else manifest.passes
    names = [name for name in passes.PASSES if name in planned and name not in manifest.left_out]
    return names if had_gpu == bool(target.facts.gpus) or names == ["baseline"] else []
