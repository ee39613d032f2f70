"""invoke profile: set a host up, run the passes, bring back a report."""

import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpulab.errors import GpulabError, last_lines
from gpulab.progress import say, stage
from gpulab.remote.runner import LOG
from gpulab.session.folder import TABLES, check_out_folder, create_folder, open_session
from gpulab.session.manifest import Manifest, Pass, Workload
from gpulab.session.tables import TableWriter
from playbooks import passes, prepare, workloads
from playbooks.analyze import write_report
from playbooks.connect import Target, connect

NO_KERNELS = """Likely causes:
- The program did its work on the CPU, or CUDA_VISIBLE_DEVICES hid the GPU.
- It ran in a container, under sudo or through a job queue, where our variables do not reach.
- Another profiler held CUPTI, or libcupti is missing or does not suit the driver.
- It was killed, or left through _exit, within a second of its first kernel."""


@dataclass(frozen=True)
class Run:
    target: Target
    program: workloads.Program
    manifest: Manifest
    folder: Path
    name_on_host: str
    timeout_seconds: int


def profile(
    workload: Workload,
    host: str | None,
    requested: list[str],
    out: str | None,
    timeout_seconds: int,
) -> dict[str, Any]:
    check_out_folder(out)
    with connect(host) as target, _remind_of_cost(target):
        on_gpu = bool(target.facts.gpus)
        prepare.check_host(target)
        names = passes.choose(requested, on_gpu, built_in=bool(workload.model))

        prepare.install_tools(target)
        program = workloads.install(target, workload)
        needs_tracer = on_gpu and any(passes.PASSES[name].uses_tracer for name in names)
        manifest = Manifest(
            workload=workload,
            host_name=target.agent.host.name,
            host=target.facts,
            lab=target.lab.model_dump(exclude={"ssh_private_key"}) if target.lab else None,
            tracer=prepare.build_tracer(target) if needs_tracer else None,
        )

        folder = create_folder(out, workload.label)
        run = Run(target, program, manifest, folder, secrets.token_hex(8), timeout_seconds)
        with manifest.tracking(folder):
            for name in names:
                _run_pass(run, name)
            return write_report(folder, manifest)


@contextlib.contextmanager
def _remind_of_cost(target: Target) -> Iterator[None]:
    try:
        yield
    finally:
        if target.lab:
            price = f"${target.lab.hourly_price_usd:.2f}"
            say(f"The lab bills about {price} an hour while it runs. `pulumi destroy` removes it.")


def _run_pass(run: Run, name: str) -> None:
    agent, manifest, here = run.target.agent, run.manifest, run.folder / name
    session_on_host = f"{run.name_on_host}-{name}"
    there = f"{run.target.facts.home}/sessions/{session_on_host}"
    tracer = manifest.tracer["library"] if manifest.tracer else None
    launch = passes.PASSES[name].launch(there, tracer)
    result = ["--result", f"{there}/{passes.RESULT}"] if run.program.built_in else []
    argv = [*run.program.argv, *result, *launch.arguments]
    manifest.passes[name] = Pass(argv=argv)
    manifest.save(run.folder)

    def fetch(status: dict[str, Any]) -> None:
        manifest.passes[name] = Pass(argv=argv, **status)
        agent.get(there, here)
        agent.call("remove", session=session_on_host)

    with stage(f"Running the {name} pass") as show:
        try:
            agent.call(
                "start",
                folder=there,
                argv=argv,
                env={"PYTHONUNBUFFERED": "1", **launch.env},
                path_first=run.program.path_first,
                gpus=[gpu.uuid for gpu in run.target.facts.gpus],
                timeout_seconds=run.timeout_seconds,
            )
            status = agent.call("follow", show, folder=there)
        except KeyboardInterrupt:
            say("Stopping the workload.")
            fetch(agent.call("stop", folder=there))
            raise
        fetch(status)
        _require_success(name, manifest.passes[name], here / LOG)

        if run.program.built_in:
            manifest.workload.details = json.loads((here / passes.RESULT).read_bytes())["details"]
        with TableWriter(here / TABLES) as tables:
            passes.PASSES[name].read(here, tables)
        if run.target.facts.gpus and name != "baseline":
            _require_kernels(run.folder, name)


def _require_success(name: str, outcome: Pass, log: Path) -> None:
    if outcome.exit_code == 0:
        return
    if outcome.exit_code is None:
        what = "was ended on the host"
        if outcome.state == "timed out":
            what = "reached its time limit (raise it with --timeout)"
    elif outcome.exit_code < 0:
        what = f"was killed by signal {-outcome.exit_code}"
    else:
        what = f"failed with exit code {outcome.exit_code}"
    raise GpulabError(
        f"The workload {what} in the {name} pass.", f"Its whole output is in {log}", _tail(log)
    )


def _require_kernels(folder: Path, name: str) -> None:
    session = open_session(folder)
    if session.query(f"FROM {name}.kernels LIMIT 1"):
        return
    log = folder / name / LOG
    warnings = [row["message"] for row in session.query(f"SELECT message FROM {name}.warnings")]
    raise GpulabError(
        f"No GPU work was captured in the {name} pass.",
        f"{NO_KERNELS}\nThe program's output is in {log}",
        "\n".join(warnings) or _tail(log),
    )


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (64 << 10)))
        return last_lines(file.read().decode(errors="replace"))
