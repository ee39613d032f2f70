"""invoke sweep. The GPU's times are modelled; one test runs the real workload on the CPU."""

import json
import os
import re
from pathlib import Path

import pytest

from gpulab.errors import GpulabError
from gpulab.report import sweep_page as report
from gpulab.report.wording import label
from gpulab.session.manifest import Manifest
from playbooks import flags, sweep
from tests.support.forking import workload_python
from tests.support.modelled_gpu import store_modelled
from tests.support.projects import files_of_a_pass, install, workload_of, write
from tests.support.sessions import invoke, result_of
from tests.support.sshd import free_port
from tests.support.timed_sessions import host_with, steps, stored


def run(*vary, model="flan-t5", settings=(), repeats="1", host="local", **more):
    workload = model and flags.workload(model, None, None, "random", settings)
    if workload:
        flags.add_steps(workload, "4")
    request = sweep.Request(vary, settings=settings, steps="4", out="out", **more)
    return sweep.run(workload, flags.plan(host, None, "baseline", repeats=repeats), request)


def advised(*findings, capability="9.0", host=None, **workload):
    """A session with these findings."""
    folder = Path("session")
    folder.mkdir()
    workload = workload or {"model": "flan-t5-large", "weights": "random"}
    stored(folder, workload, manifest={"host": host, "plan": None}, baseline=steps(10))
    summary = {"devices": [{"capability": capability}], "findings": [{"id": f} for f in findings]}
    (folder / "summary.json").write_text(json.dumps(summary))
    return {"model": None, "advice": "session"}


