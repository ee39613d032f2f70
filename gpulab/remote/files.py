"""Files on their way to and from a host."""

from __future__ import annotations

import shutil
import sys
import tarfile
from pathlib import Path

from gpulab.remote.cache import cached, home, write_files

# Lets the receiver skip whatever the login shell printed.
ARCHIVE_FOLLOWS = b"\ngpulab archive\n"


def store(name: str, files: dict[str, str]) -> str:
    """The folder that holds these text files."""
    return str(cached(f"files/{name}", files, lambda folder: write_files(folder, files)))


def pack(folder: str) -> None:
    """Write a folder's files to standard output as a tar archive."""
    sys.stdout.buffer.write(ARCHIVE_FOLLOWS)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for path in sorted(Path(folder).rglob("[!.]*")):
            if path.is_file() and not path.is_symlink():
                archive.add(path, path.relative_to(folder))
    sys.stdout.buffer.flush()


def remove(session: str) -> None:
    """Delete a session that has been fetched."""
    shutil.rmtree(home() / "sessions" / session, ignore_errors=True)


def leftovers() -> list[str]:
    """The sessions on this host that have not been fetched whole."""
    return sorted(path.parent.name for path in home().glob("sessions/*/manifest.json"))
