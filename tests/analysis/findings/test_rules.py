"""Each finding's bound, and when it must keep quiet. test_planted_faults.py has real sessions."""

from types import SimpleNamespace

import pytest

from gpulab.analysis.findings.case import RULES, Finding, rule
from gpulab.report.verdict import verdict
from gpulab.session.manifest import Gpu, HostFacts, Manifest, Workload
from playbooks.hardware_options import other_hardware
from playbooks.trials import advice
from tests.support.made_up import summary_of, timeline, together

US, MS, GB = 10**3, 10**6, 10**9
STEP = [("step", 0, 10 * MS)]
THREE_STEPS = [("warmup", -2, 1), *(("step", n * 10 * MS, 10 * MS) for n in range(3))]
BATCH = {"direction": "HtoD", "bytes": 10**6, "host_memory": "pinned"}
H100 = {"multiprocessors": 132, "capability": "9.0"}


def savings(summary):
    """Milliseconds by ID, in order of rank."""
    return [(f["id"], round(f["most_saved_ns"] / MS, 2)) for f in summary["findings"]]


def grid(blocks, **more):
    return {"grid_x": blocks, "grid_y": 1, "grid_z": 1, **more}


def manifest_on(gpu_name, **lab):
    gpus = [Gpu(uuid="GPU-1", name=gpu_name, driver="580", memory_bytes=None)]
    host = HostFacts.model_construct(gpus=gpus)
    return Manifest(workload=Workload(command="test"), host=host, lab=lab or None)


@pytest.mark.parametrize(
    ("spacing", "launch", "found"),
    [
        (100 * US, {}, [("launch-bound", 9.7)]),
        (3 * US, {}, []),
        (100 * US, {"launched": 0}, []),
    ],
    ids=["many short gaps", "one long wait", "queued long before"],
)
def test_launch_bound_needs_short_gaps_before_late_launches(spacing, launch, found):
    kernels = [(n * spacing, 2 * US, launch) for n in range(100)]

    assert savings(summary_of(trace=timeline(STEP, kernels))) == found


def test_gaps_that_tracing_stretched_are_not_promised():
    kernels = [(n * 100 * US, 20 * US) for n in range(100)]

    summary = summary_of(baseline=timeline([("step", 0, 6 * MS)]), trace=timeline(STEP, kernels))

    assert savings(summary) == [("launch-bound", 3.96)]


def test_a_sync_is_blamed_for_no_more_than_it_waited_and_launches_for_the_rest():
    kernels = [(0, 3 * MS), *((3 * MS + n * 100 * US, 10 * US) for n in range(1, 61))]
    sync = {"kind": "sync", "api": "cuStreamSynchronize", "start_ns": MS, "duration_ns": 2 * MS}
    watchdog = sync | {"thread": 2, "start_ns": 0, "duration_ns": 3 * MS}

    summary = summary_of(trace=timeline(STEP, kernels, calls=[sync, watchdog]))

    assert savings(summary) == [("launch-bound", 3.41), ("blocking-sync", 2.0)]


def starved(waits_ms, **tables):
    begins = [round((10 * n + wait) * MS) for n, wait in enumerate(waits_ms)]
    uploads = [(begin - 1, 1, BATCH) for begin in begins]
    kernels = [(begin, 10 * MS - begin % (10 * MS)) for begin in begins]
    return timeline(THREE_STEPS, [*uploads, *kernels], **tables)


def test_a_lab_whose_cpus_are_full_is_told_of_a_larger_machine():
    load = [{"start_ns": 5 * MS, "cpus": 4, "busy_cpus": 3.9}]
    load += [{"start_ns": -5 * MS, "cpus": 4, "busy_cpus": 1}]
    manifest = manifest_on("NVIDIA L4", gpu="l4", machine_type="g2-standard-4")

    summary = summary_of(
        hardware=other_hardware(manifest), lab=manifest.lab, trace=starved([6] * 3, cpu_load=load)
    )

    assert savings(summary) == [("input-starved", 6)]
    assert "the lab's CPUs are full: 3.9 of its 4" in summary["findings"][0]["evidence"]
    assert "if it has none, and otherwise move to g2-standard-8," in verdict(summary).detail


