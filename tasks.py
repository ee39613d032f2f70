"""gpulab's tasks. Each parses its flags, calls a playbook and prints.

Playbooks are imported inside the tasks, so that `--help` is quick and a task needs only the
packages that it uses.
"""

import importlib
from collections.abc import Callable
from typing import Any

from gpulab.cli import task

HOST = "local, or USER@HOST[:PORT]. Default: the selected stack's lab, else this machine."
PYTHON = "An interpreter on the host, to use instead of the pinned environment."
OUT = "The session folder. Default: a new one under ./sessions."


def _printer(module: str, function: str) -> Callable[[Any], None]:
    return lambda result: getattr(importlib.import_module(module), function)(result)


_print_summary = _printer("gpulab.report.terminal", "print_summary")


@task(
    _print_summary,
    model="flan-t5 (large on a GPU, small on a CPU), or a size such as flan-t5-base.",
    command="A shell command to profile instead. It runs on the host, once for each pass.",
    host=HOST,
    passes="Some of baseline,trace,torch. Default: baseline and the best that the host allows.",
    out=OUT,
    python=PYTHON,
    weights="pretrained (the default), or random, which needs no download.",
    steps="How many steps of --model to measure. Default: 10.",
    timeout="The longest that one pass may run. Default: 1h.",
    device="The GPU or MIG slice to use: 1, 0:2, 1g.10gb or a UUID. Default: all.",
    resume="Finish the newest session that was cut short, or the one in this folder.",
    yes="Allow privileged set-up and a reboot on a host that is not our lab.",
)
def profile(
    model: str | None = None,
    command: str | None = None,
    host: str | None = None,
    passes: str | None = None,
    out: str | None = None,
    python: str | None = None,
    weights: str | None = None,
    steps: str | None = None,
    timeout: str = "1h",
    device: str | None = None,
    resume: str | bool | None = None,
    yes: bool = False,
) -> dict[str, Any]:
    """Profile a model or a command, and write a report.

    Example: invoke profile --model flan-t5
    """
    from gpulab.session.manifest import Plan
    from gpulab.units import parse_duration
    from playbooks import profile as playbook
    from playbooks.passes import parse_names
    from playbooks.workloads import describe

    if resume:
        asked = describe(model, command, weights, steps, python) if model or command else None
        return playbook.resume(resume if isinstance(resume, str) else out, asked, yes)
    workload = describe(model, command, weights, steps, python)
    limit = max(1, parse_duration(timeout))
    plan = Plan(host=host, device=device, passes=parse_names(passes), timeout_seconds=limit)
    return playbook.profile(workload, plan, out, yes)


profile.optional = ("resume",)


@task(_print_summary, file="A gpulab trace (a file or its folder) or a PyTorch trace.", out=OUT)
def analyze(file: str, out: str | None = None) -> dict[str, Any]:
    """Write a report from a trace that was recorded elsewhere.

    Example: invoke analyze gpulab-trace
    """
    from playbooks.analyze import analyze

    return analyze(file, out)


@task(
    _printer("playbooks.status", "print_status"),
    project="The Google Cloud project, on first use.",
    yes="Do not ask, whatever the worst case costs.",
)
def up(project: str | None = None, yes: bool = False) -> dict[str, Any]:
    """Check the project, show the price, and bring the lab up.

    Example: invoke up --project my-project
    """
    from playbooks.up import up

    return up(project, yes)


@task(yes="Do not ask, even if sessions on the lab cannot be fetched.")
def down(yes: bool = False) -> None:
    """Fetch the sessions that are still on the lab, then destroy it.

    Example: invoke down
    """
    from playbooks.down import down

    down(yes)


@task(_printer("playbooks.status", "print_status"))
def status() -> dict[str, Any]:
    """Show the lab's state, time left and spend.

    Example: invoke status
    """
    from playbooks.status import status

    return status()


@task(
    _printer("playbooks.status", "print_status"),
    time="How much longer the lab may run, such as 2h.",
    yes="Do not ask.",
)
def extend(time: str, yes: bool = False) -> dict[str, Any]:
    """Give the lab more time, and keep its disk.

    Example: invoke extend 2h
    """
    from playbooks.extend import extend

    return extend(time, yes)


