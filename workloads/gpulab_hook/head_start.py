"""Tells whether steps live on the batches that a loader's workers prepared during start-up.

While those last, each batch is ready when it is asked for, however slow the loader is.
"""

from __future__ import annotations

import contextlib
import statistics
import weakref
from typing import Any, NamedTuple

from gpulab_hook.patching import hooked

FROM_STOCK = 0.1  # of their batches, that steps may take from the stock
MOST_LOOKS = 1000


class Look(NamedTuple):
    taken: int
    ready: int


# For each iterator that has workers, since its epoch or the measuring began.
_looks: weakref.WeakKeyDictionary[Any, list[Look]] = weakref.WeakKeyDictionary()


def watch(torch: Any) -> None:
    def note(loading: Any, *_: Any, **_options: Any) -> None:
        _looks[loading] = []

    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    kind._reset = hooked(note, kind._reset)


def has_loaders() -> bool:
    return bool(_looks)


def look(is_first: bool = False) -> None:
    """Note each loader's state. Call it between steps."""
    for loading, looks in list(_looks.items()):
        del looks[: len(looks) if is_first else -MOST_LOOKS]
        with contextlib.suppress(AttributeError, NotImplementedError, OSError):  # as on macOS
            looks.append(Look(loading._num_yielded, _ready(loading)))


def may_last() -> bool:
    """Go by a count alone, which all ranks reach together."""
    return any(
        looks[-2].taken < looks[-1].taken < 2 * _depth(loading) for loading, looks in _in_use()
    )


def was_used() -> bool:
    """Say whether the stock has shrunk. Workers refill it in bursts, so take a round's mean."""
    for loading, looks in _in_use():
        width = min(loading._num_workers, len(looks) * 3 // 4)
        early, late = (
            [statistics.fmean(column) for column in zip(*part)]
            for part in (looks[:width], looks[-width:])
        )
        if early[1] - late[1] > max(1, FROM_STOCK * (late[0] - early[0])):
            return True
    return False


def burst() -> int:
    """Return how many batches arrive at once: workers that lag behind all finish together."""
    lagging = (loading for loading, looks in _in_use() if not all(each.ready for each in looks))
    return max((loading._num_workers for loading in lagging), default=1)


def _in_use() -> list[tuple[Any, list[Look]]]:
    """List the loaders that are being read, and have more to load."""
    return [
        (loading, looks)
        for loading, looks in list(_looks.items())
        if looks[1:]
        and looks[0].taken < looks[-1].taken
        and loading._send_idx - loading._rcvd_idx >= _depth(loading)
    ]


def _depth(loading: Any) -> int:
    return int(loading._num_workers * loading._prefetch_factor)


def _ready(loading: Any) -> int:
    queues = {loading._worker_result_queue, loading._data_queue}  # the second is for pinning
    early = sum(len(task) == 2 for task in list(loading._task_info.values()))
    return early + sum(int(queue.qsize()) for queue in queues)