def test_a_new_rule_needs_no_other_edit_to_be_reported_and_tried(monkeypatch):
    monkeypatch.setitem(RULES, "made-up", None)
    rule("made-up", needs=["kernels"], tries=["dtype=half"])(
        lambda case: Finding("Made up", "", "Halve it.", MS)
    )

    summary = summary_of(trace=timeline(STEP, [(0, 10 * MS)]))

    assert verdict(summary) == ("Made up.", "That costs up to 1 ms (10% of a step). Halve it.")
    session = SimpleNamespace(summary=summary, manifest=Manifest(workload=Workload(model="mnist")))
    assert advice.trials(session, {}) == {("dtype", "bf16"): ["made-up"]}


def test_one_late_batch_is_not_starvation():
    assert savings(summary_of(trace=starved([9, 0.01, 0.01]))) == []


def test_a_profilers_stall_is_not_blamed_on_the_loader():
    flushes = [{"start_ns": n * 10 * MS, "duration_ns": 4 * MS} for n in range(3)]

    summary = summary_of(nsys=starved([6] * 3, overheads=flushes))

    assert savings(summary) == [("profiler-stalls", 4), ("input-starved", 2)]


@pytest.mark.parametrize(("between", "found"), [(0, [("input-starved", 9)]), (9 * MS, [])])
def test_a_pause_between_steps_is_starvation_if_the_gpu_idles_in_it(between, found):
    marks = [("warmup", -2, 1), *(("step", n * 13 * MS, 4 * MS) for n in range(3))]
    kernels = [(n * 13 * MS, 4 * MS) for n in range(3)]
    kernels += [(n * 13 * MS + 4 * MS + 1, between) for n in range(2)]

    assert savings(summary_of(trace=timeline(marks, kernels))) == found


@pytest.mark.parametrize(
    ("launched_ms", "tables", "found"),
    [
        (7, {}, [("cpu-bound", 5)]),
        (3, {}, []),
        (7, {"losses": [{"reason": "dropped", "count": 1}]}, []),
    ],
    ids=["launched late", "held up on the GPU", "records lost"],
)
def test_a_long_gap_is_the_cpus_until_the_next_launch(launched_ms, tables, found):
    kernels = [(n * 10 * MS, 2 * MS) for n in range(3)]
    kernels += [
        ((n * 10 + 7) * MS, 3 * MS, {"launched": (n * 10 + launched_ms) * MS}) for n in range(3)
    ]

    assert savings(summary_of(trace=timeline(THREE_STEPS, kernels, **tables))) == found


@pytest.mark.parametrize(("kernel_ms", "found"), [(1, [("copy-bound", 9)]), (9, [])])
def test_pinned_copies_are_a_fault_if_little_runs_beside_them(kernel_ms, found):
    work = [(0, 10 * MS, BATCH), (0, kernel_ms * MS, {"stream": 2})]

    assert savings(summary_of(nsys=timeline(work=work))) == found


def test_a_saving_is_a_share_of_the_gpus_time_where_steps_end_before_it():
    kernel = (0, 32 * MS, {"name": "void cudnn::detail::dgrad_engine<float, 512, 6>(int)"})

    summary = summary_of(torch=timeline(STEP, [kernel]))

    assert savings(summary) == [("tensor-cores-unused", 30)]
    assert "94% of a step" in verdict(summary).detail


def test_a_small_finding_does_not_hide_an_idle_gpu():
    summary = summary_of(trace=timeline(STEP, [(0, 320 * US, {"name": "ampere_sgemm"})]))

    assert savings(summary) == [("tensor-cores-unused", 0.3)]
    assert verdict(summary).headline.startswith("The GPU idles for 97% of a step")


def test_kernels_that_only_look_guilty_are_left_alone():
    names = ["cutlass_80_tensorop_s1688gemm_tf32", "softmax_warp_forward", "nll_loss", "h884gemm"]
    kernels = [(n * MS, MS, grid(500, name=name)) for n, name in enumerate(names)]
    kernels += [(0, 4 * MS, grid(4, name="small_beside_others", stream=2))]
    kernels += [(4 * MS, 6 * MS, grid(500, name="maxwell_sgemm_128x64_nn"))]

    summary = summary_of(trace=timeline(STEP, kernels, devices=[H100 | {"capability": "6.0"}]))

    assert savings(summary) == []


