"""The task decorator: --json, error printing, and Invoke's surprises, settled once."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from invoke.context import Context
from invoke.parser.argument import Argument
from invoke.program import Program
from invoke.tasks import Task

from gpulab import usual_flags
from gpulab.errors import INVOKE, GpulabError
from gpulab.project import project_root
from gpulab.task_help import list_by_job

Body = Callable[..., Any]
REQUIRED = inspect.Parameter.empty
NOTHING_LEFT = "This task left nothing running, and started nothing that costs money."
TASK_NAMES: set[str] = set()
TAKE_A_COMMAND = ("--command", "--setup", "--load")

# Invoke lists tasks by name, and a file of tasks has no other way to change that.
Program.list_flat = list_by_job  # type: ignore[assignment]


class Flag(NamedTuple):
    name: str
    default: Any
    help: str


JSON = Flag("json", False, "Print the result as one JSON document; progress goes to stderr.")
YES = Flag("yes", False, "Agree to the flags that this folder's invoke.yaml gives.")


class _Task(Task[Body]):
    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        """Refuse stray words too. Invoke calls this just before its own "No idea what"."""
        arguments = super().get_arguments(ignore_unknown_help)
        words = sys.argv[1:]
        first_task = next((word for word in words if word in TASK_NAMES), "")
        if first_task == self.name.replace("_", "-") and "--complete" not in words:
            try:
                _refuse_stray_words(words[words.index(first_task) :], arguments)
            except GpulabError as error:
                _fail(error, "--json" in words)
        return arguments


def flag(help: str, default: Any = None) -> Any:
    """Declare a field of a dataclass of flags that several tasks share."""
    return dataclasses.field(default=default, metadata={"help": help})


def task(
    show: Callable[[Any], None] | None = None, **flag_help: str
) -> Callable[[Body], Task[Body]]:
    """Make an Invoke task of a function that takes no context.

    Each parameter is a flag, or a dataclass of them. A flag whose default is () may be repeated.
    With `show`, the function returns data: `show` prints it for people, and --json for scripts.
    Data whose "ok" is false is printed too, and then the task exits with its `exit_status`, or 1.
    """

    def decorate(body: Body) -> Task[Body]:
        name = body.__name__.replace("_", "-")
        TASK_NAMES.add(name)
        flags = list(_flags_of(body, flag_help))
        defaults = {each.name: each.default for each in flags if each.default is not REQUIRED}
        own = {each.name for each in flags}

        @functools.wraps(body)
        def run(context: Context, /, **given: Any) -> None:
            # Invoke takes `invoke analyze --help` for a file named --help.
            if any(given[f.name] in ("--help", "-h") for f in flags if f.default is REQUIRED):
                Program().run(["invoke", "--search-root", str(project_root()), "--help", name])
                sys.exit(0)
            # Invoke switches bytecode off, and every task would then compile all that it imports.
            sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
            as_json = given.pop("json", False)
            with _explaining_failures(as_json):
                _refuse_ignored_arguments(context, given)
                typed = {k: v for k, v in given.items() if v not in (None, False, [])}
                named_file = getattr(context.config, "_runtime_path", None)
                values = usual_flags.complete(name, defaults, typed, named_file)
                result = _call(body, {k: v for k, v in values.items() if k in own})
            with quiet_if_unread():
                if as_json:
                    print(json.dumps(result, indent=2))
                elif show:
                    show(result)
            if isinstance(result, dict) and result.get("ok") is False:
                sys.exit(result.get("exit_status", 1))

        offered = list(flags)
        if "yes" not in own and usual_flags.can_need_consent(defaults):
            offered.append(YES)
        if show:
            offered.append(JSON)
        run.__signature__ = _signature(offered)  # type: ignore[attr-defined]
        repeatable = [each.name for each in flags if each.default == ()]
        helps = {f.name: f"{f.help} Repeatable." if f.default == () else f.help for f in offered}
        # Automatic short flags would give -h to --host.
        return _Task(run, help=helps, auto_shortflags=False, iterable=repeatable)

    return decorate


def _flags_of(body: Body, helps: dict[str, str]) -> Iterator[Flag]:
    for name, parameter in inspect.signature(body).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            for field in dataclasses.fields(parameter.annotation):
                yield Flag(field.name, field.default, field.metadata["help"])
        else:
            yield Flag(name, parameter.default, helps.get(name, ""))


def _signature(flags: list[Flag]) -> inspect.Signature:
    """Build the signature that Invoke sees, in which texts and lists default to None.

    That tells a typed flag from one that was not. Given (), Invoke would split a value's letters.
    """
    ordinary = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(name, ordinary, default=None if isinstance(usual, str | tuple) else usual)
        for name, usual, _ in flags
    ]
    return inspect.Signature([inspect.Parameter("c", ordinary), *parameters])


def _call(body: Body, values: dict[str, Any]) -> Any:
    for name, parameter in inspect.signature(body).parameters.items():
        if dataclasses.is_dataclass(group := parameter.annotation):
            own = [field.name for field in dataclasses.fields(group) if field.name in values]
            values[name] = parameter.annotation(**{key: values.pop(key) for key in own})
    return body(**values)


@contextlib.contextmanager
def _explaining_failures(as_json: bool) -> Iterator[None]:
    # A cancelled job stops its workload as Ctrl-C does. A hang-up leaves it to --resume.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(sys.stdout, "reconfigure"):  # an ASCII terminal has no µs
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    except GpulabError as error:
        _fail(error, as_json)
    except OSError as error:
        from gpulab.common import disk_space

        other = GpulabError(f"{error}.", "Check the path and its permissions.")
        _fail(disk_space.explain(error, os.curdir) or other, as_json)
    except KeyboardInterrupt as interrupt:
        signal.signal(signal.SIGINT, lambda *_: None)  # another would cut the message short
        from gpulab.progress import lasting_note

        left = "\n".join(dict.fromkeys(_notes(interrupt))) or lasting_note() or NOTHING_LEFT
        _fail(GpulabError("Interrupted.", left), as_json, status=130)


def _notes(error: BaseException | None) -> list[str]:
    """Collect an interrupt's notes, and those of an earlier one whose clean-up it cut short."""
    return [*_notes(error.__context__), *getattr(error, "__notes__", [])] if error else []


