"""invoke profile: set a host up, run the passes, bring back a report."""

import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from gpulab.common import disk_space
from gpulab.errors import INVOKE, DiskFull, GpulabError, HostUnreachable
from gpulab.hosts.local import LocalHost
from gpulab.progress import if_interrupted, say, warn
from gpulab.session.folder import REPORT, check_out_folder, create_folder, in_use, newest_unfinished
from gpulab.session.manifest import Manifest, Plan, Workload
from gpulab.session.summary_format import Summary
from playbooks import setup
from playbooks.analyze import write_report
from playbooks.passes import choice, kind_of
from playbooks.passes.kind import Context
from playbooks.passes.outcome import EXPLAINS_MEMORY, FailedUnderProfiler, OutOfMemory
from playbooks.passes.run_pass import Run, left_on_host, run_pass
from playbooks.staging import consent, models, own_code, secrets
from playbooks.targets import devices, prepare
from playbooks.targets.connect import connect
from playbooks.targets.target import Target

MOST_RECOVERIES = 5
PAUSE_SECONDS = 3


class RanOut(GpulabError):
    """The program ran out of memory, and the session has a report of that."""

    def __init__(self, error: GpulabError, summary: Summary) -> None:
        report = f"What was in memory: {Path(summary['session']) / REPORT}"
        super().__init__(error.cause, report, error.evidence)
        self.summary = summary


def or_its_last_report(profiling: Callable[[], Summary]) -> Mapping[str, object]:
    """Return the summary, also that of a program that ran out of memory, which is not `ok`."""
    try:
        return profiling()
    except RanOut as error:
        return {**error.summary, "ok": False}


def profile(workload: Workload, plan: Plan, out: str | None) -> Summary:
    check_out_folder(out)
    secrets.take_out(workload, plan)
    return _persist(Manifest(workload=workload, plan=plan), plan, out)


def resume(named: str | None, asked: Workload | None, yes: bool) -> Summary:
    folder = Path(named).expanduser().absolute() if named else newest_unfinished()
    manifest = Manifest.load(folder)
    if not manifest.plan or manifest.state == "complete":
        raise GpulabError(f"{folder} has no unfinished passes.", "Leave out --resume.")
    began = manifest.workload
    if asked:  # a secret that is typed again serves
        secrets.take_out(asked, manifest.plan.model_copy())
        began.typed_secrets.update(asked.typed_secrets)
    if asked and not (
        asked.command == began.command and str(began.model).startswith(str(asked.model))
    ):
        raise GpulabError(
            f"{folder} is a session of {began.label}.", "Name the one you mean: --resume FOLDER"
        )
    consent.agree_to_resume(folder, manifest, yes)
    secrets.values(began)
    say(f"Resuming {folder}")
    manifest.plan.folder = str(folder)
    return _persist(manifest, manifest.plan, None)


def _persist(manifest: Manifest, plan: Plan, out: str | None) -> Summary:
    """Run the session, and go on with it after a lost connection, which a pass outlives."""
    reached: Target | None = None
    recoveries = 0
    try:
        with if_interrupted(lambda: _what_is_left(reached, manifest, plan)):
            while True:
                try:
                    with connect(plan.host, start=True, plan=plan) as reached:
                        return _session(reached, manifest, plan, out)
                except HostUnreachable as error:
                    recoveries += 1
                    if not reached or recoveries > MOST_RECOVERIES:
                        raise
                    _explain_loss(error, reached)
    except OSError as error:
        if not (full := disk_space.explain(error, plan.folder or out or Path.cwd())):
            raise
        full.next_step += f"\n{_way_back(manifest, plan)}" if plan.folder else ""
        raise full from error
    except GpulabError as error:
        if (recoveries or isinstance(error, DiskFull)) and plan.folder:
            error.next_step += f"\n{_way_back(manifest, plan)}"
        raise
    finally:
        consent.remember(manifest)
        if reached and not isinstance(sys.exception(), KeyboardInterrupt):  # or `connect` says it
            reached.say_what_bills()


def _session(target: Target, manifest: Manifest, plan: Plan, out: str | None) -> Summary:
    _keep_to_one_host(target, manifest, plan)
    target = setup.ensure_ready(target)
    choice.choose(target, manifest, plan)
    context = _prepare(target, manifest, plan)
    choice.announce(manifest, plan)

    plan.folder = plan.folder or str(create_folder(out, manifest.workload.label))
    folder = Path(plan.folder)
    consent.remember(manifest)
    with in_use(folder), manifest.tracking(folder):
        _run_passes(Run(target, manifest, plan), context)
        return write_report(folder, manifest)