def test_counters_rank_kernels_by_their_real_time():
    shapes = [grid(900, name="latent"), grid(900, name="streaming"), grid(900, name="tuned")]
    shapes += [grid(4, name="small")]
    real = [(0, 2 * MS), (2 * MS, 4 * MS), (6 * MS, 2 * MS), (8 * MS, 2 * MS)]
    columns = ("correlation", "compute_percent", "memory_percent", "occupancy_percent")
    counters = [(0, 20, 10, 12), (1, 10, 90, 80), (2, 90, 40, 12), (3, 1, 1, 6)]
    estimates = [(0, "TheoreticalOccupancy", 55), (3, "LaunchConfiguration", 75)]
    estimates += [(1, "UncoalescedGlobalAccess", 74)]
    ncu = timeline(
        work=[(None, 1, shape) for shape in shapes],
        counters=[dict(zip(columns, row, strict=True)) for row in counters],
        rules=[
            {"correlation": n, "rule": rule, "speedup_kind": "global", "speedup_percent": percent}
            for n, rule, percent in estimates
        ],
    )
    kernels = [(*span, shape) for span, shape in zip(real, shapes, strict=True)]

    summary = summary_of(trace=timeline(STEP, kernels, devices=[H100]), ncu=ncu)

    assert savings(summary) == [("memory-bound", 3.6), ("small-grids", 1.5), ("low-occupancy", 1.1)]
    assert summary["findings"][0]["advice"].startswith("Have neighbouring threads")


def test_waiting_for_a_slow_rank_is_not_counted_as_communication():
    def rank(number, computing):
        all_reduce = {"device": number, "name": "void vllm::cross_device_reduce_1stage<half, 4>()"}
        work = [
            (0, computing, {"device": number}),
            (computing - MS, 11 * MS - computing, all_reduce),
        ]
        return timeline(STEP, work, process=number)

    summary = summary_of(torch=together(rank(0, 5 * MS), rank(1, 8 * MS), rank(2, 5 * MS)))

    assert savings(summary) == [("slow-rank", 3), ("exposed-communication", 2)]
    assert summary["findings"][0]["evidence"].startswith("GPU 1 comes last")


def test_two_recordings_of_one_rank_do_not_wait_for_each_other():
    def recording(process, start, collective):
        work = [(start, collective, {"name": "ncclDevKernel_AllReduce"})]
        return timeline([("step", start, 10 * MS)], work, process=process, rank=0)

    summary = summary_of(torch=together(recording(0, 0, 2 * MS), recording(1, 20 * MS, 8 * MS)))

    assert savings(summary) == [("exposed-communication", 5)]


def sampled(busy_ns, used_gb, throttled_by):
    sample = {"uuid": "GPU-1", "memory_used_bytes": used_gb * GB, "memory_total_bytes": 80 * GB}
    sample |= {"sm_clock_mhz": 1500, "sm_clock_max_mhz": 2000, "throttled_by": throttled_by}
    telemetry = [sample | {"start_ns": n * MS} for n in range(5)]
    return summary_of(
        hardware=other_hardware(manifest_on("NVIDIA H100 80GB HBM3")),
        trace=timeline(STEP, [(0, busy_ns)], telemetry=telemetry),
    )


def test_a_hot_and_full_gpu():
    summary = sampled(8 * MS, 78, "sw_thermal_slowdown")

    assert savings(summary) == [("throttled", 2), ("memory-nearly-full", 0)]


def test_a_slice_must_hold_both_the_memory_and_the_work():
    (finding,) = sampled(2 * MS, 5, "applications_clocks_setting")["findings"]

    assert finding["title"] == "This would fit a 2g.20gb MIG slice"


@pytest.mark.parametrize(
    ("gpu", "machine", "count", "larger"),
    [
        ("t4", "n1-highmem-2", 1, "n1-standard-4"),
        ("l4", "g2-standard-8", 1, "g2-standard-16"),
        ("l4", "g2-standard-32", 1, "g2-standard-48"),
        ("a100-40gb", "a2-highgpu-1g", 1, "a2-highgpu-2g"),
        ("h100", "a3-highgpu-8g", 8, None),
        ("retired", "n0", 1, None),
    ],
)
def test_the_larger_machine(gpu, machine, count, larger):
    manifest = manifest_on("", gpu=gpu, machine_type=machine, gpu_count=count)

    words = other_hardware(manifest).larger_machine

    assert (words and words.split(",")[0]) == larger


@pytest.mark.parametrize(
    ("gpu", "smallest"),
    [("NVIDIA A100-SXM4-40GB", "1g.5gb"), ("NVIDIA H200", "1g.18gb"), ("NVIDIA H100 NVL", None)],
)
def test_slices_follow_the_drivers_name_for_the_gpu(gpu, smallest):
    slices = other_hardware(manifest_on(gpu)).slices

    assert (slices[-1].name if slices else None) == smallest
