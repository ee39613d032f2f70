"""Opening a trace file, compressed or not."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from gpulab.errors import GpulabError

GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_maybe_gzipped(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        gzipped = file.peek(2).startswith(GZIP_MAGIC)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if gzipped else file
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise GpulabError(
                f"{path} is cut short or damaged ({error}).", "Copy it again from its source."
            ) from error
