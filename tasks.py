"""gpulab's tasks. Each parses its flags, calls a playbook and prints.

Playbooks are imported inside the tasks, so that `--help` is quick and a task needs only the
packages that it uses.
"""

from typing import Any

from gpulab.cli import task

HOST = "local, or USER@HOST[:PORT]. Default: the selected stack's lab, else this machine."
PYTHON = "An interpreter on the host, to use instead of the pinned environment."
OUT = "The session folder. Default: a new one under ./sessions."


def _print_summary(summary: dict[str, Any]) -> None:
    from gpulab.report.terminal import print_summary

    print_summary(summary)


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
) -> dict[str, Any]:
    """Profile a model or a command, and write a report.

    Example: invoke profile --model flan-t5
    """
    from gpulab.units import parse_duration
    from playbooks.passes import parse_names
    from playbooks.profile import profile
    from playbooks.workloads import describe

    workload = describe(model, command, weights, steps, python)
    return profile(workload, host, parse_names(passes), out, max(1, parse_duration(timeout)))


@task(_print_summary, file="A gpulab trace (a file or its folder) or a PyTorch trace.", out=OUT)
def analyze(file: str, out: str | None = None) -> dict[str, Any]:
    """Write a report from a trace that was recorded elsewhere.

    Example: invoke analyze gpulab-trace
    """
    from playbooks.analyze import analyze

    return analyze(file, out)


@task(lambda built: print(built["library"]), host="local (the default), or USER@HOST[:PORT].")
def build(host: str = "local") -> dict[str, str]:
    """Build the tracer and print its path.

    Example: invoke build
    """
    from playbooks.connect import connect
    from playbooks.prepare import build_tracer

    with connect(host) as target:
        return build_tracer(target)


def _print_benchmarks(results: dict[str, Any]) -> None:
    from playbooks.bench import print_results

    print_results(results)


@task(
    _print_benchmarks,
    only="Some of flan-t5,training,storm,continuous. Default: all.",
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
