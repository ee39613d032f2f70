"""The figures about a model, on sessions that a real GPU recorded."""

import functools
import gc
import json
import weakref
from collections import Counter

import pytest

import gpulab
from benchmarks.diagnosis import score
from gpulab.analysis.summary import summarise
from gpulab.project import project_root
from gpulab.report.terminal import print_summary
from gpulab.report.verdict import verdict
from tests.support.pages import html_of, rows
from tests.support.sessions import FIXTURES

MODELS = FIXTURES / "models"
PLANTED = ["odd_vocabulary", "channels_first", "default_adam", "written_gelu", "indexed_table"]
MEMORY_PROGRAM = (project_root() / "tests/gpu/programs/memory.py").read_text().split("\n")
both = pytest.mark.parametrize("model", ["transformer", "resnet"])


@functools.cache
def summary_of(name):
    return summarise(gpulab.open_session(MODELS / name))


def truth_of(name):
    return json.loads((MODELS / f"{name}.json").read_text())


@both
def test_times_by_operator_agree_with_torch_profilers(model):
    summary, ours = summary_of(model), Counter()
    steps = summary["top_kernels"][0]["summed_over"]["steps"]
    for row in summary["gpu_by_operator"]:
        ours[row["name"]] += (row["gpu_ns"] + row["copy_ns"]) / steps

    theirs = dict(Counter(truth_of(model)["operator_ns"]).most_common(9))

    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=0.03)


@both
def test_flops_and_memory_agree_with_pytorchs(model):
    summary, truth = summary_of(model), truth_of(model)
    memory = summary["memory"]

    assert summary["flops"]["per_step"] == truth["flops"]
    assert summary["flops"]["mfu"] == pytest.approx(
        truth["flops"] / summary["steps"]["mean_ns"] * 1e9 / 989e12
    )
    assert memory["peak_bytes"] == sum(memory["by_category"].values()) == truth["peak_bytes"]
    assert memory["by_category"]["optimizer_state"] == pytest.approx(
        2 * memory["by_category"]["parameters"], rel=0.02
    )
    assert 0.9 * truth["largest_batch"] < memory["largest_batch"] <= truth["largest_batch"]


def test_repeated_layers_are_one_row_and_hold_the_backward_pass():
    summary = summary_of("transformer")
    tree = {row["name"]: row for row in summary["gpu_by_module"]}

    assert [tree["blocks.*.qkv"][key] for key in ("kind", "depth", "instances")] == [
        "Linear",
        3,
        12,
    ]
    assert 1.5 < tree["head"]["backward_ns"] / tree["head"]["forward_ns"] < 3.5
    assert tree["(no module)"]["backward_ns"] == 0
    assert sum(r["forward_ns"] + r["backward_ns"] for r in tree.values() if not r["depth"]) == (
        pytest.approx(20 * summary["steps"]["gpu_busy_ns"], rel=0.03)
    )
    assert summary["throughput"]["tokens_per_step"] == 16 * 512


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_ranks_first_at_its_line_and_its_twin_has_no_finding(name):
    slow, fixed = summary_of(name), summary_of(f"{name}-fixed")

    scored = score.score(score.PROGRAMS / f"{name}.py", slow, fixed)

    assert (scored.has_cause, scored.has_line, fixed["findings"]) == (True, True, [])
    saved_ns = slow["steps"]["mean_ns"] - fixed["steps"]["mean_ns"]
    assert slow["findings"][0]["most_saved_ns"] == pytest.approx(saved_ns, rel=0.3)


def test_an_odd_size_is_named_with_the_one_to_pad_to():
    assert "from 50,257 to 50,304" in summary_of("odd_vocabulary")["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("name", "code", "advice"),
    [("too-large", "model(", "Use a smaller batch"), ("fills-up", "history.append", "Stop the gr")],
)
def test_a_program_that_ran_out_of_memory_has_a_report(name, code, advice, capsys, browse):
    summary = summary_of(name)
    finding = summary["findings"][0]

    print_summary(summary)
    page = browse(html_of(gpulab.open_session(MODELS / name)))

    assert verdict(summary).headline == "The program ran out of memory."
    assert code in MEMORY_PROGRAM[finding["source"]["line"] - 1]
    assert finding["advice"].startswith(advice)
    assert "Step time" not in capsys.readouterr().out
    assert rows(page, "tensors")[0].startswith(f"memory.py:{finding['source']['line']}")


def test_the_page_shows_modules_operators_and_memory(browse):
    page = browse(html_of(gpulab.open_session(MODELS / "transformer")))

    assert rows(page, "modules")[0].startswith("Transformer")
    assert any("aten::addmm" in row and "TFLOP" in row for row in rows(page, "gpu-operators"))
    assert page.locator("#operator-roofline circle").count() > 10
    assert page.locator("#tensors .chart .line").count() == 5
    assert page.locator("#memory-flame .frames button").first.get_attribute("aria-label") == (
        "All, 9.31 GB, 100% of all"
    )


def test_operators_and_modules_explain_a_change():
    changes = gpulab.compare(MODELS / "odd_vocabulary", MODELS / "odd_vocabulary-fixed")["changes"]

    assert "50257" in changes["gpu_operators"][0]["name"]
    assert changes["modules"][0]["change_ns"] < -30e6


def test_a_summarised_session_is_freed():
    session = gpulab.open_session(MODELS / "resnet")
    summarise(session)
    kept = weakref.ref(session)

    del session
    gc.collect()

    assert kept() is None
