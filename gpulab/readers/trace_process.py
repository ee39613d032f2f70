"""What is known about one traced process, gathered over all of its files."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gpulab.readers.segment import Rows
from gpulab.session.tables import TableWriter

ALIVE, OPENED, CLOSED, EXITED = range(4)
LOSS_REASONS = [
    "the tracer's queue was full",
    "CUPTI had no buffer",
    "not finished at exit, or CUPTI lacked the GPU memory to time it",
    "removed under the disk cap before it was written",
]


@dataclass
class TracedProcess:
    number: int
    facts: dict[str, str] = field(default_factory=dict)
    devices: dict[int, dict[str, object]] = field(default_factory=dict)
    threads: dict[int, str] = field(default_factory=dict)
    losses: dict[int, int] = field(default_factory=dict)
    segments: dict[str, str] = field(default_factory=dict)  # number: records before it
    range_begins: list[pa.Table] = field(default_factory=list)
    range_ends: list[Rows] = field(default_factory=list)

    observed_ns: int = 0
    captured_ns: int = 0
    measured_ns: tuple[int | None, int | None] = (None, None)  # from and until, by the hook
    ever_captured: bool = False
    exited: bool = False
    _last_time: int | None = None
    _capturing: bool = False

    def follow(self, timeline: Rows) -> None:
        for time, moment in timeline.tolist():
            elapsed = max(0, time - (self._last_time or time))
            self.observed_ns += elapsed
            self.captured_ns += elapsed if self._capturing else 0
            self._last_time = max(time, self._last_time or time)
            self._capturing = moment == OPENED or (moment == ALIVE and self._capturing)
            self.ever_captured |= moment == OPENED
            self.exited |= moment == EXITED

    def write(self, tables: TableWriter) -> None:
        facts, process = self.facts, self.number
        cupti = "cupti_path" in facts and f"{facts['cupti_path']} ({facts.get('cupti_version')})"
        pid, rank = facts.get("pid", ""), facts.get("rank", "")
        tables.add(
            "processes",
            process=process,
            pid=int(pid) if pid.isdecimal() and len(pid) < 12 else None,
            observed_ns=min(self.observed_ns, 2**62),
            captured_ns=min(self.captured_ns, 2**62),
            measured_from_ns=self.measured_ns[0],
            measured_until_ns=self.measured_ns[1],
            cupti=cupti or None,
            rank=int(rank) if rank.isdecimal() and len(rank) < 9 else None,
            **{key: facts.get(key) for key in ("host", "program", "capture", "stacks", "steps")},
        )
        for device, columns in self.devices.items():
            tables.add("devices", process=process, device=device, **columns)
        for thread, name in self.threads.items():
            tables.add("threads", process=process, thread=thread, name=name)
        for reason, count in self.losses.items():
            text = LOSS_REASONS[reason] if 0 <= reason < len(LOSS_REASONS) else "unknown"
            tables.add("losses", process=process, reason=text, count=count)
        for message in self._warnings():
            tables.add("warnings", message=f"{facts.get('program')} (pid {pid}): {message}.")
        self._write_ranges(tables)

    def _warnings(self) -> list[str]:
        facts = self.facts
        messages = [facts["problem"]] if "problem" in facts else []
        if "cupti_path" not in facts:
            return messages
        if facts.get("stacks", "").startswith("none: unsupported"):
            messages.append(f"no stacks were recorded: {facts['stacks'].removeprefix('none: ')}")
        if self.segments.keys() != set(map(str, range(len(self.segments)))):
            before = next(iter(self.segments.values()))
            missing = "some of its files" if before == "0" else f"{before} earlier records"
            messages.append(f"{missing} are not here, as under a disk cap; totals cover the rest")
        if not self.exited:
            messages.append("it was killed or is still running, so its last second may be missing")
        if not self.ever_captured:
            trigger = {
                "nvtx": f"the NVTX range {facts.get('capture_range')!r} was never entered",
                "profiler-api": "cudaProfilerStart was never called",
                "file": "the file that opens the window never appeared",
            }.get(facts.get("capture", ""), "the capture window did not open")
            messages.append(f"{trigger}; unset GPULAB_CAPTURE and GPULAB_DELAY to trace everything")
        return messages

    def _write_ranges(self, tables: TableWriter) -> None:
        """Write the ranges. One with no end keeps a null duration."""
        ends = np.concatenate([[[0, -1]], *self.range_ends])
        end_times, end_ids = ends[ends[:, 1].argsort()].T
        for begins in self.range_begins:
            ids = begins["range"].to_numpy()
            match = np.searchsorted(end_ids, ids).clip(max=len(end_ids) - 1)
            durations = end_times[match] - begins["start_ns"].to_numpy()
            columns = dict(zip(begins.column_names, begins.columns, strict=True))
            duration = pa.array(durations, mask=end_ids[match] != ids)
            tables.extend("ranges", columns | {"process": self.number, "duration_ns": duration})
