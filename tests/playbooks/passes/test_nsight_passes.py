"""The nsys and ncu passes, on the real tools as far as they run without a GPU."""

import ctypes
import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gpulab import GpulabError, open_session
from gpulab.hosts.agent import Agent
from gpulab.hosts.local import LocalHost
from gpulab.readers.telemetry import read_telemetry
from gpulab.remote.machine import nvml
from gpulab.remote.runner import control, sampler
from gpulab.session.manifest import Manifest, Pass, Workload
from playbooks import flags
from playbooks.passes import PASSES, choice
from playbooks.passes.kind import Context, Tool
from playbooks.passes.ncu import NO_COLLECTIVES
from playbooks.passes.outcome import require_success
from playbooks.profile import profile
from playbooks.staging.program import Program
from playbooks.targets.setup_steps import Machine
from tests.support import nsight
from tests.support.machine import until
from tests.support.projects import contents, write
from tests.support.sessions import column, session_from
from tests.support.stories import story

pytestmark = pytest.mark.linux

HOT, WARM, COLD, COLLECTIVE = "_Z3hotIfEvPT_", "_Z4warmv", "_Z4coldv", "ncclDevKernel_AllReduce"
ENDLESS = f"""
import os, time, cuda
print("token:", os.environ.get("MY_TOKEN"))
if "GPULAB_TRACE_DIR" in os.environ:  # Nsight cannot attach to the stand-in driver
    cuda.init()
while True:
    cuda.push("step")
    for name, ns in ({HOT!r}, 900_000), ({WARM!r}, 99_000), ({COLD!r}, 10), ({COLLECTIVE!r}, 10**6):
        cuda.launch(name, ns)
    cuda.sync(); time.sleep(0.02)
    cuda.pop()
"""


