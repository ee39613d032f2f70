"""Our own traces: a real one from an H100, and cut, corrupted and forged ones."""

import gzip
import io
import struct
import tempfile
import zlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpulab import open_session
from gpulab.analysis.summary import summarise
from gpulab.readers import segment
from gpulab.readers.trace import read_traces
from gpulab.session.tables import TableWriter
from tests.support.sessions import FIXTURES, count, invoke, result_of, session_from

H100 = FIXTURES / "h100-flan-t5-small.gpulab.gz"
HEADER = b"GPULABTR" + struct.pack("<I", 1)
INT64 = st.integers(-(2**63), 2**63 - 1)


def chunk(table, payload):
    body = struct.pack("<II", table, len(payload)) + payload
    return body + struct.pack("<I", zlib.crc32(body))


def varints(*numbers):
    """Written from docs/reference/trace-format.md, apart from the tracer's encoder."""
    out = bytearray()
    for number in numbers:
        rest = number * 2 if number >= 0 else -number * 2 - 1
        while rest > 127:
            rest, low = divmod(rest, 128)
            out.append(low + 128)
        out.append(rest)
    return bytes(out)


PREAMBLE = (
    HEADER
    + chunk(1, b"\0".join([b"pid", b"42", b"gemm", b""]))
    + chunk(3, varints(1, 7, 0, 3, 0, 0))
    + chunk(4, varints(3, *[1] * 11))
    + chunk(5, varints(1, 2))
)
BATCHES = [chunk(8, varints(1000 * n, n, 50, 1, 500, 1, 60, 1)) for n in range(1, 6)]
WHOLE = PREAMBLE + b"".join(BATCHES)


def tables_of(data):
    """The kernels' durations and the warnings, without the cost of opening a session."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "trace").write_bytes(data)
        with TableWriter(folder) as tables:
            read_traces([folder / "trace"], tables)
        found = {path.stem: pq.read_table(path).to_pydict() for path in folder.glob("*.parquet")}
    return found.get("kernels", {}).get("duration_ns", []), found.get("warnings", {}).get("message")


def whole_batches_before(offset):
    return sum(len(PREAMBLE) + len(b"".join(BATCHES[:n])) <= offset for n in range(1, 6))


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    """The summary that `invoke analyze` gives."""
    return result_of(invoke("analyze", H100, "--out", tmp_path_factory.mktemp("h100"), "--json"))


class TestTheH100Trace:
    def test_its_gpu_and_steps_are_read_without_a_warning(self, h100):
        assert [device["name"] for device in h100["devices"]] == ["NVIDIA H100 80GB HBM3"]
        assert (h100["steps"]["count"], h100["steps"]["kernels"]) == (2, 9919)
        assert h100["warnings"] == []

    def test_it_is_found_to_be_launch_bound(self, h100):
        assert [finding["id"] for finding in h100["findings"]] == ["launch-bound"]

    def test_its_top_kernels_have_distinct_short_names(self, h100):
        names = [kernel["short_name"] for kernel in h100["top_kernels"]]
        assert (names[0], len(set(names))) == ("internal::gemvx::kernel <7>", 25)

    def test_every_kernel_has_a_stack(self, h100):
        with_stack = "kernels JOIN calls USING (process, correlation) WHERE calls.stack > 0"
        assert count(open_session(h100["session"]), with_stack) == h100["kernels"]["count"]
        assert h100["top_lines"][1]["library"]["function"] == "T5LayerNorm.forward"

    def test_a_kernel_takes_under_twenty_bytes(self, h100):
        assert len(gzip.decompress(H100.read_bytes())) / h100["kernels"]["count"] < 20


def test_a_stored_session_of_version_1_opens_whole():
    session = open_session(FIXTURES / "session-v1")

    again = summarise(session)
    assert again["devices"] == session.summary["devices"]
    for key in ("kernels", "copies", "steps"):
        assert again[key].items() >= session.summary[key].items()
    assert session.manifest.state == "complete"


@given(st.lists(st.tuples(INT64, INT64), min_size=1, max_size=30))
def test_any_numbers_decode_to_themselves(rows):
    data = HEADER + chunk(13, varints(*(number for row in rows for number in row)))

    ((_, decoded),) = segment.read_chunks(io.BytesIO(data))

    assert [tuple(row) for row in decoded.tolist()] == rows


@given(st.integers(0, len(WHOLE)))
@example(len(WHOLE))
@example(len(WHOLE) - 1)
def test_a_cut_file_gives_every_whole_chunk_and_a_warning(length):
    durations, warnings = tables_of(WHOLE[:length])

    kept = whole_batches_before(length)
    assert durations == [50, 60] * kept
    if length > len(PREAMBLE):
        assert bool(warnings) == (whole_batches_before(length - 1) == kept)


@given(st.integers(0, len(WHOLE) - 1), st.integers(1, 255))
def test_a_corrupted_file_gives_what_precedes_the_damage_and_a_warning(offset, flipped):
    data = bytearray(WHOLE)
    data[offset] ^= flipped

    durations, warnings = tables_of(data)

    assert durations == [50, 60] * whole_batches_before(offset)
    assert "read only in part" in warnings[0]


@st.composite
def forged_chunks(draw):
    table = draw(st.sampled_from(list(segment.LAYOUTS)))
    columns = segment.LAYOUTS[table].columns
    row = st.lists(st.integers(-1, 3) | INT64, min_size=columns, max_size=columns)
    return chunk(table, draw(row.map(lambda numbers: varints(*numbers)) | st.binary(max_size=20)))


@settings(max_examples=120)
@given(st.lists(forged_chunks(), max_size=4))
def test_nonsense_with_valid_checksums_never_costs_what_came_before(chunks):
    durations, _ = tables_of(WHOLE + b"".join(chunks))

    assert durations[:10] == [50, 60] * 5


def test_unknown_tables_are_skipped():
    assert tables_of(PREAMBLE + chunk(99, b"\xff") + BATCHES[0]) == ([50, 60], None)


@pytest.mark.parametrize(
    ("other", "naming"),
    [(b"GPULABTR" + struct.pack("<I", 2), "newer gpulab"), (gzip.compress(WHOLE)[:40], "in part")],
    ids=["a newer version", "a cut gzip file"],
)
def test_one_unreadable_file_does_not_cost_the_others(tmp_path, other, naming):
    (tmp_path / "a").write_bytes(other)
    (tmp_path / "b").write_bytes(WHOLE)

    session = session_from(trace=lambda tables: read_traces(list(tmp_path.iterdir()), tables))

    assert count(session, "kernels") == 10
    assert naming in session.query("FROM warnings")[0]["message"]
