"""Modules, FLOPs, memory and ranks of programs in the real PyTorch, on a CPU."""

import json
import textwrap
from pathlib import Path

import pytest

from gpulab import open_session
from tests.support.forking import workload_python
from tests.support.sessions import invoke

pytestmark = pytest.mark.linux

MODEL = """
import collections, time, torch
from torch import nn
table = torch.zeros(3_000_000)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(3))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
model = Net()
optimizer = torch.optim.Adam(model.parameters())
def train(rows=2048):
    y = model(torch.ones(rows, 256))
    optimizer.zero_grad()
    y.sum().backward()
    optimizer.step()
    return y
"""
WEIGHT_BYTES, LAYER_BYTES = 3 * 257 * 256 * 4, 2048 * 256 * 4


@pytest.fixture
def profiled(tmp_path):
    """Gives the summary, with the exit status and a way to read a place's code."""

    def profiled(source, *flags, command="python train.py", passes="baseline,torch"):
        lines = (MODEL + textwrap.dedent(source)).split("\n")
        (tmp_path / "train.py").write_text("\n".join(lines))
        usual = ["--host=local", f"--python={workload_python()}", "--steps=12", "--out=out"]
        done = invoke(
            "profile",
            f"--command={command}",
            *[f"--passes={passes}"] * bool(passes),
            "--json",
            *usual,
            *flags,
            cwd=tmp_path,
        )
        assert '"findings"' in done.stdout, done.stderr
        summary = json.loads(done.stdout)
        return summary | {
            "status": done.returncode,
            "code": lambda at: lines[at["line"] - 1].strip(),
        }

    return profiled


def test_the_peak_is_split_by_category_and_line_and_a_full_buffer_is_no_leak(profiled):
    summary = profiled("""
        latest = collections.deque(maxlen=6)
        while True:
            latest.append(train().detach()[:128].clone())
    """)

    memory = summary["memory"]
    assert memory["by_category"]["parameters"] == WEIGHT_BYTES
    assert memory["by_category"]["optimizer_state"] == pytest.approx(2 * WEIGHT_BYTES, abs=100)
    assert 4 * LAYER_BYTES <= memory["by_category"]["activations"] <= 6 * LAYER_BYTES
    largest = memory["by_line"][1]
    assert (summary["code"](largest), largest["total_bytes"]) == (
        "table = torch.zeros(3_000_000)",
        12e6,
    )
    assert summary["flops"]["per_step"] == (3 + 5) * 2 * 2048 * 256 * 256
    assert summary["throughput"]["samples_per_step"] == 2048
    tree = {row["name"]: row for row in summary["operators"]["by_module"]}
    assert tree["layers.*.0"]["instances"] == 3 and tree["layers.*.0"]["backward_ns"] > 0
    assert "memory-leak" not in [finding["id"] for finding in summary["findings"]]
    ends = "SELECT max(start_ns + duration_ns) AS ns FROM ranges WHERE name LIKE ?"
    session = open_session(summary["session"])
    (update,), (step,) = (session.query(ends, name) for name in ("Optimizer.step%", "auto step"))
    assert update["ns"] - step["ns"] < 50e6, "the last update has the time of saving the trace"


def test_a_leak_is_named_at_its_line(profiled):
    summary = profiled(
        """
        kept = []
        while True:
            y = train()
            kept.append(y.detach() * 2)
    """,
        "--samples-per-step=7",
    )

    (leak,) = (finding for finding in summary["findings"] if finding["id"] == "memory-leak")
    assert summary["code"](leak["source"]) == "kept.append(y.detach() * 2)"
    # On a CPU the rate is that of the whole heap, which other things move too.
    assert leak["most_saved_bytes"] == pytest.approx(LAYER_BYTES, rel=0.2)
    assert "will be full at about step" in leak["evidence"]
    assert summary["throughput"]["samples_per_step"] == 7