@pytest.fixture(autouse=True)
def host(plain_build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in nsight.variables(plain_build, tmp_path / "calls").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("STANDIN_KERNELS", f"{HOT} {WARM} {COLD} {COLLECTIVE}")
    monkeypatch.setattr("playbooks.passes.kind.EXTRA_SECONDS", 1)
    Path("train.py").write_text(ENDLESS)


def run(passes=None, command="python3 train.py", secrets=(), **options):
    workload = flags.workload(None, command)
    flags.add_steps(workload, "5")
    workload.secrets = list(secrets)
    return profile(workload, flags.plan("local", None, passes, **options), "out")


def job_in(folder, script):
    job = {"runs": [{"argv": ["sh", "-c", script]}], "env": {}, "path_first": [], "gpus": []}
    return {"folder": str(folder), "job": job | {"timeout_seconds": 60}}


def calls():
    return Path("calls").read_text().splitlines()


@story
def default(record, host, monkeypatch, capsys):
    """A session with no --passes and a secret, on a host where DCGM is sampling."""
    monkeypatch.setenv("MY_TOKEN", "hf_abcdefgh12345678")
    monkeypatch.setenv("STANDIN_DCGM", "sampling")

    record.summary = run(secrets=["MY_TOKEN"], nsys_args="--cuda-flush-interval=100 -t nvtx,osrt")
    record.folder, record.told = Path("out").absolute(), capsys.readouterr().err
    record.calls = calls()


class TestADefaultSession:
    def test_it_runs_four_passes_without_a_problem(self, default):
        summary = default.summary
        problems = {name: outcome["problem"] for name, outcome in summary["passes"].items()}
        assert "no steps of a PyTorch program" in problems.pop("torch")
        assert problems == dict.fromkeys(["baseline", "trace", "nsys", "ncu"])
        assert (summary["steps"]["count"], summary["steps"]["kernels"]) == (5, 4)
        assert summary["warnings"] == []

    def test_it_says_how_often_the_workload_will_run(self, default):
        assert "will run up to 6 times" in default.told

    def test_a_first_report_is_ready_before_nsight_runs(self, default):
        told = default.told
        assert told.count("Writing the report: done") == 2
        assert told.index("The report is ready") < told.index("Running the nsys pass")

    def test_it_records_the_tools_versions(self, default):
        tools = Manifest.load(default.folder).tools
        assert tools == {"cuda": "12.8", "nsys": "2026.1.0", "ncu": "2026.1.0"}

    def test_nsys_gives_ranges_and_system_calls(self, default):
        session = open_session(default.folder)
        assert "step" in column(session, "SELECT name FROM nsys.ranges")
        assert "os" in column(session, "SELECT library FROM nsys.api_totals")

    def test_ncu_gives_counters_and_leaves_the_clocks_alone(self, default):
        session = open_session(default.folder)
        assert column(session, "SELECT count(compute_percent) FROM ncu.counters") == [2]
        assert "--clock-control=none" in session.manifest.passes["ncu"].argv

    def test_ncu_measures_the_costly_kernels_while_dcgm_is_paused(self, default):
        chosen = f"regex:^({HOT}|{WARM})$"
        assert "pausing DCGM, which holds" in (default.folder / "ncu/output.log").read_text()
        assert default.calls == [
            "ncu None None",
            "dcgmi profile --pause",
            "ncu None None",
            f"ncu {chosen} None",
            f"ncu {chosen} full",
            "dcgmi profile --resume",
        ]

    def test_every_pass_has_telemetry_and_the_cpus_load(self, default):
        session = open_session(default.folder)
        readings = "utilization_percent, memory_used_bytes, power_watts, sm_clock_mhz, throttled_by"
        for name in session.passes:
            assert column(session, f"SELECT DISTINCT ({readings}) FROM {name}.telemetry") == [
                (42, 5 << 30, None, 900, "sw_thermal_slowdown")
            ]
            assert 0 < column(session, f"SELECT max(busy_cpus / cpus) FROM {name}.cpu_load")[0] <= 1

    def test_it_keeps_nsights_reports_and_not_the_secret(self, default):
        files = contents(default.folder)
        assert default.summary["unsafe_to_share"] == []
        assert b"token: [secret]" in files["nsys/output.log"]
        assert {"ncu/survey.ncu-rep", "nsys/report.nsys-rep"} <= files.keys()
        assert not any(b"abcdefgh12345678" in data for data in files.values())


def test_the_real_nsys_stores_no_environment_argument_or_output(monkeypatch, tmp_path):
    monkeypatch.setenv("UNREMARKABLE", "planted-in-the-shell")
    script = """import os, sys, time; print("planted" + "-in-output", sys.argv); time.sleep(0.5)"""
    Path("train.py").write_text(script)
    other = ["sh", "-c", "sleep 600; : planted-in-other-arguments"]

    with subprocess.Popen(other, env={"A": "planted-in-another-process"}) as neighbour:
        run("nsys", "python3 train.py --password planted-in-arguments", nsys_args="-t nvtx,osrt")
        subprocess.run(["pkill", "-P", str(neighbour.pid)])

    export = [
        os.environ["STANDIN_NSYS"],
        "export",
        "-t",
        "sqlite",
        "-o",
        "export",
        "out/nsys/report.nsys-rep",
    ]
    subprocess.run(export, check=True)
    for path in (Path("export"), Path("out/nsys/report.nsys-rep")):
        assert b"python3" in path.read_bytes()
        assert re.findall(rb"planted[\w-]*", path.read_bytes()) == []
    assert (
        "planted-in-output ['train.py', '--password', '[secret]']"
        in Path("out/nsys/output.log").read_text()
    )


def test_a_report_that_holds_an_environment_all_the_same_is_read_and_not_kept(monkeypatch):
    monkeypatch.setattr(choice, "read_sources", lambda *_: {"does nothing": ""})

    summary = run("nsys", "sleep 0.5", nsys_args="--trace=nvtx")

    assert summary["kernels"]["count"] == 1
    assert "report.nsys-rep was read and then deleted" in summary["passes"]["nsys"]["problem"]
    assert list(Path("out/nsys").glob("report*")) == []


def test_refused_counters_are_found_before_the_workload_starts_and_a_paused_dcgm_stays_so(
    monkeypatch,
):
    monkeypatch.setenv("STANDIN_BEHAVIOUR", "refuse")

    with pytest.raises(GpulabError, match="keeps the counters to administrators"):
        run("ncu")

    assert calls() == ["ncu None None"] * 2


def test_an_ncu_from_before_filter_mode_is_refused(monkeypatch):
    real = os.environ["STANDIN_NCU"]
    old = write(Path("old"), {"ncu": f'#!/bin/sh\n"{real}" "$@" | grep -v -e --filter-mode\n'})
    (old / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{old.absolute()}:{os.environ['PATH']}")

    with pytest.raises(GpulabError, match=r"old/ncu is too old: .* 2023\.2 or newer"):
        run("ncu")


def test_an_extra_pass_that_captures_nothing_has_failed_but_the_report_stands(monkeypatch, capsys):
    monkeypatch.setenv("STANDIN_BEHAVIOUR", "nothing")
    Path("train.py").write_text(ENDLESS.replace("while True", "for _ in range(3)"))

    summary = run(nsys_args="--trace=nvtx")

    assert summary["kernels"]["count"] == 12
    for name in ("nsys", "ncu"):
        assert summary["passes"][name]["state"] == "empty"
        assert "No GPU work was captured" in summary["passes"][name]["problem"]
    assert "CuptiUseRawGpuTimestamps=false" in capsys.readouterr().err


def test_a_range_that_nsys_never_enters_is_named_and_the_whole_run_is_offered():
    with pytest.raises(GpulabError, match="range was never entered") as failure:
        run("nsys", "echo ran", nsys_args="-t nvtx --capture-range=nvtx --nvtx-capture=typo")

    assert "--nsys-args=--capture-range=none" in failure.value.next_step
    assert "ran" in Path("out/nsys/output.log").read_text()


def test_a_locked_down_host_still_gives_a_trace_and_says_how_to_open_it(monkeypatch, capsys):
    def survey(machine, real=Machine._survey):
        return real(machine).model_copy(update={"is_admin": False, "perf_event_paranoid": 4})

    monkeypatch.setattr(Machine, "_survey", survey)
    monkeypatch.setattr(Machine, "counters_closed", True)
    monkeypatch.setattr(choice, "PASSES", {name: PASSES[name] for name in ("trace", "nsys", "ncu")})
    monkeypatch.setitem(PASSES, "nsys", replace(PASSES["nsys"], obstacle=lambda _: "not now"))

    summary = run(nsys_args="--sample=process-tree")

    assert summary["kernels"]["count"] > 0
    assert not Path("calls").exists()
    told = " ".join(capsys.readouterr().err.split())
    assert told.index("keeps its counters to administrators") < told.index("Running the")
    assert "perf_event_paranoid is 4 on the host, so nsys will go without CPU samples" in told


def test_a_temporary_folder_that_bars_programs_gives_way_to_our_own(tmp_path):
    job = job_in(tmp_path / "pass", 'cp /bin/true "$TMPDIR/built" && "$TMPDIR/built"')
    mount = 'mount -t tmpfs -o noexec none "$TMPDIR" && exec "$@"'
    agent = Agent(LocalHost()).behind(["unshare", "-rm", "sh", "-c", mount, "sh"])

    assert agent.call(control.run, **job)["exit_code"] == 0


def test_an_ncu_that_hangs_is_ended_at_its_budget_and_what_it_measured_is_kept(monkeypatch):
    monkeypatch.setenv("STANDIN_BEHAVIOUR", "hang")
    monkeypatch.setenv("STANDIN_DCGM", "sampling")

    summary = run("ncu", ncu_budget="1s")

    assert summary["kernels"]["count"] == 1
    assert "time budget" in summary["passes"]["ncu"]["problem"]
    assert calls()[3:] == [f"ncu {NO_COLLECTIVES} None", "dcgmi profile --resume"]
    assert not re.search(NO_COLLECTIVES.removeprefix("regex:"), COLLECTIVE)


def test_a_program_that_fails_before_its_range_is_not_told_to_check_the_range(tmp_path):
    (tmp_path / "output.log").write_text("CUDA out of memory\nNo reports were generated\n")

    with pytest.raises(GpulabError, match=r"(?s)exit code 1.*too large for this GPU"):
        require_success(
            "nsys", Manifest(workload=Workload(), passes={"nsys": Pass(exit_code=1)}), tmp_path
        )


def planned(name, workload, kernels=None, device=None, **options):
    """The arguments of a pass's tool. `kernels` is how many the trace pass saw in a step."""
    plan = flags.plan("local", device, name, **options)
    if kernels:
        Path("trace/tables").mkdir(parents=True)
        Manifest(workload=workload).save(Path())
        Path("summary.json").write_text(json.dumps({"steps": {"kernels": kernels}}))
    known = ["--capture-range", "--capture-range-end", "--clock-control", "--force-overwrite"]
    tools, program = {name: Tool(options=known)}, Program(["model"], [], built_in=True)
    context = Context(
        Manifest(workload=workload),
        plan,
        program,
        tools,
        ["one"],
        device,
        probes=PASSES[name].probes,
    )
    job = PASSES[name].job(context, "there")
    return [
        " ".join(each.get("tool", []) + each["argv"]) for each in (*job["runs"], *job["exports"])
    ]


@pytest.mark.parametrize("typed", ["--capture-range=none", "--capture-range none", "-c none"])
def test_a_whole_run_is_captured_without_the_end_of_a_range(typed):
    assert "--capture-range-end" not in planned("nsys", Workload(), nsys_args=typed)[0]


@pytest.mark.parametrize(("kernels", "steps"), [(100, 10), (20_000, 3), (10**6, 2)])
def test_unasked_nsys_captures_a_few_warm_steps_and_fewer_if_they_are_long(kernels, steps):
    workload = flags.workload("flan-t5", None)
    flags.add_steps(workload, None)

    capture, _ = planned("nsys", workload, kernels)

    assert "--capture-range=cudaProfilerApi --capture-range-end=stop" in capture
    assert f"--steps {steps} --probe=cuda_profiler" in capture


def test_on_a_slice_ncu_leaves_the_clock_alone_and_that_of_its_gpu_is_recorded(monkeypatch):
    check, survey, *_ = planned("ncu", Workload(), device="MIG-1")
    library = Path(os.environ["LD_LIBRARY_PATH"].partition(":")[0], "libnvidia-ml.so.1")
    monkeypatch.setattr(nvml, "load", lambda: ctypes.CDLL(library))
    samples = Path(sampler.FILE)

    with sampler.sampling(Path(), ["MIG-1"]):
        until(lambda: samples.exists() and samples.read_text())

    assert "--clock-control=none" in check and "--clock-control=none" in survey
    session = session_from(ncu=lambda tables: read_telemetry(samples, tables))
    clocks = "SELECT DISTINCT (uuid, sm_clock_mhz, throttled_by) FROM ncu.telemetry"
    assert column(session, clocks) == [("MIG-1", 900, "sw_thermal_slowdown")]


def test_a_second_attempt_never_finds_the_export_of_the_first(tmp_path):
    write(tmp_path / "pass", {"status.json": '{"state": "stopped"}', "report.sqlite": "old"})

    status = Agent(LocalHost()).call(control.run, **job_in(tmp_path / "pass", "! ls pass/report.*"))

    assert status["exit_code"] == 0
    assert all("--force-overwrite=true" in argv for argv in planned("nsys", Workload()))


def test_a_failed_nsys_pass_keeps_no_export():
    with pytest.raises(GpulabError, match="exit code 3"):
        run("nsys", command="exit 3", nsys_args="--trace=nvtx")

    assert not Path("out/nsys/report.sqlite").exists()


def test_the_reports_name_is_not_the_users_to_give():
    with pytest.raises(GpulabError, match="names the report"):
        run(ncu_args="--set full -o mine")


@pytest.mark.parametrize("tool", ["nsys", "ncu"])
def test_a_misspelt_argument_is_named(tool):
    with pytest.raises(GpulabError, match=rf"(?s)--no-such-option.*Check --{tool}-args"):
        run(tool, **{f"{tool}_args": "--no-such-option"})


def test_a_missing_tool_is_left_out_with_its_reason_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr("playbooks.targets.host_checks.best_programs", lambda machine: {})

    with pytest.raises(GpulabError, match="nsys pass cannot run: it is not installed"):
        run("nsys")
    assert not Path("out").exists()
    monkeypatch.setattr(choice, "PASSES", {name: PASSES[name] for name in ("baseline", "ncu")})
    assert run(command="true")["passes"]["ncu"] == {
        "state": "left out",
        "problem": "it is not installed on the host; `invoke setup` installs it",
    }
