"""The last look at a pass's files before they leave the host: no secret may be in any."""

from __future__ import annotations

import gzip
import mmap
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gpulab.common.redaction import redact_forms, redacted
from gpulab.common.secret_forms import SHORTEST

CHUNK = 8 << 20
TRACE_HEADER_BYTES = 12


def scrub(folder: Path, secrets: list[bytes]) -> None:
    """Overwrite secrets with as many stars, which leaves a binary file readable."""
    long = _distinctive(secrets)
    for path in folder.glob("[!.]*"):
        if path.suffix == ".log":  # known values never reached it
            text = path.read_bytes()
            if (cleaned := redact_forms(text)) != text:
                path.write_bytes(cleaned)
        elif path.is_file() and holds(path, long):
            _mask(path, long)


def drop_unless_clean(report: Path, export: Path, secrets: list[bytes]) -> bool:
    """Delete a compressed report unless its export shows that it holds no secret."""
    long = _distinctive(secrets)
    if not report.exists():
        return False
    if export.exists() and not holds(export, long) and not holds(report, long):
        return False
    report.unlink()
    return True


def holds(path: Path, secrets: Sequence[bytes]) -> bool:
    if not secrets:
        return False
    text = b""
    for chunk in _chunks(path):
        text = text[-max(map(len, secrets)) :] + chunk
        if any(secret in text for secret in secrets):
            return True
    return False


def _distinctive(secrets: list[bytes]) -> list[bytes]:
    """Leave out what occurs by chance in a tool's files: a short value, or a word."""
    return [s for s in secrets if len(s) >= SHORTEST and not re.fullmatch(rb"[a-z_]{0,14}", s)]


def _mask(path: Path, secrets: list[bytes]) -> None:
    cleaned = path.with_name(f".{path.name}")
    with _opener(path)(cleaned, "wb") as file:
        file.writelines(redacted(_chunks(path), secrets, lambda secret: b"*" * len(secret)))
    cleaned.replace(path)
    if path.suffix == ".gpulab":
        _renew_checksums(path)


def _renew_checksums(trace: Path) -> None:
    """Recompute the checksum of each chunk, as docs/reference/trace-format.md describes them."""
    with trace.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        start = TRACE_HEADER_BYTES
        while start + 8 <= len(data):
            end = start + 8 + struct.unpack_from("<I", data, start + 4)[0]
            if end + 4 <= len(data):
                struct.pack_into("<I", data, end, zlib.crc32(data[start:end]))
            start = end + 4


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with _opener(path)(path, "rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")
    except EOFError:  # its writer was ended
        return


def _opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix == ".gz" else open
