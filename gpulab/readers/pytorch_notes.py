"""What our probes write beside a trace of torch.profiler: the line log, and the live tensors."""

import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpulab.readers.cuda import Integers
from gpulab.readers.nesting import Frames
from gpulab.session.arrays import FOREVER

# The two clocks agree to within this, and no operator calls back into Python so soon.
SETTLING_NS = 1500
BRIEF_NS = 10_000


class Notes(NamedTuple):
    lines: dict[str, Any] | None = None
    tensors: dict[str, Any] | None = None
    steps_taken: int | None = None


def notes_beside(trace: Path) -> Notes:
    pid = trace.name.removeprefix("torch-trace-").partition(".")[0]
    lines, tensors, steps = (
        trace.with_name(name)
        for name in (f"lines-{pid}.json.gz", f"tensors-{pid}.json", f"steps-{pid}.jsonl")
    )
    return Notes(
        json.loads(gzip.decompress(lines.read_bytes())) if lines.exists() else None,
        json.loads(tensors.read_bytes()) if tensors.exists() else None,
        steps.read_bytes().count(b"\n") if steps.exists() else None,
    )


class LineLog:
    """One thread's stack at any time. Only the stacks that are asked for become frames."""

    def __init__(self, log: dict[str, Any], origin_ns: int, frames: Frames) -> None:
        self._times, self._stacks = np.array(log["times"]) - origin_ns, np.array(log["stacks"])
        self.extent: Integers = self._times[[1, -1]]  # the first entry stands for all earlier time
        self._places, self._frames = log["frames"], frames
        self._known = {0: 0}

    def entries_of(self, starts: Integers, durations: Integers) -> Integers:
        return self.entries_at(starts + np.minimum(durations // 2, SETTLING_NS))

    def entries_at(self, times: Integers) -> Integers:
        return np.asarray(np.searchsorted(self._times, times, "right").clip(1) - 1)

    def is_brief_at(self, times: Integers) -> Integers:
        """Say where the thread was on a line that is so quick that logging it took most of it.

        Such a line is also quick where the thread happened to lose its core on it.
        """
        is_brief = np.diff(self._times, append=FOREVER) < BRIEF_NS
        visits = np.bincount(self._stacks)
        is_quick = np.bincount(self._stacks, is_brief) > 0.99 * visits
        return np.asarray((is_brief | is_quick[self._stacks])[self.entries_at(times)])

    def frame_of(self, entry: int) -> int:
        number, unknown = int(self._stacks[entry]), []
        while number not in self._known:
            unknown.append(number)
            number = self._places[number - 1][0]
        frame = self._known[number]
        for number in reversed(unknown):
            _, file, function, line = self._places[number - 1]
            frame = self._known[number] = self._frames.chain(frame, [(file, function, line)])
        return frame
