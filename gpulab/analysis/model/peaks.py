"""The most arithmetic and memory traffic that a GPU, or a slice of one, can do."""

import re
import tomllib
from importlib import resources
from typing import NamedTuple

from gpulab.session.session import Session

USED = "FROM devices SEMI JOIN activities USING (process, device)"
SLICE = re.compile(r"\b(\d)g\.(\d+)gb")
HALF = ("float16", "bfloat16")


class Peaks(NamedTuple):
    flops: dict[str, float]  # a second, by precision
    bytes: float

    def flops_for(self, precision: str | None) -> float | None:
        return self.flops.get("half" if precision in HALF else str(precision))


def peaks_of(session: Session) -> Peaks | None:
    """Return those of the GPUs that a session used, if they are alike and in the catalogue."""
    found = [
        look_up(f"{row['name']} {session.manifest.slice or ''}", row["multiprocessors"])
        for row in session.query(USED)
    ]
    return found[0] if found and all(each == found[0] for each in found) else None


def look_up(name: str, multiprocessors: int | None) -> Peaks | None:
    catalogue = resources.files(__package__).joinpath("peaks.toml").read_text()
    gpu = next((g for g in tomllib.loads(catalogue)["gpus"] if re.search(g["pattern"], name)), None)
    if not gpu:
        return None
    compute = min(1, (multiprocessors or gpu["multiprocessors"]) / gpu["multiprocessors"])
    memory = 1.0
    # A slice has sevenths of the multiprocessors, and eighths of the memory.
    if (cut := SLICE.search(name)) and "gigabytes" in gpu:
        compute = compute if multiprocessors else int(cut[1]) / 7
        memory = round(8 * int(cut[2]) / gpu["gigabytes"]) / 8
    flops = {precision: tera * 1e12 * compute for precision, tera in gpu["teraflops"].items()}
    return Peaks(flops, gpu["terabytes"] * 1e12 * memory)
