"""The budget, on timelines whose truth is known. findings/test_planted_faults.py has real ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.analysis import flame
from gpulab.analysis.measures import measures_of
from gpulab.report.verdict import verdict
from tests.support.made_up import summary_of, timeline
from tests.support.sessions import session_from

US, MS = 10**3, 10**6
STEPS = [("warmup", -2, 1), *(("step", n * 10 * MS, 10 * MS) for n in range(4))]
SITE = "/venv/lib/python3.12/site-packages"
FRAMES = [
    {"frame": n, "caller": caller, "file": file, "function": function, "line": n}
    for n, (caller, file, function) in enumerate(
        [
            (None, "/project/train.py", "main"),
            (1, "/project/train.py", "score"),
            (2, f"{SITE}/sklearn/metrics/_ranking.py", "roc_auc_score"),
            (1, f"{SITE}/torch/serialization.py", "save"),
            (None, "/project/train.py", "upload"),
        ],
        1,
    )
]


def samples(first_ms, last_ms, stack, state="running", **more):
    """One for each millisecond, in every step."""
    times = [(10 * step + ms) * MS + US for step in range(4) for ms in range(first_ms, last_ms)]
    rest = {"duration_ns": MS, "stack": stack, "state": state, "holds_gil": state == "running"}
    return [{"start_ns": time, **rest, **more} for time in times]


def idling(**tables):
    """In each step the GPU idles for 6 ms, and then works for 4."""
    work = [((10 * step + 6) * MS, 4 * MS) for step in range(4)]
    return timeline(STEPS, work, frames=FRAMES, **tables)


def budget(summary):
    rows = ((r["cause"], r["source"] and r["source"]["line"], r["ns"]) for r in summary["budget"])
    return {(cause, line): round(ns / MS, 1) for cause, line, ns in rows if ns > 50 * US}


@pytest.mark.parametrize(
    ("sampled", "cause", "line", "finding"),
    [
        (samples(0, 6, 2), "cpu", 2, "cpu-bound"),
        (samples(0, 6, 3), "logging", 2, "logging"),
        (samples(0, 6, 4, "io"), "checkpoint", 1, "checkpoints"),
        (samples(0, 6, 2, "sleep"), "sleep", 2, "sleep-or-io"),
        (samples(0, 6, 2, "core"), "cores", 2, "too-few-cores"),
        (samples(0, 6, 2, "gil") + samples(0, 10, 5, thread=2), "gil", 5, "gil-contention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_idle_time_goes_to_what_the_cpu_was_doing(sampled, cause, line, finding):
    summary = summary_of(trace=idling(samples=sampled))

    assert budget(summary) == {(cause, line): 6, ("compute", None): 4}
    assert [(f["id"], f["source"]["line"]) for f in summary["findings"]] == [(finding, line)]


@pytest.mark.parametrize(("steps", "is_a_guess"), [(1, True), (4, False)])
def test_shares_that_rest_on_a_few_samples_are_called_a_guess(steps, is_a_guess):
    trace = timeline(
        STEPS[: 1 + steps], [(6 * MS, 4 * MS)], samples=samples(0, 6, 2), frames=FRAMES
    )

    warnings = summary_of(trace=trace)["warnings"]

    assert any("only a guess" in warning for warning in warnings) == is_a_guess


@pytest.mark.parametrize(("busy_cpus", "wants_workers"), [(1, True), (3.9, False)])
def test_more_workers_are_advised_only_where_there_are_cores_for_them(busy_cpus, wants_workers):
    file, function = f"{SITE}/torch/utils/data/dataloader.py", "_MultiProcessingDataLoaderIter._get"
    frames = [*FRAMES, {"frame": 6, "caller": 1, "file": file, "function": function, "line": 6}]
    load = [{"start_ns": 5 * MS, "cpus": 4, "busy_cpus": busy_cpus}]
    work = [((10 * step + 6) * MS, 4 * MS) for step in range(4)]
    trace = timeline(STEPS, work, frames=frames, samples=samples(0, 6, 6), cpu_load=load)

    (finding,) = summary_of(trace=trace)["findings"]

    assert (finding["id"], "more workers" in finding["advice"]) == ("input-starved", wants_workers)


@pytest.mark.parametrize(
    ("file", "function", "has_workers"),
    [
        (f"{SITE}/torch/utils/data/dataloader.py", "__next__", True),
        ("/project/dataloader.py", "TokenDataLoader.next_batch", False),
    ],
)
def test_only_pytorchs_loader_is_told_to_take_workers(file, function, has_workers):
    frames = [*FRAMES, {"frame": 6, "caller": 1, "file": file, "function": function, "line": 6}]
    work = [((10 * step + 6) * MS, 4 * MS) for step in range(4)]
    trace = timeline(STEPS, work, frames=frames, samples=samples(0, 6, 6))

    (finding,) = summary_of(trace=trace)["findings"]

    assert (finding["id"], "num_workers" in finding["advice"]) == ("input-starved", has_workers)
    assert ("With an `IterableDataset`" in finding["advice"]) == has_workers


def test_a_trainers_loader_gets_its_workers_through_the_trainers_arguments():
    files = ["transformers/trainer.py", "torch/utils/data/dataloader.py"]
    inner = [
        {"frame": 6 + n, "caller": 6 * n or 1, "file": f"{SITE}/{file}", "function": "f", "line": 1}
        for n, file in enumerate(files)
    ]
    work = [((10 * step + 6) * MS, 4 * MS) for step in range(4)]
    trace = timeline(STEPS, work, frames=[*FRAMES, *inner], samples=samples(0, 6, 7))

    assert "dataloader_num_workers=N" in summary_of(trace=trace)["findings"][0]["advice"]


def test_one_sample_makes_no_finding_though_it_is_much_of_a_quick_step():
    sampled = [row | {"start_ns": US, "duration_ns": 200 * US} for row in samples(0, 1, 2)[:1]]
    marks = [STEPS[0], ("step", 0, 400 * US)]

    summary = summary_of(
        baseline=timeline(marks), sample=timeline(marks, frames=FRAMES, samples=sampled)
    )

    assert (budget(summary)["cpu", 2], summary["findings"]) == (0.4, [])


def test_a_wait_between_steps_may_cost_more_than_a_step_and_is_no_share_of_it():
    marks = [STEPS[0], *(("step", (10 * step + 6) * MS, 4 * MS) for step in range(4))]
    work = [(start, length) for _, start, length in marks[1:]]

    summary = summary_of(trace=timeline(marks, work, frames=FRAMES, samples=samples(0, 6, 2)))

    assert verdict(summary).detail.startswith("That costs up to 6 ms between one marked step and")


def test_the_flame_graph_can_be_weighted_by_gpu_time_idle_time_and_cpu_time():
    session = session_from(trace=idling(samples=samples(0, 6, 2) + samples(6, 9, 4)))

    gpu, idle, cpu = (flame.folded(session, measure) for measure in measures_of(session))

    assert [sum(stacks.values()) / 4 / MS for stacks in (gpu, idle, cpu)] == [4, 6, 9]
    assert all("score" in (frame.name for frame in stack) for stack, ns in idle.items() if ns)


def test_generation_is_divided_into_prefill_and_decode():
    file = f"{SITE}/transformers/generation/utils.py"
    frames = [
        *FRAMES,
        {"frame": 6, "caller": 1, "file": file, "function": "GenerationMixin.generate", "line": 6},
        {"frame": 7, "caller": 6, "file": file, "function": "GenerationMixin._prefill", "line": 7},
    ]
    sampled = timeline(STEPS, frames=frames, samples=samples(0, 3, 7) + samples(3, 10, 6))

    phases = summary_of(baseline=timeline(STEPS), sample=sampled)["budget_by_phase"]

    assert {row["phase"]: row["ns"] for row in phases} == {"prefill": 3 * MS, "decode": 7 * MS}


def test_what_the_cpu_does_while_the_gpu_works_costs_nothing():
    summary = summary_of(trace=idling(samples=samples(0, 6, 2) + samples(6, 10, 3)))

    assert budget(summary) == {("cpu", 2): 6, ("compute", None): 4}


def test_an_event_comes_before_the_samples_inside_it():
    collections = [
        {"kind": "gc", "detail": "explicit", "start_ns": n * 10 * MS, "duration_ns": 4 * MS}
        for n in range(4)
    ]

    summary = summary_of(
        trace=idling(samples=samples(0, 6, 2), events=[c | {"stack": 1} for c in collections])
    )

    assert budget(summary) == {("gc", 1): 4, ("cpu", 2): 2, ("compute", None): 4}


def test_a_gap_that_nothing_explains_is_said_to_be_unexplained():
    assert budget(summary_of(trace=idling())) == {("unexplained", None): 6, ("compute", None): 4}


@pytest.mark.parametrize(
    ("untraced_ms", "expected"),
    [
        ([7] * 4, {("cpu", 2): 3}),
        ([14] * 4, {("cpu", 2): 10}),
        ([10, 10, 10, 50], {("cpu", 2): 7.5, ("unexplained", None): 8.5}),
    ],
    ids=["faster", "slower in every step", "a stall that the trace did not see"],
)
def test_idle_time_is_fitted_to_the_untraced_step(untraced_ms, expected):
    marks = [("step", n * 100 * MS, ms * MS) for n, ms in enumerate(untraced_ms)]

    summary = summary_of(
        baseline=timeline([STEPS[0], *marks]), trace=idling(samples=samples(0, 6, 2))
    )

    assert budget(summary) == expected | {("compute", None): 4}


def test_a_slower_host_explains_steps_that_are_uneven_in_both_runs():
    def marks(*times):
        return [STEPS[0], *(("step", n * 100 * MS, ms * MS) for n, ms in enumerate(times))]

    work = [(start * MS, 4 * MS) for start in (0, 100, 200, 336)]
    stall = [{"kind": "gc", "detail": "explicit", "start_ns": 300 * MS, "duration_ns": 36 * MS}]
    trace = timeline(marks(4, 4, 4, 40), work, frames=FRAMES, events=[stall[0] | {"stack": 1}])

    summary = summary_of(baseline=timeline(marks(4, 4, 4, 60)), trace=trace)

    assert budget(summary) == {("gc", 1): 14, ("compute", None): 4}


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_stall_that_only_the_trace_saw_takes_nothing_from_a_steady_cost(gpus):
    starts = (6, 16, 26, 72)
    work = [(ms * MS, 4 * MS, {"device": device}) for ms in starts for device in range(gpus)]
    stall = {"kind": "gc", "detail": "explicit", "start_ns": 36 * MS, "duration_ns": 36 * MS}
    seen = {"samples": samples(0, 6, 2), "events": [stall | {"stack": 1}]}
    trace = timeline([*STEPS[:-1], ("step", 30 * MS, 46 * MS)], work, frames=FRAMES, **seen)

    summary = summary_of(baseline=timeline(STEPS), trace=trace)

    assert budget(summary) == {("cpu", 2): 6, ("compute", None): 4}


def test_a_stall_that_the_trace_did_not_see_is_told_and_hides_no_fault():
    marks = [("step", n * 100 * MS, ms * MS) for n, ms in enumerate([10, 10, 10, 2000])]

    summary = summary_of(
        baseline=timeline([STEPS[0], *marks]), trace=idling(samples=samples(0, 6, 2))
    )

    assert [finding["id"] for finding in summary["findings"]] == ["cpu-bound"]
    assert "median is 10 ms, and the slowest took 2 s" in summary["warnings"][0]


@pytest.mark.parametrize(("function", "cause"), [("run", "cpu"), ("compile_fx_inner", "compile")])
def test_replaying_a_compiled_graph_is_not_compiling(function, cause):
    inductor = f"{SITE}/torch/_inductor/compile_fx.py"
    frame = {"frame": 6, "caller": 2, "file": inductor, "function": function, "line": 1}
    work = [((10 * step + 6) * MS, 4 * MS) for step in range(4)]

    trace = timeline(STEPS, work, frames=[*FRAMES, frame], samples=samples(0, 6, 6))

    assert (cause, 2) in budget(summary_of(trace=trace))


@pytest.mark.parametrize(
    ("kernel", "advice"), [("cudnn_generated_sdpa_flash", "Turn cuDNN"), ("flash_fwd", "Vectorise")]
)
def test_time_in_cudnns_attention_is_its_planning(kernel, advice):
    file, function = f"{SITE}/transformers/sdpa_attention.py", "sdpa_attention_forward"
    frame = {"frame": 6, "caller": 2, "file": file, "function": function, "line": 1}
    work = [((10 * step + 6) * MS, 4 * MS, {"name": kernel}) for step in range(4)]

    trace = timeline(STEPS, work, frames=[*FRAMES, frame], samples=samples(0, 6, 6))

    assert summary_of(trace=trace)["findings"][0]["advice"].startswith(advice)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 39 * MS), st.integers(1, 3 * MS)), min_size=1, max_size=12),
    st.integers(1, 30 * MS),
)
def test_each_cut_adds_up_to_the_step(work, untraced_ns):
    streams = [(*kernel, {"stream": stream}) for stream, kernel in enumerate(sorted(work))]

    summary = summary_of(
        baseline=timeline([STEPS[0], ("step", 0, untraced_ns)]),
        trace=timeline(STEPS, streams, frames=FRAMES, samples=samples(0, 7, 2)),
    )

    for cut in ("budget", "budget_by_phase"):
        assert sum(row["ns"] for row in summary[cut]) == summary["steps"]["mean_ns"]
        assert all(row["ns"] > 0 for row in summary[cut])
