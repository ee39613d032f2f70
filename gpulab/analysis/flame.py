"""Stacks as the tree that the flame graph draws, small enough for a page."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import TypedDict

from gpulab.analysis.sources import Sources
from gpulab.analysis.stacks import REST, Frame, Measure, stacks
from gpulab.analysis.subjects import line_subject, subject
from gpulab.session.session import Session
from gpulab.session.summary_format import Unit

MOST_STACKS = 5000
MOST_NODES = 40_000
MOST_TEXT = 400_000
LONGEST_NAME, LONGEST_FILE = 160, 400

Folded = Mapping[tuple[Frame, ...], float]


class Graph(TypedDict):
    frames: list[Frame]
    subjects: list[str]  # of each frame
    nodes: list[list[int]]  # each is [parent node or -1, frame, own amount, own amount before]
    compares: bool
    unit: Unit


def folded(session: Session, measure: Measure) -> Folded:
    """Return a measure's totals by stack, outermost frame first."""
    sources = Sources(session)

    @functools.cache
    def shown(frame: Frame) -> Frame:
        return frame if frame.kind == "kernel" else frame._replace(file=sources.shown(frame.file))

    totals: Counter[tuple[Frame, ...]] = Counter()
    for stack in stacks(session, measure, MOST_STACKS):
        totals[tuple(map(shown, stack.frames))] += stack.total
    return totals


def frame_subject(frame: Frame) -> str:
    if frame.kind == "kernel":
        return subject("kernel", frame.file)
    if frame.file:
        return line_subject(frame.file, frame.line, frame.name)
    return subject(frame.kind, frame.name)


def graph(
    after: Folded,
    before: Folded | None = None,
    unit: Unit = "nanoseconds",
    labels: Mapping[str, str] | None = None,
    room: float = 1,
) -> Graph:
    """Build the tree of one side, or of two. `labels` names kernels as the page's table does.

    `room` is the share of the largest size that it may have.
    """
    if before is not None:
        after, before = _comparable(after), _comparable(before)
    times = {s: (after.get(s, 0), (before or {}).get(s, 0)) for s in {**after, **(before or {})}}
    frames: dict[Frame, int] = {}
    places: dict[tuple[int, int], int] = {}
    nodes: list[list[int]] = []
    text = 0
    for stack, (ns, before_ns) in sorted(times.items(), key=lambda item: -sum(item[1])):
        node = -1
        has_room = len(nodes) < room * MOST_NODES and text < room * MOST_TEXT
        for frame in stack if has_room else (REST,):
            if frame not in frames:
                frames[frame] = len(frames)
                text += min(len(frame.name), LONGEST_NAME) + min(len(frame.file), LONGEST_FILE)
            place = (node, frames[frame])
            if (node := places.setdefault(place, len(nodes))) == len(nodes):
                nodes.append([*place, 0, 0])
        nodes[node][2] += round(ns)
        nodes[node][3] += round(before_ns)
    return {
        "frames": [_shortened(frame, labels or {}) for frame in frames],
        "subjects": list(map(frame_subject, frames)),
        "nodes": nodes,
        "compares": before is not None,
        "unit": unit,
    }


def _shortened(frame: Frame, labels: Mapping[str, str]) -> Frame:
    name = labels.get(frame.file, frame.name) if frame.kind == "kernel" else frame.name
    file = frame.file[-LONGEST_FILE:] if frame.line else frame.file[:LONGEST_FILE]
    return frame._replace(name=name[:LONGEST_NAME], file=file)


def _comparable(times: Folded) -> Folded:
    """Drop line numbers and folders, which change between two runs."""
    merged: dict[tuple[Frame, ...], float] = {}
    for stack, ns in times.items():
        key = tuple(f._replace(file=PurePath(f.file).name, line=0) if f.line else f for f in stack)
        merged[key] = merged.get(key, 0) + ns
    return merged
