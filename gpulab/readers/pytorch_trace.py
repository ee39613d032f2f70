"""Reads the Chrome traces of torch.profiler, JAX and TensorFlow: one file, or a folder's."""

import contextlib
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from gpulab.errors import GpulabError
from gpulab.invalid_values import explain
from gpulab.readers.chrome_file import TraceFile, parse
from gpulab.readers.cuda import ApiTotals
from gpulab.readers.json_slices import LimitError
from gpulab.readers.nesting import Frames
from gpulab.readers.opening import RECORD_LESS
from gpulab.readers.pytorch_events import Distributed, Document
from gpulab.readers.pytorch_notes import Notes, notes_beside
from gpulab.readers.pytorch_process import Process
from gpulab.readers.pytorch_rows import BEFORE_KINETO, Rows
from gpulab.readers.sampling import MOST_SAMPLES
from gpulab.session.tables import TableWriter

UNREADABLE = (pa.ArrowException, ValueError, TypeError, ArithmeticError, RecursionError)
CUT_SHORT = "Copy it again. If the program was ended while it wrote the file, record again."
RANK = re.compile(r"(?i)(?<![a-z])(rank|tp|dp|pp)[-_ =]?(\d{1,6})(?!\d)")
XLA_RUN = "%Y_%m_%d_%H_%M_%S"  # the folder of one recording


class Recording(NamedTuple):
    """One process of one file."""

    path: Path
    label: str  # what tells it from the file's other processes
    is_merged: bool  # with other ranks
    rows: Rows
    document: Document
    most_samples: int  # its share of the file's


def read_pytorch(path: Path, tables: TableWriter) -> None:
    read_pytorch_ranks([path], tables)


def read_pytorch_ranks(paths: Iterable[Path], tables: TableWriter, is_ours: bool = False) -> None:
    read_pytorch_levels([list(paths)], tables, is_ours)


def read_pytorch_levels(
    levels: list[list[Path]], tables: TableWriter, is_ours: bool = False
) -> None:
    """Read a folder's levels down to the first that used a GPU, and each recording once.

    Beside processes that used a GPU, the others are left out. A trace of our own pass has notes.
    """
    frames, totals = Frames(tables), ApiTotals("cuda")
    written: list[Recording] = []

    def write(recording: Recording) -> None:
        with _refusing(recording.path):
            notes = notes_beside(recording.path) if is_ours else Notes()
            process = Process(len(written), recording.rows, recording.document, notes, tables)
            process.write(frames, totals, recording.most_samples)
            tables.check_rows()
        written.append(recording)

    def recordings() -> Iterator[Recording]:
        for depth, paths in enumerate(levels):
            if written:
                further = [f"{p.parent.name}/{p.name}" for level in levels[depth:] for p in level]
                _note(tables, "These traces lie further down, and were not read", further)
                return
            yield from _recordings(paths, tables)

    on_cpu, others = [], set()
    for recording in _distinct(recordings(), tables):
        others |= recording.rows.other_devices
        if any(len(recording.rows.peek(table)) for table in ("kernels", "copies")):
            write(recording)
        else:
            on_cpu.append(recording)
    if others:
        _name_other_devices(others, [*written, *on_cpu][0].path, bool(written), tables)
    if written and (names := [_name(one) for one in on_cpu if one.rows.labels]):
        _note(tables, "These have no GPU work, and are left out", names)
    for recording in () if written else on_cpu:
        write(recording)
    totals.write(tables)


