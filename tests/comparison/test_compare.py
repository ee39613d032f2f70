"""Verdicts on stored sessions, what explains them, and the gate."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulab
from gpulab.comparison.judgement import gate, judge
from gpulab.comparison.timings import PROCESS, Timings, of_steps
from gpulab.session.manifest import Pass
from playbooks.analyze import analyze
from playbooks.compare import compare, parse_limit
from tests.support import kineto
from tests.support.sessions import FIXTURES, invoke
from tests.support.timed_sessions import MS, host_with, load, steps, stored, traced, unmarked, using


def by_name(rows, *keys):
    return {row["name"]: tuple(row[key] for key in keys) for row in rows}


def timed(**figures):
    return Timings("load", "baseline", {k.replace("_", " "): [[v]] for k, v in figures.items()})


def test_a_doubling_fails_the_gate_and_leaves_the_sessions_as_they_were(tmp_path):
    before = stored(tmp_path / "before", baseline=using(10, 10, 10, cpu_share=0.0))
    after = stored(tmp_path / "after", baseline=using(*[20] * 7, cpu_share=0.0))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    done = invoke("compare", before, after, "--fail-above", "5%", "--json")

    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["gate"]["state"]) == (1, "slower", "failed")
    assert result["interval"][0] < result["ratio"] == pytest.approx(2) and result["interval"][1] > 2
    assert json.loads(Path(result["page"]).with_suffix(".json").read_text()) == result
    assert all(path.read_bytes() == content for path, content in files.items())


def test_repeats_count_as_processes_but_ranks_and_failed_passes_do_not(tmp_path):
    passes = {"baseline": steps(10, 10, ranks=4), "baseline2": steps(10), "baseline3": steps(99)}
    outcomes = dict.fromkeys(passes, Pass(exit_code=0)) | {"baseline3": Pass(exit_code=1)}
    before = stored(tmp_path / "a", manifest={"state": "failed", "passes": outcomes}, **passes)
    after = stored(tmp_path / "b", {"command": "other"}, baseline=steps(11, 11, ranks=4))

    result = compare(before, after, fail_above="5%")

    assert (result["before"]["processes"], result["after"]["processes"]) == (2, 1)
    assert (result["verdict"], result["ratio"]) == ("unclear", pytest.approx(1.1))
    assert (result["ok"], result["exit_status"], result["gate"]["state"]) == (False, 2, "undecided")
    assert result["next_step"] == f"invoke compare {before} {after} --rounds 10"
    assert "a is not complete" in result["notes"][0]


@pytest.mark.parametrize(
    "slower", [[10] * 9 + [450], [12] * 10], ids=["a stall every tenth step", "a fifth slower"]
)
def test_a_gate_never_passes_what_it_has_not_ruled_out(tmp_path, slower):
    before = stored(tmp_path / "before", baseline=steps(*[10] * 20))
    after = stored(tmp_path / "after", baseline=steps(*slower * 2))

    assert invoke("compare", before, after, "--fail-above=5%").returncode in (1, 2)


@pytest.mark.parametrize(("cpu_share", "verdict"), [(1.0, "unclear"), (0.02, "slower")])
def test_only_time_on_the_cpu_is_doubted_for_the_hosts_load(tmp_path, cpu_share, verdict):
    sides = (
        stored(tmp_path / str(ms), baseline=using(ms, ms, cpu_share=cpu_share)) for ms in (10, 16)
    )

    assert gpulab.compare(*sides)["verdict"] == verdict


@pytest.mark.parametrize(("peak", "state"), [(104, "passed"), (106, "failed"), (None, "unjudged")])
def test_the_memory_gate_judges_the_peak(tmp_path, peak, state):
    before = stored(tmp_path / "before", baseline=using(10, peak_memory_bytes=100))
    after = stored(tmp_path / "after", baseline=using(10, peak_memory_bytes=peak))

    result = compare(before, after, fail_memory_above="5%")

    assert (result["memory_gate"]["state"], result["ok"]) == (state, state == "passed")


def test_a_name_cannot_break_out_of_the_markdown(tmp_path):
    name = "a`|<b>@team"
    sides = (
        stored(tmp_path / str(ms), trace=traced(1, [("net.py", 1, name, ms)])) for ms in (1, 4)
    )

    lines = Path(compare(*sides)["markdown"]).read_text().splitlines()

    named = [line for line in lines if "@team" in line]
    assert named and all((line.count("`"), line.count("|")) == (2, 5) for line in named)


def test_a_session_with_no_finished_pass_is_refused_with_the_way_to_finish_it(tmp_path):
    killed = stored(tmp_path / "killed", manifest={"state": "running"})
    with pytest.raises(gpulab.GpulabError, match=f"--resume {killed}"):
        gpulab.compare(killed, killed)


def test_steps_and_a_whole_process_have_no_ratio_and_cannot_pass_a_gate(tmp_path):
    before = stored(tmp_path / "before", baseline=unmarked)
    result = compare(before, stored(tmp_path / "after", baseline=steps(10)), fail_above="5%")
    assert (result["verdict"], result["ratio"], result["ok"]) == ("unclear", None, False)
    assert "the whole process and AFTER marked steps" in result["notes"][0]


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [(4, 12, "unclear"), (4, 300, "slower"), (400, 800, "slower")]
)
def test_a_short_process_is_mostly_the_noise_of_starting(before, after, verdict):
    sides = [Timings("whole-process", "baseline", {PROCESS: [[ms * MS]]}) for ms in (before, after)]
    assert judge(*sides).verdict == verdict


def test_a_larger_batch_is_judged_by_the_time_for_each_item(tmp_path):
    def side(batch, ms):
        workload = {"model": "mnist", "details": {"items_per_step": batch, "item": "sample"}}
        return stored(tmp_path / str(batch), workload, baseline=steps(ms, ms))

    result = gpulab.compare(side(1, 10), side(8, 20))
    assert (result["verdict"], result["ratio"]) == ("faster", pytest.approx(0.25))
    assert result["figures"][-1]["label"] == "step time"
    assert result["figures"][-1]["ratio"] == pytest.approx(2)


@pytest.mark.parametrize(("each_call", "state"), [(8, "failed"), (16, "passed")])
def test_calling_the_model_twice_does_not_pass_for_a_larger_batch(each_call, state):
    before = replace(of_steps([[10.0]] * 5), items_per_step=8, each_call=8)
    after = replace(of_steps([[15.0]] * 5), items_per_step=16, each_call=each_call)

    assert gate(judge(before, after, interleaved=True), 0.05) == state


def test_a_load_of_fixed_time_is_judged_by_its_throughput(tmp_path):
    before = stored(tmp_path / "before", baseline=load(10, per_second=100.0, p99_ns=40 * MS))
    after = stored(tmp_path / "after", baseline=load(10, per_second=400.0, p99_ns=10 * MS))
    result = gpulab.compare(before, after)
    ratios = {figure["label"]: round(figure["ratio"], 6) for figure in result["figures"]}
    assert ratios == {"time per request": 0.25, "load time": 1, "p99 latency": 0.25}
    assert result["verdict"] == "faster"


@pytest.mark.parametrize(
    ("workloads", "baseline"),
    [
        ([{"load": "send 100"}, {"load": "send 1000"}], load(10)),
        ([{"duration_seconds": 10}, {"duration_seconds": 30}], unmarked),
    ],
    ids=["other loads", "runs of fixed length"],
)
def test_times_of_unknown_amounts_of_work_have_no_ratio(tmp_path, workloads, baseline):
    sides = [stored(tmp_path / str(n), w, baseline=baseline) for n, w in enumerate(workloads)]
    result = gpulab.compare(*sides)
    assert (result["verdict"], result["ratio"]) == ("unclear", None)


def test_equal_durations_of_a_load_without_a_rate_are_not_called_the_same():
    before, after = (Timings("load", "baseline", {"load time": [[ns]] * 5}) for ns in (1e10, 1e10))
    judgement = judge(before, after, interleaved=True)
    assert (judgement.verdict, gate(judgement, 0.05)) == ("unclear", "undecided")


def test_a_load_of_fixed_rate_cannot_hide_a_slower_server():
    before, after = (timed(time_per_request=1e7, median_latency=ns) for ns in (1e6, 3e6))
    assert gate(judge(before, after), 0.05) == "failed"


def test_a_stall_in_every_fourth_step_is_slower():
    before, after = of_steps([[10.0] * 8] * 5), of_steps([[10.0, 10.0, 10.0, 50.0] * 2] * 5)
    judgement = judge(before, after, interleaved=True)
    assert (judgement.verdict, gate(judgement, 0.05)) == ("slower", "failed")
    assert [figure.estimate.ratio for figure in judgement.figures] == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("time", "state"), [(80, "passed"), (102, "passed"), (104.5, "undecided"), (107, "failed")]
)
def test_the_gate_fails_only_above_its_limit(time, state):
    assert gate(judge(of_steps([[100]] * 5), of_steps([[time]] * 5), True), 0.05) == state


def test_a_limit_inside_the_band_of_the_same_is_still_a_limit():
    judgement = judge(of_steps([[100.0]] * 5), of_steps([[101.8]] * 5), interleaved=True)
    assert (judgement.verdict, gate(judgement, 0.01)) == ("same", "failed")


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "5,5%", "nan%", "%", ""])
def test_a_limit_that_could_be_misread_is_refused(text):
    with pytest.raises(gpulab.GpulabError, match=r"5% or 2\.5%"):
        parse_limit(text)


@given(st.integers(0, 99_999), st.sampled_from(["{}%", " {} % ", "+{}%"]))
def test_a_limit_is_read_as_typed(hundredths, form):
    assert parse_limit(form.format(hundredths / 100)) == pytest.approx(hundredths / 10_000)


def test_a_change_is_explained_per_step_although_lines_and_folders_moved(tmp_path):
    old = [("/v1/net.py", 10, "gemm", 10), ("/v1/net.py", 11, "relu", 2)]
    new = [
        ("/v2/net.py", 10, "cast", 5),
        ("/v2/net.py", 11, "gemm", 30, 2),
        ("/v2/net.py", 12, "relu", 2),
    ]
    before = stored(tmp_path / "before", trace=traced(2, old), baseline=steps(20, 20))
    after = stored(tmp_path / "after", trace=traced(5, new), baseline=steps(50, 50))

    result = gpulab.compare(before, after)

    changes = result["changes"]
    assert by_name(changes["lines"], "line_before", "change_ns") == {
        "net.py:11 forward": (10, 20 * MS),
        "net.py:10 forward": (None, 5 * MS),
        "net.py:12 forward": (11, 0),
    }
    assert [(row["name"], row["change_ns"] / MS) for row in changes["kernels"]] == [
        ("gemm", 20),
        ("cast", 5),
        ("relu", 0),
    ]
    assert by_name(changes["ranges"], "before_ns", "after_ns")["in gemm"] == (10 * MS, 30 * MS)
    assert by_name(changes["gpu"], "before_ns", "after_ns")["GPU idle"] == (8 * MS, 13 * MS)
    assert result["same_kernels"] == {
        "same": False,
        "shared": 2,
        "only_before": [],
        "only_after": ["cast"],
        "other_counts": [],
        "other_shapes": ["gemm"],
    }


def test_files_of_one_name_in_two_packages_stay_apart(tmp_path):
    def side(root, ms):
        launches = [(f"/{root}/a/net.py", 1, "gemm", 1), (f"/{root}/b/net.py", 1, "gemm", ms)]
        return stored(tmp_path / root, trace=traced(1, launches))

    lines = gpulab.compare(side("old", 1), side("new", 4))["changes"]["lines"]
    assert [(line["file"], line["change_ns"]) for line in lines] == [
        ("b/net.py", 3 * MS),
        ("a/net.py", 0),
    ]


def test_a_cpu_profile_is_explained_by_its_operators(tmp_path):
    def side(count, ms):
        def fill(tables):
            steps(*[100] * count)(tables)
            for second in range(count + 1):
                times = {"start_ns": (second * 1000 + 1) * MS, "duration_ns": ms * MS}
                tables.add("operators", process=0, thread=1, name="mm", self_ns=ms * MS, **times)

        return stored(tmp_path / str(ms), torch=fill, baseline=steps(ms))

    result = gpulab.compare(side(2, 10), side(3, 40))
    assert by_name(result["changes"]["operators"], "change_ns") == {"mm": (30 * MS,)}
    assert result["same_kernels"] is None


def test_every_difference_in_environment_is_listed_and_nothing_else(tmp_path):
    def side(name, torch, clock, seed):
        def fill(tables):
            steps(10)(tables)
            clocks = {"sm_clock_mhz": clock, "sm_clock_max_mhz": 1980.0}
            tables.add("telemetry", start_ns=0, utilization_percent=90.0, **clocks)

        workload = {
            "command": "train",
            "packages": [f"torch=={torch}", "numpy==2.1"],
            "details": {"seed": seed},
            "code": {"folder": f"/{name}", "content_hash": name},
        }
        tracer = {"library": f"/{name}/tracer.so"}
        return stored(tmp_path / name, workload, manifest={"tracer": tracer}, baseline=fill)

    result = gpulab.compare(side("a", "2.10", 1980.0, 0), side("b", "2.11", 1400.0, 1))
    assert by_name(result["environment"], "before", "after") == {
        "torch": ("2.10", "2.11"),
        "seed": (0, 1),
        "content_hash": ("a", "b"),
        "SM clock when busy (MHz)": (1980, 1400),
    }


@pytest.mark.parametrize(("busy", "notes"), [(0.5, 0), (7.0, 1)])
def test_a_slowdown_on_a_busier_host_comes_with_a_warning(tmp_path, busy, notes):
    def side(ms, cpus):
        def fill(tables):
            steps(ms)(tables)
            tables.add("cpu_load", start_ns=0, cpus=8.0, busy_cpus=cpus)

        return stored(tmp_path / str(ms), baseline=fill)

    result = gpulab.compare(side(10, 2.0), side(40, busy))
    assert result["verdict"] == "slower"
    assert ["7.0 after" in note for note in result["notes"]] == [True] * notes


def test_another_gpu_is_noted_and_not_lost_among_the_lesser_differences(tmp_path):
    def side(gpu, **workload):
        return stored(
            tmp_path / gpu, workload, manifest={"host": host_with(gpu)}, baseline=steps(9)
        )

    result = gpulab.compare(side("T4", command="a", steps=5), side("L4", command="a"))
    assert [row["name"] for row in result["environment"]] == ["name", "steps"]
    assert "on T4 and AFTER on L4" in result["notes"][-1]


def test_a_session_of_the_first_format_is_the_same_as_its_copy(tmp_path):
    copy = shutil.copytree(FIXTURES / "session-v1", tmp_path / "copy")
    result = gpulab.compare(gpulab.open_session(FIXTURES / "session-v1"), copy)
    assert (result["verdict"], result["interval"]) == ("same", [1, 1])
    assert result["same_kernels"]["same"]
    assert "modeling_t5.py" in {line["file"] for line in result["changes"]["lines"]}


def test_two_windows_of_nsight_systems_are_explained_but_not_judged(tmp_path, shared_data):
    before, after = (
        analyze(str(shared_data / f"nsys-sqlite/2gpu-{side}.sqlite.gz"), str(tmp_path / side))
        for side in ("before", "after")
    )
    result = gpulab.compare(before["session"], after["session"])
    assert result["verdict"] == "unclear" and "under a profiler" in result["notes"][0]
    (busy,) = (row for row in result["changes"]["gpu"] if row["name"] == "GPU busy")
    work = result["changes"]["kernels"] + result["changes"]["copies"]
    for side, summary in {"before_ns": before, "after_ns": after}.items():
        assert busy[side] == pytest.approx(summary["steps"]["gpu_busy_ns"], abs=1)
        assert sum(row[side] for row in work) == pytest.approx(busy[side], rel=0.01)


def compared_files(before, after):
    return gpulab.compare(*(kineto.analysed(events)["session"] for events in (before, after)))


def test_files_with_no_marks_are_compared_by_their_periods_whatever_their_lengths():
    result = compared_files(kineto.loop(8, mark=None), kineto.loop(16, mark=None, step_us=20_000))

    assert (result["verdict"], result["ratio"]) == ("slower", pytest.approx(2))
    assert "one round of the kernels that repeat" in result["notes"][-1]


def test_periods_that_are_not_alike_are_not_compared():
    other = kineto.loop(16, kernels=[("a", 100), ("b", 100)], mark=None, step_us=5000)

    result = compared_files(kineto.loop(8, mark=None), other)

    assert (result["before"]["basis"], result["after"]["basis"]) == ("span", "span")


def test_a_kernel_at_time_zero_does_not_lengthen_a_compared_trace():
    flawed = kineto.loop(mark=None)
    kineto.of(flawed, "kernel")[10].update(ts=0, dur=0)

    assert compared_files(kineto.loop(mark=None), flawed)["ratio"] == pytest.approx(1)
