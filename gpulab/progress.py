"""Progress and warnings. They go to standard error, which leaves standard output to results."""

import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from rich.console import Console
from rich.text import Text

from gpulab.errors import GpulabError

OnLine = Callable[[str], None]
TICK_SECONDS, LONGEST_SILENCE = 2, 30
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def new_console(stderr: bool = False, width: int | None = None) -> Console:
    """Make a console that prints text as it is. Under NO_COLOR, rich would keep bold and dim."""
    styles: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    as_it_is: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
    return Console(stderr=stderr, soft_wrap=stderr, width=width, color_system=styles, **as_it_is)


console = new_console(stderr=True)
_lasting_notes: list[Callable[[], str]] = []


def plain(text: str) -> str:
    """Strip the codes that would drive the terminal from a program's or a trace's text."""
    return ESCAPES.sub("", text)


def say(message: str, style: str = "") -> None:
    console.print(plain(message), style=style)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


def confirm(situation: str, question: str, yes: bool, instead: str | None = None) -> None:
    """Go on only with --yes, or with a yes at the terminal. `instead` is another way to agree."""
    if not yes and not sys.stdin.isatty():
        way = instead or "add --yes"
        raise GpulabError(situation, f"There is no terminal to ask at. To go ahead, {way}.")
    say(situation, "yellow")
    if not yes:
        console.print(f"{question} [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise GpulabError("Cancelled.", "")


@contextmanager
def if_interrupted(what_is_left: Callable[[], str]) -> Iterator[None]:
    """Make the task say, after a Ctrl-C in this block, what still runs or still costs money."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if note := what_is_left():
            interrupt.add_note(note)
        raise


def if_interrupted_later(what_is_left: Callable[[], str]) -> None:
    """Set what Ctrl-C says if nothing else does, for what outlasts its block, as a lab does."""
    _lasting_notes.append(what_is_left)


def lasting_note() -> str:
    return _lasting_notes[-1]() if _lasting_notes else ""


@contextmanager
def stage(title: str) -> Iterator[OnLine]:
    """Announce a step. Its latest line, as given to the yielded function, is shown too."""
    started = time.monotonic()
    if console.is_interactive and not console.no_color:
        with console.status(Text(title)) as spinner:
            yield lambda line: spinner.update(_one_line(title, line))
    else:
        say(f"{title} ...")
        with _logged_progress() as show:
            yield show
    say(f"{title}: done in {time.monotonic() - started:.1f} s")


@contextmanager
def _logged_progress() -> Iterator[OnLine]:
    """Show progress in a log, which has no line to redraw: ever more rarely, but never stop."""
    latest, over, started = deque([""], maxlen=1), threading.Event(), time.monotonic()

    def repeat() -> None:
        told, told_at = "", 0.0
        while not over.wait(TICK_SECONDS):
            line, elapsed = plain(latest[-1]).strip()[:200], time.monotonic() - started
            pause = min(elapsed / 4, LONGEST_SILENCE) if line != told else LONGEST_SILENCE
            if elapsed - told_at >= pause:
                say(f"  {elapsed:.0f} s: {line or 'still at work'}", "dim")
                told, told_at = line, elapsed

    ticker = threading.Thread(target=repeat, daemon=True)
    ticker.start()
    try:
        yield latest.append
    finally:
        over.set()
        ticker.join()


def _one_line(title: str, latest: str) -> Text:
    text = Text.assemble(title, "  ", (plain(latest).strip(), "dim"))
    text.truncate(console.width - 3, overflow="ellipsis")
    return text
