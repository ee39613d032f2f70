"""The native stacks of an nsys export: its CPU samples, and the backtraces of CUDA calls."""

import itertools

import numpy as np

from gpulab.readers.cuda import Integers
from gpulab.readers.nesting import Frames
from gpulab.readers.nsys_batches import Sampled, among, by_thread
from gpulab.readers.nsys_database import NsysExport
from gpulab.session.arrays import only, run_starts

SAMPLES, CHAINS = "COMPOSITE_EVENTS", "SAMPLING_CALLCHAINS"
NEEDED = "id stackDepth symbol module"
CHAINS_AT_ONCE = 10_000
HAS_CALLER = f"id IN (SELECT id FROM {CHAINS} WHERE stackDepth = 1)"


class Callchains:
    """One table of them. A frame's file is its library, and an unresolved function is "?"."""

    def __init__(self, database: NsysExport, table: str, frames: Frames) -> None:
        self._database, self._table, self._frames = database, table, frames
        self.exist = set(NEEDED.split()) <= database.columns(table)

    def stacks(self, ids: Integers, callers: Integers) -> Integers:
        """Put each chain inside a frame, which stays as it is if there is no such chain."""
        stacks = callers.copy()
        known: dict[tuple[int, bytes], int] = {}
        for first in range(0, len(ids), CHAINS_AT_ONCE):
            part = slice(first, first + CHAINS_AT_ONCE)
            chains, texts = self._read(ids[part])
            for row, chain in enumerate(ids[part].tolist(), first):
                if (places := chains.get(chain)) is None:
                    continue
                key = int(callers[row]), places.tobytes()
                if key not in known:
                    named = ((texts[module], texts[name], None) for module, name in places.tolist())
                    known[key] = self._frames.chain(key[0], named)
                stacks[row] = known[key]
        return stacks

    def _read(self, ids: Integers) -> tuple[dict[int, Integers], dict[int, str]]:
        """Return each chain's modules and symbols, outermost first, and the text of those."""
        where = among("id", np.unique(ids))
        parts = list(self._database.batches(self._table, NEEDED, {"unresolved": 0}, where))
        if not parts:
            return {}, {}
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        rows["symbol"] = np.where(rows["unresolved"], -1, rows["symbol"])
        texts = self._database.strings_by_id(np.r_[rows["module"], rows["symbol"]]) | {-1: "?"}
        # nsys ends a chain with a note such as "[Broken backtraces]", as both module and symbol.
        notes = [number for number, text in texts.items() if text.startswith("[")]
        rows = only(rows, ~(np.isin(rows["symbol"], notes) & np.isin(rows["module"], notes)))
        rows = only(rows, np.lexsort((-rows["stackDepth"], rows["id"])))
        places, starts = np.stack([rows["module"], rows["symbol"]], 1), run_starts(rows["id"])
        bounds = itertools.pairwise([*starts.tolist(), len(places)])
        chains = (places[first:end] for first, end in bounds)
        return dict(zip(rows["id"][starts].tolist(), chains, strict=True)), texts


def native_samples(database: NsysExport, chains: Callchains) -> dict[int, Sampled]:
    """List each thread's samples. nsys may unwind only one in four, and then those are taken."""
    if not chains.exist or not {"id", "start", "globalTid"} <= database.columns(SAMPLES):
        return {}
    # Without cycles, an event is the backtrace of a thread that left its core.
    periodic = "cpuCycles > 0" if "cpuCycles" in database.columns(SAMPLES) else "true"
    found: dict[int, Sampled] = {}
    for where in (periodic, f"{periodic} AND {HAS_CALLER}"):
        batches = database.batches(SAMPLES, "start id", {"globalTid": 0}, where)
        found |= {thread: Sampled(*rows) for thread, rows in by_thread(batches, "start id").items()}
    return found