def _prepare(target: Target, manifest: Manifest, plan: Plan) -> Context:
    """Get the workload ready. What can be refused is refused before minutes go into installing."""
    workload = manifest.workload
    device, manifest.slice = devices.pick(target, plan.device) if plan.device else (None, None)
    tools, one_kernel = choice.find_tools(target, manifest, plan)
    for name, tool in tools.items():
        if tool.problem:
            choice.leave_out(manifest, plan, name, tool.problem)

    began_with = _content(workload)
    if workload.model:
        program = models.install(target, workload, device)
    else:
        program = own_code.install(target, workload, plan.cwd)
    if manifest.passes and _content(workload) != began_with:
        raise GpulabError("The code has changed since this session began.", "Start a new session.")
    if target.facts.gpus and any(kind_of(name).uses_tracer for name in plan.passes):
        manifest.tracer = prepare.build_tracer(target)
    sampler = manifest.tracer["library"] if manifest.tracer else None
    if not sampler and any(kind_of(name).uses_sampler for name in plan.passes):
        sampler = prepare.build_sampler(target)
    manifest.host = target.facts
    manifest.lab = target.recorded_lab
    return Context(manifest, plan, program, tools, one_kernel, device, sampler)


def _content(workload: Workload) -> str | None:
    return workload.code.content_hash if workload.code else None


def _run_passes(run: Run, context: Context) -> None:
    """Run each pass. A report is written before the slow extra ones, to be read meanwhile."""
    manifest, plan, folder = run.manifest, run.plan, Path(run.plan.folder)
    has_report, failure = False, None
    for name in list(plan.passes):
        kind = kind_of(name)
        if obstacle := kind.obstacle(context):
            choice.leave_out(manifest, plan, name, obstacle)
            continue
        has_profile = context.has("trace")
        if (
            kind.is_extra
            and has_profile
            and not (kind.is_short or has_report or run.is_fetched(name))
        ):
            write_report(folder, manifest)
            has_report = True
            say(f"The report is ready to read, and will grow: {folder / REPORT}")
        try:
            run_pass(run, name, context)
        except (HostUnreachable, DiskFull):
            raise
        except OutOfMemory as error:
            raise _explained(run, context, error) from error
        except GpulabError as error:
            if name in plan.optional:
                warn(f"The session goes on without the {name} pass.\n{error}")
                continue
            if not isinstance(error, FailedUnderProfiler):
                if kind.is_extra and has_profile:
                    write_report(folder, manifest)
                raise
            failure = failure or error  # another profiler may do better
    if failure:
        write_report(folder, manifest)
        failure.next_step += f"\nThe passes that worked are kept: {folder / REPORT}"
        raise failure


def _explained(run: Run, context: Context, error: OutOfMemory) -> GpulabError:
    """Let the program die once more, in the pass that sees what is in memory."""
    plain = GpulabError(error.cause, error.next_step, error.evidence)
    if EXPLAINS_MEMORY not in run.plan.passes or run.manifest.workload.ready:
        return plain
    say("The program ran out of memory. It will run once more, to show what fills it.")
    try:
        run_pass(run, EXPLAINS_MEMORY, context)
    except (HostUnreachable, DiskFull):
        raise
    except GpulabError as other:
        warn(f"That did not work.\n{other}")
        return plain
    summary = write_report(Path(run.plan.folder), run.manifest)
    has_run_out = summary["memory"] and summary["memory"]["has_run_out"]
    return RanOut(error, summary) if has_run_out else plain


def _keep_to_one_host(target: Target, manifest: Manifest, plan: Plan) -> None:
    """Refuse a host other than the session's own, since its passes are compared with each other."""
    host = target.agent.host
    vm = (manifest.lab or {}).get("instance")
    same_vm = not (vm and target.lab) or vm == target.lab.instance
    if manifest.host_name not in (None, host.name) or not same_vm:
        raise GpulabError(
            f"This session began on {manifest.host_name}, which is gone or not selected.",
            "Select its stack, or start a new session.",
        )
    manifest.host_name = host.name
    if isinstance(host, LocalHost):
        plan.host, plan.cwd = "local", plan.cwd or str(Path.cwd())


def _what_is_left(reached: Target | None, manifest: Manifest, plan: Plan) -> str:
    if plan.folder:
        lines = [left_on_host(Run(reached, manifest, plan))] if reached else []
        return "\n".join([*lines, _way_back(manifest, plan)])
    kept = " What was installed or sent is kept for next time."
    is_kept = reached and not reached.pod
    return f"The workload had not started, and no session was made.{kept if is_kept else ''}"


def _way_back(manifest: Manifest, plan: Plan) -> str:
    finished = ", ".join(name for name, ran in manifest.passes.items() if ran.exit_code == 0)
    kept = f"Finished passes are kept: {finished}." if finished else "No pass is finished."
    return f"{kept} Go on with: {INVOKE} profile --resume {shlex.quote(plan.folder)}"


def _explain_loss(error: HostUnreachable, target: Target) -> None:
    """Say why the host was lost, and give up at a lab's run limit, which caps the user's bill."""
    from playbooks.targets.lab_vm import was_stopped

    lab, compute = target.lab, target.compute
    if not (lab and compute and was_stopped(lab)):
        warn(f"{error.cause} Connecting again.")
        with if_interrupted(compute.what_bills if compute else str):
            time.sleep(PAUSE_SECONDS)
        return
    if compute.existing_vm().has_used_its_limit or not lab.spot:
        raise GpulabError(
            "The lab reached its run limit, or was stopped, and has not been started again.",
            f"`{INVOKE} extend 2h` starts it for that long.",
        )
    warn("The lab was preempted. Finished passes are kept.")
