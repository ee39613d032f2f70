"""`gpulab` and `./run`: Invoke, with our project as its search root and help made for it."""

import os
import re
import sys
import traceback
from pathlib import Path

from invoke.exceptions import ParseError
from invoke.program import Program
from invoke.vendor.yaml import YAMLError

from gpulab import project_copies
from gpulab.cli import quiet_if_unread
from gpulab.errors import INVOKE, suggest
from gpulab.project import is_installed, project_root
from gpulab.task_help import about, list_by_job, usage

USEFUL_CORE_FLAGS = {
    "config": "A file of default flags, read before ./invoke.yaml and ~/.invoke.yaml.",
    "help": "Show this, or a task's flags and an example.",
    "print-completion-script": "Print tab completion for bash, zsh or fish.",
    "version": "Show the version.",
}


def main() -> None:
    words = sys.argv[1:]
    if is_installed() and "--complete" not in words:
        _hand_over_to_a_copy(words)
    program = _Program(name="gpulab", binary=INVOKE, binary_names=[INVOKE])
    try:
        with quiet_if_unread():
            program.run([INVOKE, "--search-root", str(project_root()), *_for_invoke(words)])
    except YAMLError as error:  # Invoke reads these files before any task can
        sys.exit(f"Error: A file of usual flags is not valid YAML.\n{error}\nMend it.")
    except RecursionError as error:
        if not any("yaml" in line.filename for line in traceback.extract_tb(error.__traceback__)):
            raise
        sys.exit("Error: A file of usual flags is nested too deeply.\nMend it.")


def _for_invoke(words: list[str]) -> list[str]:
    match words:
        case [name, "--help" | "-h", *_] | ["help", name]:  # or it is taken for the task's file
            return ["--help", name]
        case ["help"]:
            return ["--help"]
        case ["init", folder, *rest] if not folder.startswith("-"):  # Invoke's are never optional
            return ["init", "--folder", folder, *rest]
    return words


def _hand_over_to_a_copy(words: list[str]) -> None:
    """Run the adopted `gpulab init` folder that we are in, which has its own tasks and stacks."""
    if not (copy := project_copies.enclosing(Path.cwd())) or words[:1] == ["init"]:
        return
    if project_copies.is_adopted(copy):
        os.execv(sys.executable, [sys.executable, str(copy / "run"), *words])
    if (copy / "tests").is_dir() and not any(copy.glob("Pulumi.*.yaml")):
        return  # a clone, which has no lab to overlook
    print(
        f"Warning: {copy} has its own tasks and stacks, which this does not use. "
        "Use its ./run, or adopt it with `gpulab init` there.",
        file=sys.stderr,
    )


class _Program(Program):
    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:
            unknown = re.fullmatch(r"No idea what '(.*)' is!", str(error))
            cause = f"{unknown[1]} was not expected here" if unknown else str(error).rstrip("!.")
            if name := error.context and error.context.name:
                advice = f"See: {self.binary} {name} --help"
            else:
                advice = suggest(unknown[1] if unknown else "", self.collection.task_names)
            raise ParseError(f"Error: {cause}.\n{advice}") from None

    def parse_cleanup(self) -> None:
        try:
            super().parse_cleanup()
        except ValueError:
            if self.args.complete.value:  # it splits as a shell would, and fails on an open quote
                sys.exit(0)
            raise

    def print_version(self) -> None:
        from importlib.metadata import version

        print(f"gpulab {version('gpulab')}")

    def print_help(self) -> None:
        self.load_collection()
        print(f"Usage: {self.binary} TASK [FLAGS]\n")
        print(f'Example: {self.binary} profile --command "python train.py"\n')
        list_by_job(self)
        print("Flags:")
        self.print_columns([(f"--{name}", text) for name, text in USEFUL_CORE_FLAGS.items()])

    def print_task_help(self, name: str) -> None:
        context = self.parser.contexts[name]
        positional = [argument.names[0].upper() for argument in context.positional_args]
        print("Usage:", self.binary, name, *positional, *(["[FLAGS]"] if context.args else []))
        text = "\n".join(about(self.collection[name]))
        print("\n" + re.sub(r"\binvoke |\./run ", lambda _: f"{self.binary} ", text) + "\n")
        if context.args:
            self.print_columns([(usage(each), each.help) for each in context.args.values()])
