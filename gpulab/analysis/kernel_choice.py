"""Which kernels are worth Nsight Compute's time."""

import re
from typing import NamedTuple

from gpulab.session.session import Session

ENOUGH_SHARE = 0.96
MOST_NAMES = 64
# Each waits for its peers, so replaying one hangs.
NOT_REPLAYABLE = (
    "nccl|nvshmem|cross_device_reduce|deep_ep|userbuffers|symmetric_memory|multimem"
    "|[Aa]ll_?([Rr]educe|[Gg]ather|[Tt]o_?[Aa]ll)|[Rr]educe_?[Ss]catter"
)

BY_NAME = """
SELECT name::VARCHAR AS name, sum(total_ns)::BIGINT AS total_ns,
       count(DISTINCT (grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes)) AS shapes
FROM measured_kernels GROUP BY ALL ORDER BY total_ns DESC, name
"""


class Kernel(NamedTuple):
    name: str
    total_ns: int
    shapes: int


def kernels_to_measure(session: Session, most_launches: int, costliest_first: bool) -> list[Kernel]:
    """Choose kernels for ncu, which measures every shape of a name, at a launch for each."""
    kernels = [Kernel(**row) for row in session.query(BY_NAME)]
    kernels = [kernel for kernel in kernels if not re.search(NOT_REPLAYABLE, kernel.name)]
    if not costliest_first:
        kernels.sort(key=lambda kernel: -kernel.total_ns / kernel.shapes)
    wanted_ns = ENOUGH_SHARE * sum(kernel.total_ns for kernel in kernels)

    chosen: list[Kernel] = []
    for kernel in kernels:
        if wanted_ns <= 0 or len(chosen) == MOST_NAMES:
            break
        # The first is taken whatever it costs: the time budget will cut it short.
        if kernel.shapes <= most_launches or not chosen:
            chosen.append(kernel)
            most_launches -= kernel.shapes
            wanted_ns -= kernel.total_ns
        elif costliest_first:
            break
    return chosen
