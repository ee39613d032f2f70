"""GPU time by operator, in other people's traces and in constructed ones."""

import gzip
import json
from collections import Counter

import pytest

from gpulab.analysis.model.modules import fold
from gpulab.analysis.model.peaks import look_up
from tests.support.kineto import analysed, event, found, launch


def by_external_id(path):
    """Kineto gives each kernel the ID of the innermost operator, which gpulab never reads."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    events = [e | {"id": e["args"].get("External id")} for e in events if "args" in e]
    names = {e["id"]: e["name"] for e in events if e.get("cat") == "cpu_op"}
    times = Counter()
    for kernel in (e for e in events if e.get("cat") == "kernel"):
        times[names[kernel["id"]]] += 1000 * kernel["dur"]
    return times


@pytest.mark.parametrize("name", ["h100-bert-small", "a100-triton-driver-launch"])
def test_the_table_agrees_with_the_ids_in_the_file(shared_data, name):
    path, ours = shared_data / f"kineto/{name}.json.gz", Counter()

    for row in analysed(path)["gpu_by_operator"]:
        ours[row["name"]] += row["gpu_ns"]

    assert +ours == pytest.approx(by_external_id(path), abs=20)


def test_berts_output_layer_has_its_share_of_the_gpu(shared_data):
    summary = analysed(shared_data / "kineto/h100-bert-small.json.gz")

    layer = next(row for row in summary["gpu_by_operator"] if "30522]" in row["shapes"])
    assert (round(layer["share"], 2), layer["flops"]) == (0.13, 2 * 141 * 512 * 30522)
    blocks = next(row for row in summary["gpu_by_module"] if row["kind"] == "BertLayer")
    assert blocks["instances"] == 4


def product(start, number, sizes, kernel="ampere_bf16_s16816gemm", us=1000, dtype="c10::BFloat16"):
    rows, inner, columns = sizes
    inputs = {"Input Dims": [[rows, inner], [inner, columns]], "Input type": [dtype] * 2}
    called = event("cpu_op", "aten::mm", start, 20, **inputs)
    return [called, *launch(kernel, start + 5, start + 30, us, number)]


def step(*events):
    return [event("user_annotation", "ProfilerStep#1", 0, 2100), *events]


def test_an_operator_that_autocast_calls_again_is_counted_once():
    outer = event(
        "cpu_op", "aten::mm", 5, 40, **{"Input Dims": [[64, 64]] * 2, "Input type": ["float"] * 2}
    )

    summary = analysed(step(outer, *product(10, 1, (64, 64, 64))))

    assert (summary["flops"]["per_step"], summary["flops"]["dtype"]) == (2 * 64**3, "bfloat16")


@pytest.mark.parametrize(
    ("kernel", "peak"), [("ampere_sgemm_128x64_nn", 19.5e12), ("cutlass_80_tensorop_s1688", 156e12)]
)
def test_float32_has_the_peak_of_the_units_that_ran_it(kernel, peak):
    (row,) = analysed(step(*product(10, 1, (2048,) * 3, kernel, dtype="float")))["gpu_by_operator"]

    assert row["flops_of_peak"] == pytest.approx(2 * 2048**3 / 1e-3 / peak)


def test_there_is_no_mfu_where_much_matrix_work_has_no_count():
    in_a_graph = launch("ampere_bf16_s16816gemm", 100, 1040, 1000, 2)

    flops = analysed(step(*product(10, 1, (4096,) * 3), *in_a_graph))["flops"]

    assert (flops["mfu"], flops["coverage"]) == (None, 0.5)


@pytest.mark.parametrize(
    ("sizes", "us", "is_found"),
    [
        ((4096, 4096, 4097), 2000, True),
        ((4097, 4096, 4096), 2000, False),
        ((4096, 4096, 4097), 500, False),
    ],
    ids=["odd columns", "odd rows need no alignment", "fast all the same"],
)
def test_alignment_is_blamed_only_where_it_costs(sizes, us, is_found):
    assert ("misaligned-shapes" in found(analysed(step(*product(10, 1, sizes, us=us))))) == is_found


@pytest.mark.parametrize(
    ("name", "multiprocessors", "teraflops", "terabytes"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 989, 3.35),
        ("NVIDIA H100 PCIe", None, 756, 2),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42, 312 * 42 / 108, 2.039 / 2),
        ("NVIDIA H200 1g.35gb", None, 989 / 7, 4.8 / 4),
        ("NVIDIA L40S", 142, 362, 0.864),
    ],
)
def test_peaks_follow_the_board_and_the_slice(name, multiprocessors, teraflops, terabytes):
    peaks = look_up(name, multiprocessors)

    assert (peaks.flops_for("bfloat16") / 1e12, peaks.bytes / 1e12) == pytest.approx(
        (teraflops, terabytes)
    )
    assert look_up("NVIDIA RTX A1000", 16) is None


def test_only_repeated_layers_are_folded():
    kinds = {"net.0": "Embedding", "net.3": "Linear", "net.4": "Linear", "norms.0": "Norm"}
    kinds |= {"norms.1": "Norm", "net.1": "Block", "net.2": "Block", "net.2.fc.0": "Linear"}

    assert set(fold(kinds).values()) == {
        "net.0",
        "net.3",
        "net.4",
        "norms.*",
        "net.*",
        "net.*.fc.0",
    }
