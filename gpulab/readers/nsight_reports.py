"""Nsight's own reports, which only NVIDIA's programs can open."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gpulab.common.cache import home
from gpulab.errors import GpulabError, last_lines
from gpulab.readers.opening import scratch_folder, unpacked
from gpulab.session.tables import TableWriter

EXPORT_SECONDS = 3600
NCU_OPTIONS = ["--csv", "--print-units", "base", "--print-kernel-base", "mangled"]
INSTALLATIONS = (
    "opt/nvidia/nsight-*/*",
    "usr/local/cuda*",
    "usr/local/cuda*/nsight-*",
    "usr/local/NVIDIA-Nsight-Compute*",
)
# Nsight Compute holds a whole nsys.
PLACES = {
    "nsys": ("bin/nsys", "target-linux-*/nsys", "host/target-linux-*/nsys"),
    "ncu": ("bin/ncu", "ncu"),
}


def read_nsys_report(path: Path, tables: TableWriter) -> None:
    from gpulab.readers.nsys_sqlite import read_nsys

    with unpacked(path, "report.nsys-rep") as report, scratch_folder() as folder:
        options = ["export", "--type=sqlite", "--quiet=true", "--force-overwrite=true"]
        by_hand = f"nsys export --type sqlite --output report.sqlite {shlex.quote(path.name)}"
        export = folder / "report.sqlite"
        options += [f"--output={export}"]
        # Python samples are in the blobs, a flag for which older releases lack.
        forms = [[*options, *blobs, str(report)] for blobs in (["--include-blobs=true"], [])]
        _export("nsys", forms, path, folder / "log", by_hand)
        read_nsys(export, tables, shown_as=path)


def read_ncu_report(path: Path, tables: TableWriter) -> None:
    from gpulab.readers.ncu_csv import read_ncu

    with unpacked(path, "report.ncu-rep") as report, scratch_folder() as folder:
        by_hand = f"ncu --import {shlex.quote(path.name)} {shlex.join(NCU_OPTIONS)} > report.csv"
        pages = {page: folder / f"report.{page}.csv" for page in ("details", "raw")}
        for page, output in pages.items():
            arguments = ["--import", str(report), "--page", page, *NCU_OPTIONS]
            _export("ncu", [arguments], path, output, by_hand)
        read_ncu(pages.values(), tables)


def find(program: str) -> list[Path]:
    """List every copy on this machine: the one on the PATH, then the newest first."""
    variable = f"GPULAB_{program.upper()}"
    if chosen := os.environ.get(variable):
        if not (found := shutil.which(Path(chosen).expanduser())):
            raise GpulabError(
                f"{variable} is {chosen}, which is no program.", "Correct or unset it."
            )
        return [Path(found)]

    folders = [folder for pattern in INSTALLATIONS for folder in Path("/").glob(pattern)]
    folders += home().glob("programs/nsight-*/nsight-compute-*")
    folders += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.getenv(name)]
    if ncu := shutil.which("ncu"):
        folders.append(Path(ncu).resolve().parent)
    copies = [path for f in folders for place in PLACES[program] for path in f.glob(place)]
    copies.sort(key=lambda path: re.findall(r"20\d\d\.\d[\d.]*", str(path)), reverse=True)
    usable = filter(None, map(shutil.which, [program, *map(str, copies)]))
    return list({Path(path).resolve(): Path(path) for path in usable}.values())


def _export(
    program: str, forms: Sequence[list[str]], path: Path, output: Path, by_hand: str
) -> None:
    """Export with each copy of the tool in turn, since one older than the report cannot open it."""
    elsewhere = f"run this where it was recorded, and analyze the result:\n  {by_hand}"
    copies = find(program)
    if not copies:
        raise GpulabError(
            f"Only NVIDIA's {program} can open {path}, and it is not on this machine.",
            f"Set GPULAB_{program.upper()} to its path, or {elsewhere}",
        )
    for copy, arguments in itertools.product(copies, forms):
        with output.open("wb") as file:
            try:
                done = subprocess.run(
                    [copy, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.PIPE,
                    timeout=EXPORT_SECONDS,
                )
            except subprocess.TimeoutExpired as error:
                raise GpulabError(
                    f"{copy} did not open {path} within an hour.", f"Record less, or {elsewhere}"
                ) from error
        if done.returncode == 0:
            return
    said = (output.read_bytes()[-2000:] + done.stderr).decode(errors="replace")
    raise GpulabError(
        f"{path} is cut short, damaged, or newer than this machine's {program} ({copy}).",
        f"Copy it again, or {elsewhere}",
        last_lines(said, 5),
    )
