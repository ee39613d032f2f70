"""The benchmarks of a tracer that is left on. Their contender answers with given times."""

import numpy as np
import pytest

from benchmarks import production, suite
from benchmarks.tracing import Bench
from benchmarks.turns import Contender, ratio
from gpulab.errors import GpulabError
from tests.support import native

CONTENDER = """
    import json
    requests, answers = open(sys.argv[-2]), open(sys.argv[-1], "w")
    kept, turn, request = [], 0, "go"
    own_speed = 1000 + 10 * (os.getpid() % 50)
    cuda.init()
    while request != "stop":
        if request.startswith("load"):
            os.environ.update(json.loads(request[5:]))
            {load}
        else:
            turn += 1
            is_traced = "CUDA_INJECTION64_PATH" in os.environ
            cuda.launch("work", 1_000_000); cuda.sync()
            {more}
            print(own_speed * ({time}), file=answers, flush=True)
        request = requests.readline().strip()
"""


@pytest.fixture
def run(plain_build, tmp_path, monkeypatch):
    for name, value in {"SHORT_PERIODS": 2, "FIRST": 0, "AGEING": 0.2, "LAST": 0}.items():
        monkeypatch.setattr(production, name, value)

    def run(benchmark, time="100", load="cuda.init()", more=""):
        program = native.python_program(CONTENDER.format(time=time, load=load, more=more))
        bench = Bench("", str(plain_build.tracer), 1, tmp_path, lambda _: None, round_seconds=0.5)
        return benchmark(bench, Contender(program, plain_build.gpu_variables))

    return run


@pytest.mark.linux
def test_each_process_is_its_own_control(run):
    assert run(production.asleep, "100 + is_traced") == {"intervals": {"asleep": [1.01] * 3}}


@pytest.mark.linux
def test_continuous_mode_costs_at_least_what_it_does_between_windows(run):
    assert run(production.continuous, "100 + 2 * is_traced") == {
        "intervals": {"between windows": [1.02] * 3, "in all": [1.02] * 3},
        "ms_lost_to_a_window": 0,
    }


@pytest.mark.linux
@pytest.mark.parametrize(
    ("load", "message"),
    [
        ("cuda.push('loaded by NVTX alone')", "worked in 0 of 4"),
        ("os.environ['GPULAB_EVERY'] = '1ms'; cuda.init()", "The tracer failed"),
    ],
)
def test_a_tracer_that_does_not_work_gets_no_figure(run, load, message):
    with pytest.raises(GpulabError, match=message):
        run(production.asleep, load=load)


def test_a_window_costs_all_that_its_period_loses():
    """Turns take 10 ms. Attaching stalls one for 50 ms, and those in a window take 12."""
    times, ends = [], [0.3]
    while ends[-1] < 9:
        phase = ends[-1] % production.SHORT_PERIOD_SECONDS
        times.append(60 if phase < 0.01 else 12 if phase < 0.25 else 10)
        ends.append(ends[-1] + times[-1] / 1000)

    lost = production.lost_in_each_period(times, ends[1:])

    assert lost == pytest.approx([0.082] * 5, abs=0.003)
    assert production.in_all([1, 1.01, 1.02], [0.1] * 5) == [1.0102, 1.0202, 1.0302]


@pytest.mark.linux
def test_a_contender_that_slows_down_and_leaks_is_found_out(run):
    leak = "kept.append(b'x' * 2_000_000 * is_traced * (turn < 6))"

    def endurance(bench, plain):
        return production.endurance(bench, {"work": plain})["work"]

    result = run(endurance, "100 + 10 * (turn > 2) * is_traced", more=leak)

    assert result["intervals"]["full trace"] == [1.1] * 3
    assert result["growth_in_mb"]["untraced"] < 1 < 3.5 < result["growth_in_mb"]["continuous"]


def test_the_interval_holds_the_true_ratio_95_times_in_100():
    chance = np.random.default_rng(0)

    def figures():
        speeds = {"untraced": 1, "gpulab": 1.02, "another": 1.5}
        return {name: speed * chance.lognormal(0, 0.003, 4) for name, speed in speeds.items()}

    found = [ratio(figures(), "gpulab", "untraced") for _ in range(1000)]

    assert 930 < sum(low < 1.02 < high for low, _, high in found) < 970
    assert max(high - low for low, _, high in found) < 0.02


def test_a_printed_range_says_what_it_is(capsys):
    result = {"ratios": {"nsys": [1, 2, 3]}, "training": {"intervals": {"gpulab": [4, 5, 6]}}}

    suite.print_results({"gpu": None, "benchmarks": {"name": result}})

    assert " ".join(capsys.readouterr().out.split()).endswith(
        "nsys 2.000x (quartiles 1.000 to 3.000) "
        "training gpulab 5.000x (95% interval 4.000 to 6.000)"
    )
