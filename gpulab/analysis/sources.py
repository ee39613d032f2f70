"""The line of the user's own code that a stack is charged to."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any, cast

from gpulab.remote.workspace.throwaway import COPY
from gpulab.session.database import Database
from gpulab.session.summary_format import Place
from gpulab.session.tables import Row

# PyTorch's own traces leave the site-packages folder out of a file's name.
FRAMEWORK = re.compile(
    r"(^|/(site|dist)-packages/)(torch|triton|jax|jaxlib|cupy|numba)/|/torchinductor_|^<frozen "
    r"|/\w\w/c[a-z2-7]{51}\.py$|^<eval_with_key>"
    r"|/lib/python3[.\d]*/(?!site-packages|dist-packages)|/libcu\w+\.so"
)
RUNTIME_FUNCTION = re.compile(r"(__|lib)?cuda(rt|[A-Z])|__device_stub|\?$")
# A package's own command is no more the user's than the package is.
INSTALLED = re.compile(r"/(site|dist)-packages/|/bin/[\w-]+$")
HOOK = re.compile(r"(^|/)gpulab_hook/.*\.py$")
# PyTorch puts a thread's ID before its name, which would keep the ranks' backward passes apart.
THREAD_NAME = r"regexp_replace(threads.name, '^thread \d+ \((.+)\)$', '\1')"
AROUND = 3  # the lines of source that are kept on each side of one


class Sources:
    def __init__(self, session: Database, schema: str = "main") -> None:
        self._session, self._schema = session, schema
        code = session.manifest.workload.code
        self._project = f"{code.host_folder.rstrip('/')}/" if code and code.host_folder else ""

    @cached_property
    def frames(self) -> dict[int | None, Row]:
        if not self._session.is_stored("frames", self._schema):
            return {}
        return {row["frame"]: row for row in self._session.query(f"FROM {self._schema}.frames")}

    def line(self, stack: int | None) -> Place | None:
        """Return the place that a stack is charged to, with the library's line beside it."""
        if not (frames := self.charged_frames(stack)):
            return None
        own, *library = (
            Place(file=self.shown(frame["file"]), line=frame["line"], function=frame["function"])
            for frame in frames
        )
        return Place(**own, library=library[0]) if library else own

    def function(self, stack: int | None) -> tuple[str, str] | None:
        """Return the file and the function of the line that a stack is charged to."""
        return next(((f["file"], f["function"]) for f in self.charged_frames(stack)), None)

    def costliest(self, costs: Iterable[tuple[int | None, float]]) -> Place | None:
        """Return the line whose stacks cost most."""
        return next((line for line, _ in self.by_line(costs) if line), None)

    def by_line(
        self, costs: Iterable[tuple[int | None, float]]
    ) -> list[tuple[Place | None, float]]:
        """Add up stacks' costs by line, the largest first. Each has its costliest library line."""
        by_stack: dict[int | None, float] = defaultdict(float)
        for stack, cost in costs:
            by_stack[stack] += cost
        lines: dict[object, dict[object, list[Any]]] = defaultdict(dict)
        for stack, cost in by_stack.items():
            line = self.line(stack)
            own, *library = line_key(line) if line else (None,)
            lines[own].setdefault(tuple(library), [line, 0])[1] += cost
        totals = [
            (max(each.values(), key=itemgetter(1))[0], sum(cost for _, cost in each.values()))
            for each in lines.values()
        ]
        return sorted(totals, key=lambda total: -total[1])

    def charged_frames(self, stack: int | None) -> list[Row]:
        """Return the user's innermost frame and, if it is further in, a library's innermost.

        A stack with neither gives its innermost frame of the framework.
        """
        framework: list[Row] = []
        library: list[Row] = []
        for frame in self.outwards(stack):
            if frame["file"] and not HOOK.search(frame["file"]):
                if self._is_framework(frame):
                    framework = framework or [frame]
                elif INSTALLED.search(frame["file"]):
                    library = library or [frame]
                else:
                    return [frame, *library]
        return library or framework

    def is_users(self, frame: Row) -> bool:
        file = frame["file"]
        is_others = not file or HOOK.search(file) or INSTALLED.search(file)
        return not (is_others or self._is_framework(frame))

    def outwards(self, stack: int | None) -> Iterator[Row]:
        """Yield a stack's frames, the innermost first."""
        while frame := self.frames.get(stack):
            yield frame
            stack = frame["caller"]

    def shown(self, file: str) -> str:
        """Name a synced file as it is in the project, and a throw-away copy as its original."""
        return file.removeprefix(self._project).rpartition(f"/{COPY}")[2]

    def excerpt(self, place: Place) -> list[tuple[int, str]]:
        """Return the numbered lines around a place, if the session has stored them."""
        file, line = place["file"], place["line"]
        if not (line and (file, line) in self._texts):
            return []
        numbers = [n for n in range(line - AROUND, line + AROUND + 1) if (file, n) in self._texts]
        text = textwrap.dedent("\n".join(self._texts[file, n] for n in numbers))
        return list(zip(numbers, text.split("\n"), strict=False))

    @cached_property
    def _texts(self) -> dict[tuple[str | None, int], str]:
        passes = (n for n in self._session.passes if self._session.is_stored("source_lines", n))
        rows = (row for name in passes for row in self._session.query(f"FROM {name}.source_lines"))
        return {(row["file"], row["line"]): row["text"] or "" for row in rows}

    def _is_framework(self, frame: Row) -> bool:
        # Code that was generated, as Triton's launchers are, belongs to whoever called it.
        called_from = self.frames.get(frame["caller"], {}).get("file", "<string>")
        is_generated = frame["file"] == "<string>" and called_from != "<string>"
        is_stub = RUNTIME_FUNCTION.match(frame["function"]) is not None
        return bool(is_generated or is_stub or FRAMEWORK.search(frame["file"]))


def line_key(line: Place) -> tuple[object, ...]:
    """Return what tells two places apart: the own line, and then any library's."""
    own = line["file"], line["line"], line["function"], line.get("thread")
    return (own, *line_key(line["library"])) if "library" in line else (own,)


def own_line(line: Place) -> Place:
    """Leave out the library's line."""
    return cast(Place, {key: value for key, value in line.items() if key != "library"})


def place(line: Place) -> str:
    """Name a row of top_lines, or a finding's source."""
    if line["file"] is None:
        if str(line["thread"]).startswith("pt_autograd"):
            return f"the backward pass (thread {line['thread']})"
        return f"thread {line['thread']} (no stack)" if line["thread"] else "launch not recorded"
    number = f":{line['line']}" if line["line"] else ""
    library = f", in {place(line['library'])}" if "library" in line else ""
    return f"{line['file'].rpartition('/')[2]}{number} {line['function']}{library}"