def by_label(result):
    return {label(row["changes"]): row for row in result["rows"]}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """The result of a sweep of three batch sizes, one of which is too large."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("grid"))
        patch.setattr("playbooks.trials.variants.profile", store_modelled)
        return run("dtype=FP32", "batch_size = 1, 100, 8", host=None)


def test_a_grid_has_a_row_for_each_variant_whatever_became_of_it(grid):
    assert [row["state"] for row in by_label(grid).values()] == ["ok", "out of memory", "ok"]


def test_a_row_has_its_latency_memory_throughput_gain_and_cost(grid):
    eight = by_label(grid)["dtype=fp32 batch=8"]
    assert (eight["latency_ns"], eight["peak_memory_bytes"]) == (800e6, 8e9)
    assert (eight["items_per_second"], eight["gain"]) == pytest.approx((200, 4))
    assert eight["interval"][0] < 4 < eight["interval"][1]
    assert eight["usd_per_million"] == pytest.approx(6.57 / (200 * 3600) * 1e6)


def test_a_sweep_stores_its_result(grid):
    assert json.loads(Path(grid["sweep"], "sweep.json").read_text()) == grid


def test_a_sweep_prints_its_best_gain_how_sure_that_is_and_whose_price_it_took(grid, capsys):
    report.print_sweep(grid)

    printed = capsys.readouterr().out
    assert "dtype=fp32 batch=8 is 4.00x as fast" in " ".join(printed.split())
    assert "in one run each" in printed and "confirm with --repeats 3" in printed
    assert "Google Cloud's spot price for one h100" in printed


@pytest.mark.linux
def test_ctrl_c_keeps_the_rows_so_far_failed_ones_too(sliced_gpu):
    workload = flags.workload(None, f"kill -INT {os.getpid()}; sleep 60")
    request = sweep.Request(["device=none,2g.20gb"], out="out")

    with pytest.raises(KeyboardInterrupt, match=r"The rows so far are in .*/out/sweep.html"):
        sweep.run(workload, flags.plan("local", None, "baseline"), request)

    kept = json.loads(Path("out/sweep.json").read_text())
    assert (kept["state"], [row["state"] for row in kept["rows"]]) == ("interrupted", ["failed"])
    assert Manifest.load(Path("out/02-device-2g-20gb")).slice == "2g.20gb"
    page = Path("out/sweep.html").read_text()
    assert "names no device" in page and "has not run all of its variants" in page


def test_advice_is_tried_singly_and_what_helped_together(modelled_sessions):
    findings = ["launch-bound", "tensor-cores-unused", "unfused-attention", "small-grids"]

    result = run(**advised(*findings, "input-starved", capability="7.5"))

    rows = by_label(result)
    assert {label: (row["gain"], row["outputs"]) for label, row in rows.items()} == {
        "as it was": (None, None),
        "graphs=on": (pytest.approx(4), "same"),
        "batch=8": (pytest.approx(4), "same"),
        "dtype=fp16": (None, None),
        "attention=sdpa": (pytest.approx(2), "differ"),
        "batch=8 graphs=on": (pytest.approx(16), "same"),
    }
    assert rows["batch=8"]["findings"] == ["launch-bound", "small-grids"]
    assert (rows["dtype=fp16"]["state"], rows["dtype=fp16"]["finite"]) == ("not finite", False)
    assert result["advice"]["untried"] == ["input-starved"]
    plots = report.render(result | {"rows": [rows["as it was"], rows["attention=sdpa"]]})
    assert re.findall(r'class="best".*>(.+)</dd>', plots) == ["400 ms", "50", "1 GB"]


def test_hosts_are_varied_and_a_cpu_is_not_passed_off_as_a_slow_gpu(modelled_sessions):
    result = run("host=lab,local", host=None)

    hosts = [Manifest.load(Path("out", row["session"])).plan.host for row in result["rows"]]
    assert hosts == [None, "local"]
    assert "smaller size on a CPU" in report.notes(result)[0]


def test_repeats_take_turns_and_are_judged_in_pairs(modelled_sessions, monkeypatch):
    order = []

    def noting(workload, plan, out):
        order.append(workload.options["batch"])
        store_modelled(workload, plan, out)

    monkeypatch.setattr("playbooks.trials.variants.profile", noting)

    one, eight, too_large = run("batch=1,8,100", repeats="3")["rows"]

    assert [sorted(order[:3]), sorted(order[3:5]), sorted(order[5:])] == [
        ["1", "100", "8"],
        *[["1", "8"]] * 2,
    ]
    assert one["sessions"] == ["01-batch-1", "01-batch-1-run-2", "01-batch-1-run-3"]
    assert too_large["state"] == "out of memory"
    assert 3.9 < eight["interval"][0] < 4 < eight["interval"][1] < 4.1


# At a batch of 20, the 1g slice is too small, and a step takes 1.3 s on the 2g and 1.2 s on the 3g.
@pytest.mark.parametrize(
    ("asked", "said"),
    [
        (
            {"goals": ["latency=1.5s"]},
            "2g.20gb is the cheapest that meets the goal (latency 1.5 s), "
            "at $1.69 per million tokens ($1.88 an hour).",
        ),
        (
            {"goals": ["p99 <= 2,000 ms", "Throughput=320"], "price": "$2.40"},
            "3g.40gb is the cheapest that meets the goal (p99 2 s, 320 tokens/s), "
            "at $1.00 per million tokens ($1.20 an hour). It does so by only 4%",
        ),
        (
            {"goals": ["latency=1s"]},
            "No variant meets the goal (latency 1 s). The nearest is 3g.40gb, with latency 1.2 s. "
            "Try a larger slice",
        ),
        (
            {"goals": ["latency=2s"], "host": "own"},
            "2g.20gb is the smallest that meets the goal (latency 2 s). "
            "NVIDIA H100 NVL has no known price. Give dollars an hour with --price.",
        ),
    ],
)
def test_a_goal_is_answered_with_the_cheapest_slice(modelled_sessions, asked, said):
    devices = "device=1g.10gb,3g.40gb,2g.20gb"

    result = run(devices, settings=["batch=20"], **{"host": None} | asked)

    assert " ".join([report.verdict(result), *report.notes(result)]).startswith(said)
    assert result["ok"] == ("No variant" not in said)
    assert report.outcome(result["rows"][0]) == "out of memory"


SERVER = """
import http.server, os, sys
units = os.environ["CUDA_VISIBLE_DEVICES"][4]
if units == "1":
    sys.exit('RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
with open("figures", "w") as file:
    print(f"throughput: {units}00\\np50: 9 ms\\np99: {os.environ['TAIL']} ms", file=file)
    if units == "2":
        print("  Non-2xx or 3xx responses: 7", file=file)
http.server.test(http.server.SimpleHTTPRequestHandler, port=int(sys.argv[1]), bind="127.0.0.1")
"""


@pytest.mark.linux
def test_a_server_is_tried_on_each_size_of_slice_that_the_host_has(sliced_gpu, capsys):
    Path("serve.py").write_text(SERVER)
    workload = flags.workload(None, f"python3 serve.py {(port := free_port())}")
    flags.add_server(workload, f"http://127.0.0.1:{port}/", "cat figures")
    request = sweep.Request(["device=slices", "TAIL=30"], ["p99=50ms"])

    result = sweep.run(workload, flags.plan("local", None, "baseline"), request)

    assert [(row["changes"]["device"], row["state"]) for row in result["rows"]] == [
        ("1g.10gb", "out of memory"),
        ("2g.20gb", "failed"),
        ("3g.40gb", "ok"),
    ]
    assert "refused requests" in result["rows"][1]["problem"]
    report.print_sweep(result)
    printed = " ".join(capsys.readouterr().out.split())
    assert "TAIL=30 9 ms 30 ms 300 3.04 meets the goal" in printed
    assert "meets the goal (p99 50 ms), at $3.04 per million requests" in printed


def test_every_variant_runs_the_code_that_the_first_did(tmp_path, monkeypatch):
    def run_and_edit(workload, *_):
        ran.append(files_of_a_pass(install(workload)))
        write(repo, {"train.py": "edited"})
        raise GpulabError("It failed.", "")

    ran, repo = [], write(tmp_path / "repo", {"train.py": "first"})
    monkeypatch.setattr("playbooks.trials.variants.profile", run_and_edit)
    request = sweep.Request(["BATCH=1,8"], out=str(tmp_path / "out"))

    sweep.run(workload_of(repo), flags.plan("local", None, "baseline"), request)

    assert ran == [{"train.py": b"first"}] * 2


def test_advice_for_a_gpu_is_not_tried_on_a_cpu(modelled_sessions):
    with pytest.raises(GpulabError, match="the Tesla T4, and this host has no GPU"):
        run(**advised("launch-bound", host=host_with("Tesla T4")))


@pytest.mark.parametrize(
    ("workload", "settings", "naming"),
    [
        ({"command": "python train.py"}, [], "No fix answers"),
        ({"model": "mnist", "options": {"graphs": "on"}}, ["batch=4"], "No switch answers"),
    ],
)
def test_advice_that_cannot_be_tried_says_so(tmp_path, monkeypatch, workload, settings, naming):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(GpulabError, match=naming):
        run(**advised("launch-bound", **workload), settings=settings)


@pytest.mark.linux
def test_a_real_variant_is_measured(tmp_path):
    flags = ["--model=transformer", "--vary=length=8", "--vary=batch=2", "--steps=3", "--json"]

    result = result_of(invoke("sweep", *flags, f"--python={workload_python()}", cwd=tmp_path))

    (row,) = result["rows"]
    assert (row["state"], row["item"], row["usd_per_million"]) == ("ok", "token", None)
    assert row["items_per_second"] > 0 and row["finite"]
    assert Path(result["sweep"]).parent == tmp_path / "sessions"
    assert Path(result["sweep"], row["session"], "report.html").exists()


@pytest.mark.parametrize(
    ("vary", "naming"),
    [
        ([], "--command with --vary"),
        (["batch"], "For example"),
        (["batch=,"], "For example"),
        (["batch=1,dtype=fp16"], "For example"),
        (["batch=1,0"], "batch cannot be '0'"),
        (["length=1,024"], "write 1024"),
        (["device=slices"], "no GPU"),
        (["dtyp=fp16"], "Did you mean dtype?"),
        (["seed=1,2"], "both fixed and varied"),
        (["host=a,b"], "both fixed and varied"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_made(tmp_path, monkeypatch, vary, naming):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(GpulabError) as refusal:
        run(*vary, settings=["seed=1"])

    assert naming in str(refusal.value)
    assert list(tmp_path.iterdir()) == []
