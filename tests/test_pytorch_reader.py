import contextlib
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.analysis.summary import summarise
from gpulab.errors import GpulabError
from gpulab.readers.pytorch import read_pytorch
from gpulab.session.tables import TableWriter
from playbooks.analyze import analyze
from tests.support.sessions import column, read

KERNEL = {"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": 2, "args": {"device": 0}}


def trace_of(*events):
    return json.dumps({"traceEvents": events})


@pytest.mark.parametrize(
    ("name", "kernels", "total_ns", "device"),
    [
        ("a100-alexnet", 79, 10_692_000, "NVIDIA A100-PG509-200"),
        ("a100-multi-stream", 3, 369_000, "NVIDIA A100-PG509-200"),
        ("a100-triton-driver-launch", 1, 1760, "NVIDIA A100-PG509-200"),
        ("h100-bert-small", 60, 307_197, "NVIDIA H100 80GB HBM3"),
        ("nccl-rank0", 1154, 606_519_000, "GPU 0"),
        ("v100-resnet-ns", 4350, 468_153_602, "Tesla V100-SXM2-32GB"),
        ("v100-resnet50-2021", 8868, 594_868_000, "Tesla V100-DGXS-32GB"),
    ],
)
def test_real_traces_give_their_true_values(shared_data, name, kernels, total_ns, device):
    summary = summarise(read(shared_data / f"kineto/{name}.json.gz"))

    assert summary["kernels"] == {"count": kernels, "total_ns": total_ns}
    assert summary["devices"][0]["name"] == device


def test_a_cpu_trace_is_told_from_a_gpu_trace_that_lost_its_kernels(shared_data, tmp_path):
    assert summarise(read(shared_data / "kineto/cpu-only.json.gz"))["kind"] == "cpu"
    with pytest.raises(GpulabError, match="No GPU work was captured"):
        analyze(str(shared_data / "kineto/a100-counter-ranges.json.gz"), str(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_an_operator_is_not_charged_for_those_inside_it(tmp_path):
    spans = {"mm": (2, 3), "linear": (0, 10), "add": (6, 4), "inner": (2, 1), "next": (10, 1)}
    events = [
        KERNEL | {"cat": "cpu_op", "name": n, "ts": t, "dur": d} for n, (t, d) in spans.items()
    ]
    (tmp_path / "t").write_text("\ufeff" + trace_of(*events), encoding="utf-8")

    own = dict(column(read(tmp_path / "t"), "SELECT (name, self_ns // 1000) FROM operators"))

    assert own == {"linear": 3, "mm": 2, "inner": 1, "add": 4, "next": 1}


@pytest.mark.parametrize(
    ("text", "naming"),
    [("", "empty"), ("a,b\n1,2\n", "not a trace"), (trace_of(KERNEL)[:-9], "not a whole")],
)
def test_a_wrong_or_cut_file_is_refused_by_cause(tmp_path, text, naming):
    (tmp_path / "file").write_text(text)

    with pytest.raises(GpulabError, match=naming):
        analyze(str(tmp_path / "file"), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.integers())


@given(
    st.sampled_from(["kernel", "gpu_memcpy", "cpu_op", "cuda_runtime", "user_annotation"]),
    st.dictionaries(st.sampled_from(["name", "ts", "dur", "tid", "args"]), VALUES, max_size=1),
    st.dictionaries(
        st.sampled_from(["device", "grid", "bytes", "correlation"]), VALUES, max_size=1
    ),
)
def test_any_values_in_an_event_are_read_or_refused(category, fields, args):
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "trace.json"
        path.write_text(trace_of(KERNEL, KERNEL | {"cat": category, "args": args} | fields))
        with contextlib.suppress(GpulabError):
            with TableWriter(Path(name)) as tables:
                read_pytorch(path, tables)
            assert (Path(name) / "kernels.parquet").exists()
