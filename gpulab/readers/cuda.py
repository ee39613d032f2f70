"""What CUDA's calls and CUPTI's overheads mean, whichever tool recorded them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpulab.session.tables import TableWriter

Integers = NDArray[np.int64]

CALL_KINDS = {
    "launch": re.compile(r"Launch(?!Host)"),
    "copy": re.compile(r"Memcpy(?!Node)"),
    "memset": re.compile(r"Memset(?!Node)"),
    "capture": re.compile(r"Stream(Begin|End)Capture"),
    "sync": re.compile(r"Synchronize"),
    "memory": re.compile(r"Malloc|(Mem|Host)Alloc|Free|Host(Un)?[Rr]egister|Mem(Create|Map|Unmap)"),
    "load": re.compile(r"(Module|Library)Load|GraphInstantiate|GraphExecUpdate"),
}
VERSION_SUFFIX = re.compile(r"(_v\d+|_pt[sd][sz])+$")
# CUPTI reports these as overhead too, but the program pays them with no profiler as well.
DRIVERS_OWN = re.compile(r"(?i)command buffer full|loading|compiler|\bjit\b|\buvm\b")


def api_name(recorded: str) -> str:
    return VERSION_SUFFIX.sub("", recorded[:200])


def call_kind(api: str) -> str | None:
    return next((kind for kind, words in CALL_KINDS.items() if words.search(api)), None)


def is_profilers_own(overhead: str) -> bool:
    return not DRIVERS_OWN.search(overhead)


def coded(codes: Any, texts: Sequence[str | None]) -> Any:
    """Make a text column from an index into `texts` for each row."""
    return pa.array(texts, pa.string()).dictionary_encode().take(codes)


class ApiTotals:
    """Adds up one library's calls, a batch at a time."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._totals: dict[str, tuple[int, int, int]] = {}

    def add(self, apis: Sequence[str], codes: Integers, durations: Integers) -> None:
        sums, longest = np.zeros((2, len(apis)), np.int64)
        np.add.at(sums, codes, durations)
        np.maximum.at(longest, codes, durations)
        counts = np.bincount(codes, minlength=len(apis))
        for api, count, total, most in zip(apis, counts, sums, longest, strict=True):
            before = self._totals.get(api, (0, 0, 0))
            self._totals[api] = (before[0] + count, before[1] + total, max(before[2], most))

    def write(self, tables: TableWriter) -> None:
        for api, (count, total, most) in self._totals.items():
            row = {"count": count, "total_ns": total, "max_ns": most}
            tables.add("api_totals", library=self._library, api=api, **row)
