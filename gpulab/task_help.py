"""The list of tasks, by job and with the everyday ones first, and the words of a task's help."""

import inspect
from typing import Any

from invoke.parser.argument import Argument
from invoke.program import Program

JOBS = {
    "Find out why it is slow": ("profile", "analyze", "sessions", "export"),
    "Make it faster": ("tune", "compare", "sweep", "replay"),
    "Trace a running job": ("launch", "inject", "capture", "build"),
    "Rent a lab": ("up", "status", "extend", "down", "doctor"),
    "Use a host or a cluster": (
        "setup",
        "ssh",
        "jupyter",
        "monitor",
        "mig-plan",
        "submit",
        "audit",
    ),
    "Work on gpulab": ("env", "init", "test", "bench", "lock"),
}


def list_by_job(program: Program) -> None:
    """Print the tasks. Any that a user has added to their copy of the project come last."""
    tasks = program.collection.tasks
    ours = {name for names in JOBS.values() for name in names}
    for job, names in (JOBS | {"Your own": tuple(sorted(tasks.keys() - ours))}).items():
        if rows := [(name, about(tasks[name])[0]) for name in names if name in tasks]:
            print(f"{job}:")
            program.print_columns(rows)


def about(task: Any) -> list[str]:
    return (inspect.getdoc(task) or "").splitlines() or [""]


def usage(argument: Argument) -> str:
    if argument.positional:
        return argument.names[0].upper()
    value = " [VALUE]" if argument.optional else " VALUE" if argument.takes_value else ""
    return f"--{argument.names[0]}{value}"
