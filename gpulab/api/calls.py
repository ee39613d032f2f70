"""Tasks as functions. Each runs in a process of its own, so it cannot disturb the caller's."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from gpulab.api.opened import Session
from gpulab.errors import GpulabError

REPEATABLE = {"set", "fix", "env", "secret", "data", "share", "pull_secret", "volume"}
START = "import sys; sys.argv[0] = 'gpulab'; from gpulab.command import main; main()"


def analyze(path: str | os.PathLike[str], **flags: Any) -> Session:
    """Write a session from a trace that was recorded elsewhere. It takes the task's flags."""
    return _run("analyze", {"file": path, **flags}, is_shown=True)


def profile(**flags: Any) -> Session:
    """Profile a `command` or a `model`. It takes the task's flags, as in `steps=50`."""
    return _run("profile", flags, is_shown=True)


def analyze_quietly(path: str, out: str | os.PathLike[str] | None) -> Session:
    return _run("analyze", {"file": path, "out": out}, is_shown=False)


def _run(task: str, flags: Mapping[str, Any], is_shown: bool) -> Session:
    ordered = sorted(flags.items(), key=lambda flag: flag[0] == "command")  # for plainer errors
    words = [word for name, value in ordered for word in _words(name, value)]
    argv, said = [sys.executable, "-P", "-c", START, task, "--json", *words], []
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            errors="replace",
            # A notebook asks for colour, and would get spinners.
            env=os.environ | {"NO_COLOR": "1"},
            start_new_session=True,  # so that an interrupt reaches it once, through us
        ) as child,
    ):
        assert child.stderr
        try:
            for line in child.stderr:
                said.append(line)
                sys.stderr.write(line * is_shown)
        except KeyboardInterrupt:
            child.terminate()
            sys.stderr.writelines(child.stderr)  # it says what still runs or bills
            raise
        stdout.seek(0)
        printed = stdout.read()
    if not printed.startswith(b"{"):
        raise GpulabError(
            f"{task} could not run.", f"See: gpulab {task} --help", "".join(said[-9:])
        )
    result = json.loads(printed)
    if "error" in result:
        raise GpulabError(**result["error"])
    return Session(result["session"])


def _words(name: str, value: Any) -> Iterator[str]:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, Mapping):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list | tuple):
        texts = list(map(str, value))
        values = texts if name in REPEATABLE else [shlex.join(texts)]
        yield from (f"{flag}={text}" for text in values)
    elif value is True:
        yield flag
    elif value is not None and value is not False:
        yield f"{flag}={value}"