@contextlib.contextmanager
def quiet_if_unread() -> Iterator[None]:
    """Ignore a closed standard output, as when it goes to `head`."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse_stray_words(words: list[str], arguments: list[Argument]) -> None:
    """Explain a word that is no flag of the task. `words` begin with the task's name."""
    own = {f"--{argument.names[0]}": argument for argument in arguments}
    core = {f"--{each.names[0]}": each for each in (*Program().core_args(), *Program().task_args())}
    rest = [part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    task_name, flag, value = rest.pop(0), "", ""
    while rest and (word := rest.pop(0)) not in (*TASK_NAMES, "--"):
        if known := (core | own).get(word):
            has_value = known.takes_value and not known.optional and rest
            flag, value = word, rest.pop(0) if has_value else ""
            continue
        nearest = difflib.get_close_matches(word.lower(), own, n=1, cutoff=0.8)
        guess = f"Did you mean {nearest[0]}?" if nearest else ""
        if flag in TAKE_A_COMMAND and word != "-h":
            raise GpulabError(
                f"{flag} takes one string, so {word} is neither a part of it nor a flag.",
                guess or f"Put it in quotes: {flag} {shlex.quote(f'{value} {word} ...')}",
            )
        if word.startswith("--"):
            raise GpulabError(
                f"{task_name} has no flag {word}.", guess or f"See: {INVOKE} {task_name} --help"
            )


def _refuse_ignored_arguments(context: Context, flags: dict[str, Any]) -> None:
    if "--" in sys.argv[1:-1]:
        raise GpulabError(
            "Invoke ignores everything after `--`.",
            'Put a program and its arguments in one string: --command "python train.py --lr 3e-4".',
        )
    if context.config.run.dry:
        if "dry_run" not in flags:
            raise GpulabError("This task has no dry run, so nothing was done.", "Leave out --dry.")
        flags["dry_run"] = True


def _fail(error: GpulabError, as_json: bool, status: int = 1) -> NoReturn:
    from gpulab.progress import say

    say(f"Error: {error.cause}", "bold red")
    for line in error.evidence.splitlines():
        say(f"  | {line}", "dim")
    if error.next_step:
        say(error.next_step)
    if as_json:
        print(json.dumps({"error": vars(error)}, indent=2))
    sys.exit(status)
