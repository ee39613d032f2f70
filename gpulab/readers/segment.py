"""The bytes of one of our trace files, as docs/reference/trace-format.md defines them."""

import struct
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]

MAGIC = b"GPULABTR"
FORMAT_VERSION = 1
LARGEST_CHUNK = 16 << 20
LONGEST_VARINT = 10


class Layout(NamedTuple):
    name: str
    columns: int
    deltas: int = 0


STRINGS = 1
LAYOUTS = {
    2: Layout("frames", 4),
    3: Layout("sites", 6),
    4: Layout("shapes", 12),
    5: Layout("facts", 2),
    6: Layout("devices", 7),
    7: Layout("calls", 4, 2),
    8: Layout("kernels", 4, 2),
    9: Layout("copies", 9, 2),
    10: Layout("memsets", 6, 2),
    11: Layout("range_begins", 3, 2),
    12: Layout("range_ends", 2, 2),
    13: Layout("losses", 2),
    14: Layout("timeline", 2),
    15: Layout("captures", 2),
    16: Layout("samples", 4, 1),
}


class Damage(Exception):
    """The file cannot be read beyond this point."""


def read_chunks(file: IO[bytes]) -> Iterator[tuple[str, Rows | list[str]]]:
    """Yield each chunk's table and rows, and skip tables that this version does not know."""
    if _read(file, len(MAGIC)) != MAGIC:
        raise Damage("it is not a gpulab trace")
    (version,) = struct.unpack("<I", _read(file, 4))
    if version != FORMAT_VERSION:
        raise Damage(f"it has format version {version}, which needs a newer gpulab")
    while first := file.read(1):
        header = first + _read(file, 7)
        table, length = struct.unpack("<II", header)
        if length > LARGEST_CHUNK:
            raise Damage("a chunk has an impossible length")
        payload = _read(file, length)
        if struct.unpack("<I", _read(file, 4)) != (zlib.crc32(payload, zlib.crc32(header)),):
            raise Damage("a checksum is wrong")
        if table == STRINGS:
            yield "strings", payload.decode(errors="replace").split("\0")[:-1]
        elif table in LAYOUTS and payload:
            yield LAYOUTS[table].name, _decode_rows(payload, LAYOUTS[table])


def _read(file: IO[bytes], length: int) -> bytes:
    data = file.read(length)
    if len(data) < length:
        raise Damage("it is cut short")
    return data


def _decode_rows(payload: bytes, layout: Layout) -> Rows:
    data = np.frombuffer(payload, np.uint8)
    ends = np.flatnonzero(data < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if data[-1] >= 0x80 or len(ends) % layout.columns or lengths.max() > LONGEST_VARINT:
        raise Damage("a chunk's rows are malformed")

    # From each number's last, most significant byte backwards; few numbers are long.
    values = data[ends].astype(np.uint64)
    longer = np.flatnonzero(lengths > 1)
    for back in range(1, lengths.max()):
        values[longer] = values[longer] << np.uint64(7) | data[ends[longer] - back] & 0x7F
        longer = longer[lengths[longer] > back + 1]

    signed = (values >> np.uint64(1)).astype(np.int64) ^ -(values & np.uint64(1)).astype(np.int64)
    rows = signed.reshape(-1, layout.columns)
    rows[:, : layout.deltas] = rows[:, : layout.deltas].cumsum(axis=0)
    return rows