@task(_printer("playbooks.doctor", "print_checks"), host=HOST)
def doctor(host: str | None = None) -> dict[str, Any]:
    """Check the project, its quota and a live host, and name each fix.

    Example: invoke doctor
    """
    from playbooks.doctor import doctor

    return doctor(host)


@task(
    _printer("playbooks.setup", "print_steps"),
    host=HOST,
    mig='A MIG layout to apply, such as "3g.40gb,2x1g.10gb"; a mig-parted FILE:NAME; or off.',
    dry_run="List the steps and change nothing.",
    yes="Allow privileged changes and a reboot on a host that is not our lab.",
)
def setup(
    host: str | None = None, mig: str | None = None, dry_run: bool = False, yes: bool = False
) -> dict[str, Any]:
    """Make a host ready for profilers. A second run changes nothing.

    Example: invoke setup --host me@gpu-box --dry-run
    """
    from playbooks.setup import setup

    return setup(host, mig, dry_run, yes)


@task(
    _printer("gpulab.report.mig", "print_plan"),
    gpu="a100-40gb, a100-80gb, h100, h200 or b200.",
    layout='Slices for each GPU, such as "3g.40gb,2x1g.10gb".',
    file="A mig-parted YAML file, or a ConfigMap that holds one.",
    name="The configuration to take from --file.",
    count="How many GPUs the machine has. Default: 1, or as many as the file names.",
)
def mig_plan(
    gpu: str | None = None,
    layout: str | None = None,
    file: str | None = None,
    name: str | None = None,
    count: str | None = None,
) -> dict[str, Any]:
    """Work out where MIG slices go, and draw it.

    Example: invoke mig-plan --gpu a100-80gb --layout "3g.40gb,2x1g.10gb"
    """
    from playbooks.mig_plan import mig_plan

    return mig_plan(gpu, layout, file, name, count)


@task(host=HOST, command="Run this instead of a shell.")
def ssh(host: str | None = None, command: str | None = None) -> None:
    """Open a shell on the lab.

    Example: invoke ssh --command nvidia-smi
    """
    from playbooks.ssh import ssh

    ssh(host, command)


@task(host=HOST, port="The port on this machine. Default: 8888, or a free one.")
def jupyter(host: str | None = None, port: str | None = None) -> None:
    """Run JupyterLab on the host, through a tunnel, and fetch the reports made there.

    Example: invoke jupyter
    """
    from playbooks.jupyter import jupyter

    jupyter(host, port)


@task(
    _printer("gpulab.report.monitor", "print_sample"), host=HOST, once="Print one sample and end."
)
def monitor(host: str | None = None, once: bool = False) -> dict[str, Any]:
    """Watch the host's GPUs. Ctrl-C ends it; with --json, the last sample is printed.

    Example: invoke monitor
    """
    from playbooks.monitor import monitor

    return monitor(host, once)


@task(lambda built: print(built["library"]), host="local (the default), or USER@HOST[:PORT].")
def build(host: str = "local") -> dict[str, str]:
    """Build the tracer and print its path.

    Example: invoke build
    """
    from playbooks.connect import connect
    from playbooks.prepare import build_tracer

    with connect(host) as target:
        return build_tracer(target)


@task(
    _printer("playbooks.bench", "print_results"),
    only="Some of flan-t5,training,storm,continuous,continuous-attached. Default: all.",
    rounds="How many turns each contender takes. Default: 12.",
    python=PYTHON,
)
def bench(only: str | None = None, rounds: str = "12", python: str | None = None) -> dict[str, Any]:
    """Measure the tracer's cost beside its peers, on this machine's GPU.

    Example: invoke bench --only flan-t5
    """
    from playbooks.bench import bench

    return bench(only, rounds, python)


@task()
def env() -> None:
    """Print the line that puts pulumi and invoke on the PATH. Installs Pulumi if it is missing.

    Example: eval "$(./run env)"
    """
    from playbooks.shell import exports

    print(exports())


@task(only="Run just the tests that match this pytest -k expression.")
def test(only: str | None = None) -> None:
    """Fetch the programs that the tests need, and run every check.

    Example: ./run test --only stacks
    """
    from playbooks.checks import run_checks

    run_checks(only)


@task()
def lock() -> None:
    """Regenerate the lock files, after editing pyproject.toml or workloads/requirements/wanted.in.

    Example: ./run lock
    """
    from playbooks.lock import lock

    lock()
