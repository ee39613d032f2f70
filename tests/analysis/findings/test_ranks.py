"""Why a rank is late, and the advice for each kind of collective."""

import pytest

from tests.support.kineto import ALL_REDUCE, MS, analysed, event, found, launch, loop, write

BACKWARD = "layer_backward"


def of_ranks(folder, *ranks):
    for number, events in enumerate(ranks):
        write(folder / f"rank{number}.json", events, rank=number)
    return analysed(folder)


def working(number, kernels):
    waits = 9000 - sum(us for _, us in kernels)
    return loop(kernels=[*kernels, (ALL_REDUCE, waits)], pid=500 + number)


def late(delays_us, uploads=False):
    """Rank 1, which launches each step's work after a delay, and waits that much less."""
    events = []
    for step, delay in enumerate(delays_us):
        began, number = step * 10_000, 10 * step + 1
        events.append(event("user_annotation", f"ProfilerStep#{step}", began, 10_000, 501))
        if uploads:
            events.append(
                event("user_annotation", "enumerate(DataLoader)#__next__", began + 1, delay, 501)
            )
        began += delay + 10
        events += launch("a", began, began + 90, 1000, number, 501)
        events += launch("b", began + 6, began + 1090, 1000, number + 1, 501)
        events += launch(ALL_REDUCE, began + 12, began + 2090, 7000 - delay, number + 2, 501)
    return events


USUAL = [("a", 1000), ("b", 1000)]


@pytest.mark.parametrize(
    ("slow", "advice"),
    [
        (working(1, USUAL * 2), "Give rank 1 no more work"),
        (working(1, [("a", 2000), ("b", 2000)]), "Check the clocks"),
        (late([5000] * 4, uploads=True), "Speed up the loader of rank 1"),
        (late([5000] * 4), "Look at what the CPU of rank 1 does"),
        (late([6000, 0, 0, 0]), "Look at what rank 1 does before the first"),
    ],
    ids=["more work", "clocks", "loader", "late in every step", "late once"],
)
def test_a_slow_rank_has_its_reason(tmp_path, slow, advice):
    finding = found(of_ranks(tmp_path, working(0, USUAL), slow))["slow-rank"]

    assert finding["advice"].startswith(advice)


def communicating(call, kernel, work=BACKWARD):
    described = {"Collective name": call, "In msg nelems": 250, "Out msg nelems": 1000}
    events = loop(kernels=[(work, 4000), (kernel, 5000)])
    for began in range(0, 40_000, 10_000):
        events.append(
            event("cpu_op", "record_param_comms", began + 15, 8, dtype="Float", **described)
        )
    return analysed(events)


@pytest.mark.parametrize(
    ("call", "kernel", "kind", "advice"),
    [
        ("allreduce", ALL_REDUCE, "all-reduce", "no_sync()"),
        ("all_to_allv", "ncclDevKernel_SendRecv", "all-to-all", "experts"),
        ("_allgather_base", "ncclDevKernel_AllGather", "all-gather", "FSDP"),
    ],
)
def test_advice_fits_the_collective(call, kernel, kind, advice):
    summary = communicating(call, kernel)

    times = {"count": 1, "ns": 5 * MS, "exposed_ns": 5 * MS}
    assert summary["collectives"] == [
        {"kind": kind, **times, "bytes": 4000, "bytes_per_second": 8e5}
    ]
    said = found(summary)["exposed-communication"]["advice"]
    assert advice in said and ("no_sync" in said) == (kind == "all-reduce")


def test_inference_is_not_told_about_gradients():
    finding = found(communicating("allreduce", ALL_REDUCE, "gemm"))["exposed-communication"]

    assert "no_sync" not in finding["advice"]


def test_training_in_fp16_is_told_to_scale_its_loss(shared_data):
    summary = analysed(shared_data / "kineto/v100-resnet50-2021.json.gz")

    assert "GradScaler" in found(summary)["tensor-cores-unused"]["advice"]
