"""Times steps on the GPU, with CUDA events, so that the CPU never has to wait for it.

A healthy loop queues work many steps ahead, so the CPU's clock would time only the queueing.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any


class GpuClock:
    def __init__(self) -> None:
        self._waiting: deque[tuple[int, dict[int, Any], Callable[[int], None]]] = deque()
        self._latest: dict[int, tuple[Any, int]] = {}  # for each GPU, an event and its time

    def stamp(self, on_reached: Callable[[int], None]) -> None:
        """Call `on_reached`, later, with the time at which all that is queued now was done.

        A GPU must be idle at its first stamp, which ties its clock to the CPU's.
        """
        now_ns, events, cuda = time.perf_counter_ns(), {}, torch_cuda()
        for gpu in gpus_in_use():
            events[gpu] = cuda.Event(enable_timing=True)
            events[gpu].record(cuda.current_stream(gpu))
        self._waiting.append((now_ns, events, on_reached))

    def collect(self) -> None:
        """Report the stamps that the GPUs have reached, without waiting for the others."""
        while self._waiting and not is_capturing():
            now_ns, events, on_reached = self._waiting[0]
            if not all(event.query() for event in events.values()):
                return
            self._waiting.popleft()
            times = [self._time_of(gpu, event, now_ns) for gpu, event in events.items()]
            on_reached(max(times, default=now_ns))

    def _time_of(self, gpu: int, event: Any, stamped_ns: int) -> int:
        """Time an event from the one before, since CUDA gives only a 32-bit float."""
        before, time_ns = self._latest.get(gpu, (None, stamped_ns))
        if before is not None:
            time_ns += round(before.elapsed_time(event) * 1e6)
        self._latest[gpu] = event, time_ns
        return time_ns


def torch_cuda() -> Any:
    """Return torch.cuda if the program has started it, and otherwise None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


def synchronize() -> None:
    for gpu in gpus_in_use():
        torch_cuda().synchronize(gpu)


def wait_for_jax() -> None:
    """Wait for all that JAX has queued, which has no events to time it by."""
    for array in sys.modules["jax"].live_arrays():
        array.block_until_ready()


def gpus_in_use() -> list[int]:
    """List the GPUs that may be touched: any other would get a context. A capture forbids all."""
    if not (cuda := torch_cuda()) or is_capturing():
        return []
    return list(filter(sys.modules["torch"]._C._cuda_hasPrimaryContext, range(cuda.device_count())))


def is_capturing() -> bool:
    return bool((cuda := torch_cuda()) and cuda.is_current_stream_capturing())
