"""The idle time that follows from the CPU's waits for the GPU, in which it lost its lead."""

import numpy as np

from gpulab.analysis.busy import SHORT_GAP_NS
from gpulab.session.arrays import Array, Columns, only, run_starts, union
from gpulab.session.work import Work

# A thread that only watches the GPU, as NCCL's watchdog does, holds nothing up.
WAITS = """
SELECT process, start_ns, start_ns + duration_ns AS end_ns, stack,
       regexp_matches(api, '(Ctx|Device)Synchronize') AS is_device_wide,
       kind = 'memory' AS is_free
FROM (
    FROM calls WHERE kind = 'sync' OR kind = 'memory' AND regexp_matches(api, 'Free(_v2)?$')
    UNION ALL
    FROM (FROM calls WHERE kind = 'copy')
    SEMI JOIN (FROM copies WHERE host_memory = 'pageable') USING (process, correlation)
)
SEMI JOIN (FROM measured_kernels) USING (process, thread)
WHERE duration_ns > 0 ORDER BY end_ns
"""


def take_waits(waits: Columns, work: Work, ran: Columns, gaps: Array, steps: Columns) -> Columns:
    """Take from the gaps what each wait cost. Return it as `ns`, with the work that `resumed`.

    A wait costs the gaps up to the next, as far as the CPU would have been ahead. One for an idle
    GPU therefore costs only its reading.
    """
    if work.is_in_steps:
        waits = only(waits, union(steps).overlap(waits["start_ns"], waits["end_ns"]) > 0)
    resumed = np.searchsorted(ran["start_ns"], waits["end_ns"])
    waits = only(waits | {"resumed": resumed}, (resumed > 0) & (resumed < len(gaps)))
    # Synchronising at the end of a step is how a step is timed.
    ends_step = ran["step"][waits["resumed"]] != ran["step"][waits["resumed"] - 1]
    waits = only(waits, ~(ends_step & (waits["is_device_wide"] > 0)))
    if not len(waits["resumed"]):
        return waits | {"ns": waits["resumed"]}
    # Calls with no work between them, such as the copy and the sync of .item(), are one wait.
    firsts = run_starts(waits["resumed"])
    lead = np.add.reduceat(waits["end_ns"] - waits["start_ns"], firsts)
    waits = only(waits, firsts)
    resumed = waits["resumed"]
    is_read_back = work.where("name", "DtoH".__eq__)[ran["activity"][resumed - 1]]
    for_reading = _take_beside(gaps, resumed - 1, is_read_back)
    for_reading += _take_beside(gaps, resumed, is_read_back)
    following = np.add.reduceat(gaps, resumed)
    cost = np.minimum(lead, following)
    left = np.repeat(1 - cost / following.clip(1), np.diff(resumed, append=len(gaps)))
    np.multiply(gaps[resumed[0] :], left, out=gaps[resumed[0] :], casting="unsafe")
    return waits | {"ns": cost + for_reading}


def _take_beside(gaps: Array, places: Array, is_read_back: Array) -> Array:
    """Take the short gap on one side of each value that is read back."""
    taken = gaps[places] * (is_read_back & (gaps[places] <= SHORT_GAP_NS))
    gaps[places] -= taken
    return np.asarray(taken)
