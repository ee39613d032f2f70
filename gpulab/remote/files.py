"""Files on their way to and from a host."""

from __future__ import annotations

import base64
import shutil
import sys
import tarfile
from pathlib import Path

from gpulab.common.cache import MANIFEST, cached, home, write_files

# Lets the receiver skip whatever the login shell printed.
ARCHIVE_FOLLOWS = b"\ngpulab archive\n"


def store(name: str, files: dict[str, str]) -> str:
    """Cache these text files, and return their folder."""
    return str(cached(f"files/{name}", files, lambda folder: write_files(folder, files)))


def store_binary(name: str, files: dict[str, str]) -> str:
    """Cache these files, which are given in base64, and return their folder."""

    def write(folder: Path) -> None:
        for file, content in files.items():
            (folder / file).write_bytes(base64.b64decode(content))

    return str(cached(f"files/{name}", files, write))


def pack(folder: str) -> None:
    """Write a folder's files to standard output as a tar archive."""
    sys.stdout.buffer.write(ARCHIVE_FOLLOWS)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for path in sorted(Path(folder).rglob("[!.]*")):
            if path.is_file() and not path.is_symlink():
                archive.add(path, path.relative_to(folder))
    sys.stdout.buffer.flush()


def remove(session: str, only_pass: str = "") -> None:
    """Delete what has been fetched. A session goes with the last of its passes."""
    folder = home() / "sessions" / session
    shutil.rmtree(folder / only_pass, ignore_errors=True)
    if not any(path.is_dir() for path in folder.glob("*")):
        shutil.rmtree(folder, ignore_errors=True)


def unfetched_sessions() -> dict[str, str]:
    """Return the manifest's text of each session here that has not been fetched whole."""
    paths = sorted(home().glob(f"sessions/*/{MANIFEST}"))
    return {path.parent.name: path.read_text(errors="replace") for path in paths}
