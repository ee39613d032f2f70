"""Reads which source each kernel has from the text of XLA's scheduled modules."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpulab_hook.call_stacks import Stack

TEXT = re.compile(r'^(\d+) "(.*)"$', re.M)
LOCATION = re.compile(r"^(\d+) {file_name_id=(\d+) function_name_id=(\d+) line=(\d+)", re.M)
FRAME = re.compile(r"^(\d+) {file_location_id=(\d+) parent_frame_id=(\d+)}", re.M)
LAUNCH = re.compile(r'%(\S+) = .* (?:(fusion)\(|custom-call\(.*target="__cu(?:blas|dnn)).*')
METADATA = re.compile(r'\b(op_name|stack_frame_id|deduplicated_name)="?((?<=")[^"]*|\d+)')
# In an operator's name, the first of these says which half of a gradient it is.
HALVES = {"transpose(": "(backward)", "jvp(": "forward"}

Origin = tuple[tuple[str, str, int], ...]


def kernel_sources(modules: Iterable[str]) -> list[dict[str, object]]:
    """List each fusion's stack, and those of the calls to cuBLAS and cuDNN between two fusions."""
    fusions: dict[str, list[Origin]] = defaultdict(list)
    between: dict[tuple[str, str, int], list[list[Origin]]] = defaultdict(list)
    for text in modules:
        stacks = _stacks(text)
        for computation in text.split("\n}\n"):
            launches = list(_launches(computation, stacks))
            named = [(place, name) for place, (name, _) in enumerate(launches) if name]
            # It runs again and again, so its first fusion follows its last.
            again = [(place + len(launches), name) for place, name in named[:1]]
            origins = [origin for _, origin in launches] * 2
            for (place, name), (end, following) in zip(named, named[1:] + again):
                fusions[name].append(origins[place])
                if calls := origins[place + 1 : end]:
                    between[name, following, len(calls)].append(calls)
    rows: list[dict[str, object]]
    rows = [{"kernel": name, "stack": _shared(each)} for name, each in fusions.items()]
    for (*pair, _), each in between.items():
        rows.append({"between": pair, "stacks": list(map(_shared, zip(*each)))})
    return rows


def _launches(computation: str, stacks: dict[int, Stack]) -> Iterator[tuple[str, Origin]]:
    """Yield each kernel's name and origin. A library's kernel has no name that XLA knows."""
    for launch in LAUNCH.finditer(computation):
        metadata = dict[str, str](METADATA.findall(launch[0]))
        name = metadata.get("deduplicated_name", str(launch[1])) if launch[2] else ""
        stack = stacks.get(int(metadata.get("stack_frame_id", 0)), [])
        half = [("", h, 0) for sign, h in HALVES.items() if sign in metadata.get("op_name", "")]
        yield re.sub(r"\W", "_", name), (*stack, *half[:1]) if stack else ()


def _shared(origins: Iterable[Origin]) -> Origin:
    """Return what holds for a kernel with several origins: their common callers, and any half."""
    origins = set(origins)
    callers = []
    for frames in zip(*origins):
        if len(set(frames)) > 1:
            break
        callers.append(frames[0])
    (last, *others) = {origin[-1:] for origin in origins}
    is_one_half = len(origins) > 1 and callers and not others and not last[0][0]
    return (*callers, *last) if is_one_half else tuple(callers)


def _stacks(text: str) -> dict[int, Stack]:
    tables = text.partition("\nFileLocations\n")[0].partition("\nFunctionNames\n")[::2]
    files, functions = (dict(TEXT.findall(table)) for table in tables)
    places = {n: (files[f], functions[g], int(line)) for n, f, g, line in LOCATION.findall(text)}
    frames, stacks = FRAME.findall(text), dict[int, Stack]()
    for number, place, parent in frames:
        # The first frame has no parent, so its number for one shows where the numbers start.
        stacks[int(number)] = [*stacks.get(int(parent) - int(frames[0][2]), []), places[place]]
    return stacks
