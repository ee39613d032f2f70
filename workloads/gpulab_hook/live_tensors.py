"""Lists the memory that is in use at the end, or when it runs out: what it is, and where from.

A profiler sees only what is allocated while it runs, and so misses the weights.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import platform
import resource
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpulab_hook.call_stacks import Stack
from gpulab_hook.gpu_clock import gpus_in_use
from gpulab_hook.line_log import LineLog
from gpulab_hook.module_names import instances
from gpulab_hook.patching import harmless, hooked

CPU = -1
MALLOC_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
MOST_START_UP_LINES = 150_000
Address = tuple[int, int]  # a device, and a place in it


class Tensors:
    def __init__(self, follows_start_up: bool) -> None:
        self._at_failure: dict[str, Any] | None = None
        self._first: dict[int, int] = {}
        self._start_up = StartUp() if follows_start_up else None

    def watch_for_failure(self) -> None:
        torch.cuda._lazy_call(harmless(self._watch_the_gpu))
        sys.excepthook = hooked(harmless(self._on_uncaught), sys.excepthook, first=True)

    def note_first(self) -> None:
        """Note what is in use as the recording begins."""
        if self._start_up:
            self._start_up.stop()
        self._first = {gpu: torch.cuda.memory_allocated(gpu) for gpu in gpus_in_use()} or {
            CPU: sum(size for size, _ in self._on_cpu(_tensors()).values())
        }

    def listed(self) -> dict[str, Any]:
        return {"at_end": self._list(), "at_failure": self._at_failure}

    def _on_uncaught(self, _kind: Any, error: BaseException, _traceback: Any) -> None:
        if "DefaultCPUAllocator" in str(error):
            self._on_failure()

    def _watch_the_gpu(self) -> None:
        torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
        torch._C._cuda_attach_out_of_memory_observer(harmless(self._on_failure))

    def _on_failure(self, *_: Any) -> None:
        self._at_failure = self._list()

    def _list(self) -> dict[str, Any]:
        gpus, tensors = gpus_in_use(), _tensors()
        found = _on_gpus() if gpus else self._on_cpu(tensors)
        kinds = dict(_kinds(tensors))
        stacks: dict[Any, int] = {}
        blocks = [
            (*address, size, kinds.get(address), stacks.setdefault(tuple(stack), len(stacks)))
            for address, (size, stack) in found.items()
        ]
        allocators = [
            {
                "device": device,
                "limit_bytes": _limit(device),
                "first_bytes": self._first.get(device),
            }
            for device in gpus or [CPU]
        ]
        listed = {"blocks": blocks, "stacks": [*stacks], "allocators": allocators}
        return listed | {"time_ns": time.time_ns()}

    def _on_cpu(self, tensors: list[Any]) -> dict[Address, tuple[int, Stack]]:
        origins = self._start_up.origins() if self._start_up else {}
        return {
            address: (size, origins.get(address, []))
            for address, size in filter(None, map(_storage, tensors))
            if address[0] == CPU
        }


class StartUp:
    """Finds the lines that allocate before the steps, as the GPU's allocator does by itself."""

    def __init__(self) -> None:
        self._pid, self._stacks = os.getpid(), list[tuple[Any, Stack]]()
        self._lines = LineLog(MOST_START_UP_LINES, on_full=self.stop)
        profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        profiler._prepare_trace()
        # It must record no ranges. One that is still open when the next profiler starts, as the
        # optimizer's is, would write its end into this one's freed memory.
        unused = {torch._C._profiler.RecordScope.LITE_INTERPRETER}
        torch.autograd._enable_profiler(profiler.config(), profiler.kineto_activities, unused)
        self._is_running = True
        self._lines.start()
        atexit.register(self.stop)

    @harmless
    def stop(self) -> None:
        self._lines.stop()
        was_running, self._is_running = self._is_running, False
        if not was_running or os.getpid() != self._pid:
            return
        times: dict[int, int] = {}
        events = list(torch.autograd._disable_profiler().experimental_event_tree())
        for event in events:
            events += event.children
            if event.name == "[memory]" and (block := event.extra_fields).alloc_size > 0:
                times[block.ptr] = max(times.get(block.ptr, 0), event.start_time_ns)
        for tensor in _tensors():
            if (storage := _storage(tensor)) and (time_ns := times.get(storage[0][1])):
                self._stacks.append((weakref.ref(tensor), self._lines.stack_at(time_ns)))

    def origins(self) -> dict[Address, Stack]:
        storages = ((_storage(tensor()), stack) for tensor, stack in self._stacks)
        return {storage[0]: stack for storage, stack in storages if storage}


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in MALLOC_FIELDS.split())


def in_use() -> dict[int, int]:
    """Return each device's bytes, quickly. On a CPU that is all that malloc has handed out."""
    if gpus := gpus_in_use():
        return {gpu: torch.cuda.memory_allocated(gpu) for gpu in gpus}
    # PyTorch for other processors has an allocator of its own.
    count = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if not count or platform.machine() != "x86_64":
        return {}
    count.restype = _MallocInfo
    return {CPU: (info := count()).uordblks + info.hblkhd}


def _tensors() -> list[Any]:
    """List real tensors. Compilers keep fake ones, which are of other classes."""
    found = instances(torch.Tensor)
    return [t for t in found if type(t) is torch.Tensor or isinstance(t, torch.nn.Parameter)]


def _storage(tensor: Any) -> tuple[Address, int] | None:
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's shard
    if isinstance(tensor, torch.Tensor) and not isinstance(tensor, torch._subclasses.FakeTensor):
        with contextlib.suppress(RuntimeError):  # a sparse one has none
            storage = tensor.untyped_storage()
            if storage.device.type in ("cpu", "cuda") and storage.data_ptr():
                return (tensor.get_device(), storage.data_ptr()), storage.nbytes()
    return None


def _kinds(tensors: list[Any]) -> Iterator[tuple[Address, str]]:
    optimizers = [each for each in instances(torch.optim.Optimizer) if hasattr(each, "state")]
    optimized = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    parameters = [t for t in tensors if isinstance(t, torch.nn.Parameter)] + optimized
    states = [list(each.state.values()) for each in optimizers]
    for kind, its_tensors in (
        ("optimizer_state", torch.utils._pytree.tree_flatten(states)[0]),
        ("gradients", [parameter.grad for parameter in parameters if parameter.is_leaf]),
        ("parameters", parameters),
    ):
        yield from ((storage[0], kind) for storage in map(_storage, its_tensors) if storage)


def _on_gpus() -> dict[Address, tuple[int, Stack]]:
    return {
        (segment["device"], block["address"]): (
            block["size"],
            [(f["filename"], f["name"], f["line"]) for f in reversed(block.get("frames", ()))],
        )
        for segment in torch.cuda.memory._snapshot()["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


def _limit(device: int) -> int:
    """Return the most that the allocator could get, beside what else uses the device."""
    if device == CPU:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
        return installed if allowed == resource.RLIM_INFINITY else min(installed, allowed)
    free, total = torch.cuda.mem_get_info(device)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
    return int(min(free + torch.cuda.memory_reserved(device), share * total))
