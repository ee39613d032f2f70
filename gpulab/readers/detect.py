"""Tells what a file is by its content."""

from collections.abc import Callable
from pathlib import Path

from gpulab.errors import GpulabError
from gpulab.readers import segment, trace
from gpulab.readers.files import open_maybe_gzipped
from gpulab.readers.pytorch import read_pytorch
from gpulab.session.tables import TableWriter

Reader = Callable[[TableWriter], None]

ACCEPTED = "Give a gpulab trace (a file, or its folder) or a torch.profiler trace."
SNIFFED_BYTES = 1 << 20


def reader_for(path: Path) -> tuple[str, Reader]:
    """The pass that would have produced this file, and what reads it."""
    if not path.exists():
        raise GpulabError(f"{path} does not exist.", ACCEPTED)
    if path.is_dir():
        files = sorted(path.glob(trace.PATTERN))
        if not files:
            raise GpulabError(f"{path} holds no files named {trace.PATTERN}.", ACCEPTED)
        return "trace", lambda tables: trace.read_traces(files, tables)

    with open_maybe_gzipped(path) as file:
        head = file.read(SNIFFED_BYTES)
    if head.startswith(segment.MAGIC):
        return "trace", lambda tables: trace.read_traces([path], tables)
    if b'"traceEvents"' in head:
        return "torch", lambda tables: read_pytorch(path, tables)
    raise GpulabError(
        f"{path} is {'not a trace that gpulab reads' if head else 'empty'}.", ACCEPTED
    )
