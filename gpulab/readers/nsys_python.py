"""The stacks of `nsys profile --python-sampling=true`.

Each is an NVTX mark in a domain of its own. Its payload is exported only with --include-blobs.
"""

import html
import struct

import numpy as np

from gpulab.readers.cuda import Integers
from gpulab.readers.nesting import Frames
from gpulab.readers.nsys_batches import ID_MASK, Sampled, among, by_thread
from gpulab.readers.nsys_database import LONGEST_TEXT, NsysExport
from gpulab.readers.nsys_nvtx import TABLE
from gpulab.session.tables import TableWriter

DOMAIN, MARK = "Python Periodic Sampling", 34
# The export's header, the thread's ID and state, and the number of frames. They follow, innermost
# first: the IDs of a function's name and file, and a line. NVTX_PAYLOAD_SCHEMA_ENTRIES says so.
# The state is not used: it calls a thread in time.sleep running.
HEAD, FRAME = struct.Struct("<44xI"), struct.Struct("<qqi4x")
PAYLOADS_AT_ONCE = 10_000
HAS_PAYLOAD = f"typeof(binaryData) = 'blob' AND length(binaryData) < {LONGEST_TEXT}"
NOT_EXPORTED = (
    "This export has Python samples without their stacks. Analyze the .nsys-rep, or export it "
    "with --include-blobs=true."
)


def python_samples(
    database: NsysExport, domains: dict[int, str], tables: TableWriter
) -> dict[int, Sampled]:
    """List each thread's samples, by their rows."""
    if not (keys := [key for key, name in domains.items() if name == DOMAIN]):
        return {}
    domain = among(f"(domainId << 24 | (globalTid >> 24 & {ID_MASK}))", np.array(keys))
    rows = {}
    if "binaryData" in database.columns(TABLE):
        where = f"eventType = {MARK} AND {domain} AND {HAS_PAYLOAD}"
        batches = database.batches(TABLE, "start rowid", {"globalTid": 0}, where)
        rows = by_thread(batches, "start rowid")
    if not rows:
        tables.add("warnings", message=NOT_EXPORTED)
    return {thread: Sampled(*columns) for thread, columns in rows.items()}


def python_stacks(database: NsysExport, rows: Integers, frames: Frames) -> Integers:
    """Return the stack in each of these rows, or 0 where its payload has another form."""
    stack_of: dict[int, int] = {}
    for part in np.split(rows, range(PAYLOADS_AT_ONCE, len(rows), PAYLOADS_AT_ONCE)):
        payloads = dict(database.rows(TABLE, "rowid", "binaryData", where=among("rowid", part)))
        chains = {payload: _places(payload) for payload in dict.fromkeys(payloads.values())}
        ids = {number for places in chains.values() for place in places for number in place[:2]}
        texts = database.strings_by_id(np.array(list(ids), np.int64))
        texts = {number: html.unescape(text) for number, text in texts.items()}  # &lt;module&gt;
        stacks = {
            payload: frames.chain(0, ((texts[file], texts[name], n) for name, file, n in places))
            for payload, places in chains.items()
        }
        stack_of |= {row: stacks[payload] for row, payload in payloads.items()}
    return np.array([stack_of.get(row, 0) for row in rows.tolist()], np.int64)


def _places(payload: bytes) -> list[tuple[int, int, int]]:
    body = payload[HEAD.size :]
    if not body or len(body) != HEAD.unpack_from(payload)[0] * FRAME.size:
        return []
    return list(FRAME.iter_unpack(body))[::-1]