@pytest.mark.parametrize(
    ("keeping", "each_step"),
    [
        ("kept = torch.cat([kept, y.detach()[:256]])", 256 * 256 * 4),
        ("every_second += [y.detach().clone()] * (step % 2)", 512 * 256 * 4 // 2),
        ("latest.append(y.detach().clone())", None),
        ("kept = torch.cat([kept, y.detach()[:64]]) if step % 25 else kept[:0].clone()", None),
    ],
    ids=["by concatenation", "every second step", "a long buffer", "a cache that is reset"],
)
def test_only_growth_that_never_levels_off_is_a_leak(profiled, keeping, each_step):
    summary = profiled(f"""
        kept, every_second, latest = torch.zeros(0, 256), [], collections.deque(maxlen=20)
        for step in range(10**6):
            y = train(512)
            {keeping}
    """)

    leaks = [f["most_saved_bytes"] for f in summary["findings"] if f["id"] == "memory-leak"]
    assert leaks == ([pytest.approx(each_step, rel=0.15)] if each_step else [])


@pytest.mark.parametrize("steps", [0, 9])
def test_a_program_that_runs_out_of_memory_fails_with_a_report(profiled, steps):
    summary = profiled(f"""
        for _ in range({steps}):
            train()
        distances = torch.empty(10**7, 10**7)
    """)

    finding = summary["findings"][0]
    assert (summary["status"], summary["ok"], finding["id"]) == (1, False, "out-of-memory")
    assert summary["code"](finding["source"]).startswith("distances =")
    assert summary["memory"]["by_category"]["parameters"] == WEIGHT_BYTES
    assert "ran out of memory" in (Path(summary["session"]) / "report.html").read_text()


def test_a_failure_that_is_caught_is_no_finding_and_a_loader_gives_the_tokens(profiled):
    summary = profiled("""
        words = [{"mask": torch.ones(3), "input_ids": torch.ones(16, dtype=int)}] * 999
        for number, batch in enumerate(torch.utils.data.DataLoader(words, batch_size=4)):
            try:
                torch.empty(10**7, 10**7)
            except RuntimeError:
                pass
            if number % 2:
                train(8)
    """)

    assert not summary["memory"]["has_run_out"]
    assert [summary["throughput"][f"{unit}_per_step"] for unit in ("samples", "tokens")] == [8, 128]


def test_accumulated_batches_count_as_samples_and_a_call_for_a_metric_does_not(profiled):
    summary = profiled(
        """
        while True:
            model(torch.ones(8, 256)).sum().backward()
            train(8)
            accuracy = model(torch.ones(8, 256)).mean()
        """,
        passes="baseline",
    )

    assert summary["throughput"]["samples_per_step"] == 16


@pytest.mark.parametrize(
    ("first", "batches", "counts"),
    [
        ("nn.Embedding(2, 8)", "[torch.ones(16, 4, dtype=int)] * 99", [None, 64]),
        ("nn.Identity()", "[torch.ones(16, 4, 8)] * 99", [None, 64]),
        ("nn.Embedding(2, 8)", "padded(torch.ones(999, 16, dtype=int))", [4, 64]),
        ("nn.Identity()", "padded(torch.ones(999, 16, 8))", [4, None]),
        ("nn.Flatten(2)", "[torch.ones(4, 3, 2, 4)] * 99", [4, None]),
    ],
    ids=["tokens", "features", "loaded tokens", "loaded features", "images"],
)
def test_the_length_of_a_sequence_that_comes_first_is_not_taken_for_the_samples(
    profiled, first, batches, counts
):
    summary = profiled(
        f"""
        def padded(rows):
            return torch.utils.data.DataLoader(rows, 4, collate_fn=nn.utils.rnn.pad_sequence)
        reader = nn.Sequential({first}, nn.LSTM(8, 8))
        update = torch.optim.SGD(reader.parameters())
        for batch in {batches}:
            reader(batch)[0].sum().backward()
            update.step()
        """,
        passes="baseline",
    )

    assert [summary["throughput"][f"{unit}_per_step"] for unit in ("samples", "tokens")] == counts


def test_a_program_with_a_profiler_of_its_own_is_told_where_that_starts(profiled):
    summary = profiled(
        """
        with torch.profiler.profile():
            while True:
                train(512)
        """,
        passes="",
    )

    line = MODEL.count("\n") + 2
    assert f"profiler of its own at train.py:{line}" in summary["passes"]["torch"]["problem"]
    assert any(f"train.py:{line}" in warning for warning in summary["warnings"])


def test_of_two_gloo_ranks_the_one_that_sleeps_is_named(profiled):
    summary = profiled(
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        while True:
            time.sleep(0.1 * torch.distributed.get_rank())
            train(8)
        """,
        "--env=GLOO_SOCKET_IFNAME=lo",
        command="torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train.py",
        passes="baseline,sample,torch",
    )

    finding = summary["findings"][0]
    assert (finding["id"], finding["evidence"][:6]) == ("slow-rank", "Rank 1")
    assert summary["code"](finding["source"]).startswith("time.sleep(")
    assert [(row["kind"], row["bytes"]) for row in summary["collectives"]] == [
        ("all-reduce", WEIGHT_BYTES)
    ]