def _recordings(paths: list[Path], tables: TableWriter) -> Iterator[Recording]:
    named_ranks = _ranks_by_name(paths)
    for path in paths:
        if not path.stat().st_size:
            _note(tables, "This file is empty, so a rank may be missing", [path.name])
            continue
        with _refusing(path):
            trace = parse(path)
        if trace.unreadable:
            message = f"Damaged events in {path.name} are left out: {trace.unreadable:,}."
            tables.add("warnings", message=message)
        if trace.is_capped:
            message = f"{path.name} has all the events that XLA exports, so its end may be missing."
            tables.add("warnings", message=f"{message} {RECORD_LESS}")
        labels = sorted(trace.processes, key=lambda label: _ranks_in(label)[::-1])
        is_merged = sum(bool(rows.peek("kernels")) for rows in trace.processes.values()) > 1
        for label in labels:
            document, ranks = _document(trace, path), _ranks_in(label)
            if is_merged or ranks:
                rank = ranks[0] if len(ranks) == 1 else labels.index(label)
                document.distributed_info = Distributed(rank)
            elif not document.distributed_info or document.distributed_info.rank is None:
                document.distributed_info = Distributed(named_ranks.get(path))
            rows = trace.processes.pop(label)
            yield Recording(path, label, is_merged, rows, document, MOST_SAMPLES // len(labels))


def _ranks_by_name(paths: list[Path]) -> dict[Path, int]:
    """Number files by the ranks in their paths. What all share, as in llama_tp2, is no rank."""
    found = {path: tuple(_ranks_in(f"{path.parent.name}/{path.name}")) for path in paths}
    found = {path: ranks for path, ranks in found.items() if ranks}
    varying = [len(set(kind)) > 1 for kind in zip(*found.values(), strict=False)]
    if not any(varying):
        return {}
    own = {path: tuple(itertools.compress(ranks, varying)) for path, ranks in found.items()}
    order = sorted(set(own.values()), key=lambda ranks: ranks[::-1])
    return {path: r[0] if len(r) == 1 else order.index(r) for path, r in own.items()}


def _document(trace: TraceFile, path: Path) -> Document:
    """Copy the file's facts, with what XLA leaves to its path: the host and the time of day."""
    document = msgspec.structs.replace(trace.document)
    if trace.is_xla:
        document.host_name = path.name.partition(".trace")[0].removesuffix(".json.gz")
        with contextlib.suppress(ValueError):
            began = datetime.strptime(path.parent.name, XLA_RUN).replace(tzinfo=UTC)
            document.base_time_nanoseconds = int(began.timestamp()) * 10**9
    return document


def _ranks_in(name: str) -> list[int]:
    """Return the numbers in a name such as "rank3" or "TP-1-DP-0", one for each kind of rank."""
    return list({kind.lower(): int(number) for kind, number in RANK.findall(name)}.values())


def _distinct(recordings: Iterable[Recording], tables: TableWriter) -> Iterator[Recording]:
    """Pass over a recording that another file holds too, such as a merged one."""
    seen: dict[tuple[object, ...], list[tuple[Recording, int]]] = {}
    repeated = []
    for recording in recordings:
        events = recording.rows.peek("kernels") or recording.rows.peek("spans")
        summed = [name for name in ("duration_ns", "correlation") if name in events.schema.names]
        content = (recording.rows.pid, len(events), *(pc.sum(events[c]).as_py() for c in summed))
        start_ns, alike = pc.min(events["start_ns"]).as_py() or 0, seen.setdefault(content, [])
        if any(_is_same(recording, other, start_ns - its_ns) for other, its_ns in alike):
            repeated.append(recording.path.name)
        else:
            alike.append((recording, start_ns))
            yield recording
    if repeated:
        _note(tables, "These files repeat others, and what they share is counted once", repeated)


def _is_same(one: Recording, other: Recording, apart_ns: int) -> bool:
    """Judge two of equal content. Merging may move a rank's times, and give it another number."""
    if one.is_merged or other.is_merged:
        return one.path != other.path
    return one.document.distributed_info == other.document.distributed_info and abs(apart_ns) < 1000


def _name_other_devices(devices: set[str], path: Path, has_gpu: bool, tables: TableWriter) -> None:
    cause = f"{path.name} has events of {textwrap.shorten(', '.join(sorted(devices)), 200)}"
    if not has_gpu and devices != {BEFORE_KINETO}:
        raise GpulabError(
            f"{cause}, which gpulab does not read.",
            "It reads the GPU kernels that torch.profiler, JAX and TensorFlow record. "
            "Open this file at ui.perfetto.dev.",
        )
    tables.add("warnings", message=f"{cause}, which are left out.")


def _name(recording: Recording) -> str:
    pid = f"process {recording.rows.pid} in " if recording.rows.pid else ""
    return f"{pid}{recording.path.name}"


def _note(tables: TableWriter, what: str, names: list[str]) -> None:
    listed = textwrap.shorten(", ".join(dict.fromkeys(names)), 300, placeholder=" ...")
    tables.add("warnings", message=f"{what}: {listed}.")


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise GpulabError(f"{path} is too large to read: {error}.", RECORD_LESS) from error
    except UNREADABLE as error:
        if "with type str" in str(error):  # as Arrow words it
            advice = "Give the file as the profiler wrote it."
            raise GpulabError(
                f"{path} has a number in quotes.", advice, explain(error)[:300]
            ) from error
        cause = f"{path} is not a whole PyTorch trace."
        raise GpulabError(cause, CUT_SHORT, explain(error)[:300]) from error
