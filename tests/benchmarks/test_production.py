"""The benchmarks of a tracer that is left on. Their contender answers with given times."""

import numpy as np
import pytest

from benchmarks import production, suite
from benchmarks.tracing import Bench
from benchmarks.turns import Contender, ratio
from gpulab.errors import GpulabError
from tests.support import native

CONTENDER = """
    requests, answers = open(sys.argv[-2]), open(sys.argv[-1], "w")
    is_traced, kept, turn = "CUDA_INJECTION64_PATH" in os.environ, [], 0
    {start}
    while not turn or requests.readline() == "go\\n":
        turn += 1
        cuda.push("step"); cuda.launch("work", 1_000_000); cuda.sync(); cuda.pop()
        {more}
        print({time}, file=answers, flush=True)
"""


@pytest.fixture
def run(plain_build, tmp_path):
    def run(benchmark, time="100", start="cuda.init()", more="", seconds=0.2, **settings):
        program = native.python_program(CONTENDER.format(time=time, start=start, more=more))
        bench = Bench("", str(plain_build.tracer), 3, tmp_path, lambda _: None)
        return benchmark(bench, Contender(program, plain_build.gpu_variables), seconds, **settings)

    return run


@pytest.mark.linux
def test_sets_of_processes_are_added_only_while_the_interval_is_too_wide(run):
    steady = run(production.asleep, "100 + is_traced")
    unsteady = run(production.asleep, "100 + os.getpid() % 50")

    assert steady == {"intervals": {"gpulab": [1.01] * 3}, "sets_of_processes": 1}
    assert unsteady["sets_of_processes"] == 3


@pytest.mark.linux
@pytest.mark.parametrize(
    ("trouble", "message"),
    [({"start": ""}, "did not load the tracer"), ({"GPULAB_EVERY": "1ms"}, "The tracer failed")],
)
def test_a_tracer_that_does_not_work_gets_no_figure(run, trouble, message):
    with pytest.raises(GpulabError, match=message):
        run(production.continuous, **trouble)


@pytest.mark.linux
@pytest.mark.parametrize(("delay", "is_traced"), [("", True), ("1h", False)])
def test_only_time_in_windows_counts_as_traced(run, delay, is_traced):
    window = {"GPULAB_DELAY": delay, "GPULAB_DURATION": "10m", "GPULAB_EVERY": "1h"}

    result = run(production.continuous, "1_000_000", **window)

    assert (result["share_of_time_traced"] > 0) == is_traced


@pytest.mark.linux
def test_a_contender_that_slows_down_and_leaks_is_found_out(run):
    leak = "kept.append(b'x' * 1_000_000 * is_traced)"

    result = run(production.endurance, "100 + 10 * turn * is_traced", more=leak, seconds=0)

    assert result["intervals"]["full trace"] == [round(170 / 120, 4)] * 3
    assert result["growth_in_mb"]["untraced"] < 1 < 4.5 < result["growth_in_mb"]["continuous"]


def test_the_interval_holds_the_true_ratio_though_each_set_meets_another_load():
    chance = np.random.default_rng(0)

    def one_set():
        load = chance.uniform(1, 2)
        speeds = {"untraced": 1, "gpulab": 1.02}
        return {name: load * speed * chance.lognormal(0, 0.01, 4) for name, speed in speeds.items()}

    found = [ratio([one_set() for _ in range(5)], "gpulab", "untraced") for _ in range(1000)]

    assert 930 < sum(low < 1.02 < high for low, _, high in found) < 970
    assert max(high - low for low, _, high in found) < 0.02


def test_a_printed_range_says_what_it_is(capsys):
    result = {"ratios": {"nsys": [1, 2, 3]}, "training": {"intervals": {"gpulab": [4, 5, 6]}}}

    suite.print_results({"gpu": None, "benchmarks": {"name": result}})

    assert " ".join(capsys.readouterr().out.split()).endswith(
        "nsys 2.000x (quartiles 1.000 to 3.000) "
        "training gpulab 5.000x (95% interval 4.000 to 6.000)"
    )
