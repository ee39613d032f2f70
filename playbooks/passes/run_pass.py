"""One pass: start it, follow it, fetch it and read it. Each step can be taken again."""

import contextlib
import functools
import json
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from gpulab.errors import GpulabError, HostUnreachable
from gpulab.progress import OnLine, say, stage, warn
from gpulab.readers.hook_files import RESULT
from gpulab.readers.load import parse_load
from gpulab.readers.telemetry import read_telemetry
from gpulab.remote import files
from gpulab.remote.runner import control, sampler, server
from gpulab.remote.runner.control import ALIVE, WAITING
from gpulab.remote.runner.job_types import Status
from gpulab.session.folder import TABLES
from gpulab.session.manifest import Manifest, Pass, Plan
from gpulab.session.roles import is_untraced
from gpulab.session.tables import TableWriter
from playbooks.passes import kind_of, outcome, source_lines
from playbooks.passes.kind import Context, hook_files
from playbooks.passes.output import end_of
from playbooks.staging import secrets
from playbooks.targets.target import Target
from playbooks.tuning import fix_file
from playbooks.tuning.fixes import parse as parse_fixes

NO_OTHER_TOOL = dict.fromkeys(
    [
        "CUDA_INJECTION64_PATH",
        "NVTX_INJECTION64_PATH",
        "GPULAB_HOOK",
        "GPULAB_SAMPLER",
        "GPULAB_FIXES",
    ]
)
RUNNING, UNFETCHED = "running", "unfetched"


@dataclass(frozen=True)
class Run:
    """A session, on a host that is connected now."""

    target: Target
    manifest: Manifest
    plan: Plan

    def here(self, name: str) -> Path:
        return Path(self.plan.folder) / name

    def there(self, name: str) -> str:
        return f"{self.target.facts.home}/sessions/{self.plan.id}/{name}"

    def is_fetched(self, name: str) -> bool:
        return self.manifest.passes.get(name, Pass()).exit_code == 0


def run_pass(run: Run, name: str, context: Context) -> None:
    if runs_now := not run.is_fetched(name):
        with stage(f"Running the {name} pass") as show:
            try:
                status = _run_on_host(run, name, context, _telling_of_a_wait(show))
            except KeyboardInterrupt:
                say("Stopping the workload. Ctrl-C again leaves without waiting for that.")
                with contextlib.suppress(GpulabError):  # or a lost host would be tried again
                    stop_and_fetch(run, name)
                raise
            _fetch(run, name, status)
            if run.target.lab and status["state"] in ("stopped", "lost"):
                raise HostUnreachable(f"The lab ended the {name} pass, as it does to stop.", "")
            outcome.require_success(name, run.manifest, run.here(name))
    try:
        read_pass(run, name)
        if not run.manifest.has_run_out_of_memory:
            outcome.require_work(name, Path(run.plan.folder), on_gpu=bool(run.target.facts.gpus))
    except GpulabError as error:
        argv = run.manifest.passes[name].argv  # with no exit code, --resume repeats it
        run.manifest.passes[name] = Pass(state="empty", problem=error.cause, argv=argv)
        shutil.rmtree(run.here(name) / TABLES, ignore_errors=True)
        raise
    if runs_now:
        folder, workload = Path(run.plan.folder), run.manifest.workload
        source_lines.keep(run.target.agent, folder, name, workload, context.program)
    if (problem := run.manifest.passes[name].problem) and run.is_fetched(name):
        warn(f"The {name} pass: {problem}")


def stop_and_fetch(run: Run, name: str) -> None:
    if status := run.target.agent.call(control.stop, folder=run.there(name)):
        _fetch(run, name, status)
    elif run.manifest.passes.get(name, Pass()).state == RUNNING:  # the host never got it
        run.manifest.passes.pop(name, None)


def left_on_host(run: Run) -> str:
    """Say whether the workload still runs, to one who has just pressed Ctrl-C."""
    host = run.manifest.host_name
    for name, ran in () if run.target.pod else run.manifest.passes.items():
        if ran.state == UNFETCHED:
            return f"The workload has ended. The {name} pass's files are still on {host}."
        if ran.state == RUNNING:
            return (
                f"The {name} pass may still run on {host}, at most until its --timeout. "
                f"This ends it there: pkill -L -F {shlex.quote(f'{run.there(name)}/{ALIVE}')}"
            )
    return "The workload is no longer running."


