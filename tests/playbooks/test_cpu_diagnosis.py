"""Slow programs in the real PyTorch and JAX, on a CPU, with nothing stood in for."""

import textwrap
from pathlib import Path

import pytest

from gpulab import open_session
from playbooks import flags
from playbooks.profile import profile
from tests.programs import location
from tests.support.forking import workload_python
from tests.support.sessions import column

pytestmark = pytest.mark.linux

TRAINING = """
import gc, time, torch
torch.set_num_threads(1)
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def train(x):
    model(x).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    """Gives the summary, and the text of the line that its first finding names."""
    monkeypatch.chdir(tmp_path)

    def diagnose(source, start=TRAINING, python=None, steps="10", passes="baseline,sample"):
        Path("train.py").write_text(text := start + textwrap.dedent(source))
        workload = flags.workload(None, "python train.py", python or workload_python())
        flags.add_steps(workload, steps=steps)
        flags.add_project(workload, None, None, (), (), ())
        summary = profile(workload, flags.plan("local", None, passes), "out")
        for cut in ("budget", "budget_by_phase"):
            assert sum(row["ns"] for row in summary[cut]) == summary["steps"]["mean_ns"]
        line = summary["findings"][0]["source"]
        assert line["file"].endswith("train.py")
        return summary, text.split("\n")[line["line"] - 1].strip()

    return diagnose


def test_a_slow_loader_is_named_at_its_workers_line(diagnose):
    summary, line = diagnose("""
        class Remote(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    time.sleep(0.1)
                    yield torch.ones(8)
        for x in torch.utils.data.DataLoader(Remote(), num_workers=1):
            train(x)
    """)

    assert (summary["findings"][0]["id"], line) == ("input-starved", "time.sleep(0.1)")
    assert max(summary["budget_by_phase"], key=lambda row: row["ns"])["phase"] == "data"
    assert "CPU time" in Path("out/report.html").read_text()


@pytest.mark.parametrize("is_iterable", [True, False])
def test_advice_for_workers_says_how_they_could_change_the_samples(diagnose, is_iterable):
    summary, _ = diagnose(f"""
        class Rows:
            def __len__(self):
                return 1000
            def __getitem__(self, index):
                time.sleep(0.05)
                return torch.ones(8)
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(Rows())
        for x in torch.utils.data.DataLoader(Stream() if {is_iterable} else Rows()):
            train(x)
    """)

    advice = summary["findings"][0]["advice"]
    assert "num_workers" in advice and "its own copy of the dataset" in advice
    assert ("The dataset is an `IterableDataset`" in advice) == is_iterable
    assert ("get_worker_info" in advice) == is_iterable


def test_a_loader_that_is_started_again_in_each_step_is_not_given_workers(diagnose):
    summary, line = diagnose("""
        loader = torch.utils.data.DataLoader(torch.ones(1_000_000, 8), shuffle=True)
        while True:
            train(next(iter(loader)))
    """)

    assert line == "train(next(iter(loader)))"
    assert summary["findings"][0]["advice"].startswith("Make the loader's iterator once")


def test_operators_outside_a_module_are_computing_and_other_code_in_c_is_not(diagnose):
    source = """
        import zlib
        w, noise = torch.randn(900, 900), torch.randint(256, (300_000,)).byte().numpy().tobytes()
        while True:
            product = w @ w @ w
            zlib.compress(noise * 3)
            train(torch.ones(8))
    """

    summary, _ = diagnose(source, passes="baseline,sample,torch")

    computing = [row["source"] for row in summary["budget"] if row["cause"] == "compute"]
    # On a busy machine, the wait for a core rightly ranks above it.
    (slow,) = (finding["source"] for finding in summary["findings"] if finding["id"] == "cpu-bound")
    lines = Path("train.py").read_text().split("\n")
    assert lines[slow["line"] - 1].strip() == "zlib.compress(noise * 3)"
    assert computing[0]["line"] == slow["line"] - 1


def test_a_rare_stall_counts_by_its_average_and_evaluation_is_not_taken_for_steps(diagnose):
    summary, line = diagnose("""
        for _ in range(100):
            model(torch.ones(8))
        for step in range(1000):
            train(torch.ones(8))
            if step % 5 == 0:
                gc.collect()
    """)

    first = summary["findings"][0]
    assert (first["id"], line) == ("garbage-collection", "gc.collect()")
    assert "2 of the 10 steps" in first["evidence"]
    assert summary["steps"]["found_by"].startswith("optimizer steps")


def test_recompiles_and_a_graph_break_in_a_loop_have_their_reasons(diagnose):
    summary, line = diagnose(
        """
        torch._dynamo.config.recompile_limit = 100
        double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
        @torch.compile(backend="eager")
        def broken(x):
            for _ in range(2):
                print(end="", flush=True)
            return x + 1
        for rows in range(2, 100):
            train(broken(torch.ones(8)) + double(torch.ones(rows, 8)))
        """,
        steps="5",
    )

    first = summary["findings"][0]
    assert (first["id"], line[:13]) == ("recompiles", "train(broken(")
    assert "size mismatch at index 0" in first["evidence"]
    sql = "SELECT function FROM sample.events JOIN sample.frames ON frame = stack WHERE kind = ?"
    assert set(column(open_session("out"), sql, "graph break")) == {"broken"}


def test_a_jax_program_has_its_steps_found_and_its_recompiles_named(diagnose):
    summary, line = diagnose(
        """
        import jax, jax.numpy as jnp
        evaluate = jax.jit(lambda w, x: (x @ w).sum())
        step = jax.jit(lambda w, x: w - jax.grad(evaluate)(w, x))
        w = jnp.ones((8, 4))
        for _ in range(50):
            evaluate(w, jnp.ones((2, 8)))
        batches = [jnp.ones((rows, 8)) for rows in range(1, 20)]
        for x in batches:
            w = step(w, x)
        """,
        start="",
        python=str(location("jax") / "bin/python"),
    )

    first = summary["findings"][0]
    assert summary["steps"]["found_by"].startswith("gradient steps")
    assert (first["id"], line) == ("recompiles", "w = step(w, x)")
    assert ", 8] became float32[" in first["evidence"]