def read_pass(run: Run, name: str) -> None:
    here, kind = run.here(name), kind_of(name)
    is_first = not kind.is_extra or not run.manifest.workload.details
    if (here / RESULT).exists() and is_first:
        run.manifest.workload.details = json.loads((here / RESULT).read_bytes())["details"]
    try:
        if not (here / TABLES).exists():
            unfinished = here / f"{TABLES}.partial"
            shutil.rmtree(unfinished, ignore_errors=True)
            with TableWriter(unfinished) as tables:
                kind.read(here, tables)
                _read_what_every_pass_has(here, tables)
            unfinished.rename(here / TABLES)
    except GpulabError:
        _delete_spent_files(run, name)
        raise
    _delete_spent_files(run, name)


def _delete_spent_files(run: Run, name: str) -> None:
    if spent := kind_of(name).spent_file:
        (run.here(name) / spent).unlink(missing_ok=True)


def _read_what_every_pass_has(folder: Path, tables: TableWriter) -> None:
    if (folder / sampler.FILE).exists():
        read_telemetry(folder / sampler.FILE, tables)
    if (folder / server.LOAD_TIMES).exists():
        times = json.loads((folder / server.LOAD_TIMES).read_bytes())
        tables.add("load", **times, **parse_load(end_of(folder / server.LOAD_LOG)))


def _telling_of_a_wait(show: OnLine) -> OnLine:
    """Say a wait for the GPU aloud, once: it may last an hour, and progress needs a terminal."""
    tell_once = functools.cache(say)
    return lambda line: tell_once(line) if line == WAITING else show(line)


def _run_on_host(run: Run, name: str, context: Context, show: OnLine) -> Status:
    manifest, program, device = run.manifest, context.program, context.device
    kind = kind_of(name)
    counting = ["model_calls"] if run.plan.counts_calls and is_untraced(name) else []
    job = kind.job(replace(context, probes=[*kind.probes, *counting]), run.there(name))
    last = job["runs"][-1]
    manifest.passes[name] = Pass(argv=[*last.get("tool", ()), *last["argv"]])
    manifest.save(Path(run.plan.folder))
    env = {"PYTHONUNBUFFERED": "1", **NO_OTHER_TOOL, **program.env}
    env |= {"CUDA_VISIBLE_DEVICES": device} if device else {}
    if fixes := manifest.workload.fixes:
        env["GPULAB_FIXES"] = fix_file.source(parse_fixes(fixes))
    job = secrets.filled_in(job, manifest.workload) | {
        "env": env | secrets.values(manifest.workload),
        "secrets": manifest.workload.secrets,
        "cwd": run.plan.cwd,
        "workspace": program.workspace,
        "path_first": program.path_first,
        "gpus": [device] if device else [gpu.uuid for gpu in run.target.facts.gpus],
        "timeout_seconds": run.plan.timeout_seconds,
    }
    if not program.built_in:
        job["hook"] = hook_files()
    stored = manifest.model_dump(mode="json")
    return run.target.agent.follow(show, control.run, run.there(name), job, stored)


def _fetch(run: Run, name: str, status: Status) -> None:
    """Fetch a pass, and delete the host's copy once ours is whole and the manifest says so."""
    manifest, folder = run.manifest, Path(run.plan.folder)
    argv = manifest.passes.get(name, Pass()).argv
    manifest.passes[name] = Pass(state=UNFETCHED, argv=argv)
    shutil.rmtree(run.here(name), ignore_errors=True)  # an earlier attempt's files
    run.target.agent.get(run.there(name), run.here(name))
    manifest.passes[name] = Pass(argv=argv, **status)
    if not run.is_fetched(name):  # it will not be read
        _delete_spent_files(run, name)
    manifest.save(folder)
    run.target.agent.call(files.remove, session=run.plan.id, only_pass=name)
