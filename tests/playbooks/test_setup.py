"""invoke setup, on a throw-away machine with real sshd, sudo, apt and kmod."""

import os
import signal
import subprocess

import pytest

from gpulab.errors import GpulabError, HostUnreachable
from gpulab.lab import boot_script, mig
from gpulab.remote.machine import facts
from gpulab.remote.provision import apt, boot
from gpulab.remote.runner import control
from gpulab.session.manifest import Manifest, Plan, Workload
from playbooks import setup
from playbooks.passes import choice
from playbooks.targets import devices, reboot
from playbooks.targets.setup_steps import Machine
from tests.support.machine import EMPTIED, HOME, STARTUP_SCRIPT, STATE, until
from tests.support.repository import DRIVER
from tests.support.sessions import INVOKE, invoke, result_of
from tests.support.stories import story

pytestmark = pytest.mark.linux

OPEN = {"/etc/modprobe.d/site.conf": boot.OPTION}
PRIVILEGED = ["counters", "reboot", "sampling", "nsys", "ncu", "nvtop"]
HOLD_APT_LOCKS = """
import fcntl, sys
locks = [open(name, "w") for name in sys.argv[1:]]
for lock in locks:
    fcntl.lockf(lock, fcntl.LOCK_EX)
print("held", flush=True)
sys.stdin.read()
"""


def run_setup(machine, layout=None, dry_run=False, yes=False):
    return setup.setup(machine.target, layout, dry_run, yes)


def named(result, state):
    return [step["name"] for step in result["steps"] if step["state"] == state]


def health(machine):
    with machine.connect() as target:
        return {check.name: check for check in setup.check_host(target)}


def system_files(machine):
    """Only the machine's own folders: the rest shows whatever happens on this one meanwhile."""
    folders = [folder for folder in EMPTIED if folder != STATE]
    return machine.run("find", *folders, "/proc/sys", f"{STATE}/commands", "-printf", "%p %T@\n")


def only(*names):
    """Leave out the slow steps that a test is not about."""
    all_steps = setup.steps_for
    return lambda *args, **kwargs: [s for s in all_steps(*args, **kwargs) if s.name in names]


@story
def runs(record, make_machine):
    """setup on a bare host: dry, without --yes, with it, and again after a reboot."""
    machine = make_machine()
    machine.run("sh", "-c", f"apt-get update && apt-get install -y {DRIVER}=1")
    machine.write(f"{STATE}/shutdown-seconds", "1")  # its sshd answers for a while yet
    record.files_at_first = system_files(machine)

    record.dry = invoke("setup", "--host", machine.target, "--dry-run", "--yes", "--json")
    record.unasked = run_setup(machine)
    record.files_after_unasked = system_files(machine)

    record.first = run_setup(machine, yes=True)
    record.counters_are_open = machine.counters_are_open()
    record.reboots = machine.commands("reboot")
    record.installed = machine.run("dpkg-query", "--show", "--showformat", "${Package}=${Version} ")
    record.apt_sources = machine.run("apt-cache", "policy")

    machine.reboot()
    record.files_before_second = system_files(machine)
    record.second = run_setup(machine, yes=True)
    record.files_after_second = system_files(machine)
    record.health = health(machine)


def test_a_dry_run_plans_every_step(runs):
    assert named(result_of(runs.dry), "planned") == [*PRIVILEGED, "tracer", "proof"]


def test_without_yes_only_the_users_own_files_change(runs):
    assert named(runs.unasked, "skipped") == PRIVILEGED
    assert named(runs.unasked, "changed") == ["tracer", "proof"]
    assert runs.files_after_unasked == runs.files_at_first


def test_with_yes_the_rest_is_done_and_no_pass_is_lost(runs):
    assert (named(runs.first, "changed"), runs.first["lost_passes"]) == (PRIVILEGED, [])


def test_one_reboot_opens_the_counters(runs):
    assert runs.counters_are_open
    assert runs.reboots == ["systemctl reboot"]


def test_the_tools_are_installed_and_the_driver_and_apts_sources_stay(runs):
    assert "nsight-compute-2025.3.1=1 nsight-systems-2025.3.2=1 nvtop=1" in runs.installed
    assert f"{DRIVER}=1" in runs.installed
    assert "ubuntu2404" not in runs.apt_sources


def test_a_second_run_changes_nothing(runs):
    assert {step["state"] for step in runs.second["steps"]} == {"ok"}
    assert runs.files_after_second == runs.files_before_second


def test_a_host_that_is_set_up_passes_every_check(runs):
    assert {check.state for check in runs.health.values()} == {"ok"}


def test_without_sudo_the_tracer_is_proved_and_the_lost_passes_are_named(make_machine):
    machine = make_machine(sudo=False, files={"/usr/local/sbin/nsys": "#!/bin/sh\n"})

    result = run_setup(machine, yes=True)

    assert named(result, "changed") == ["tracer", "proof"]
    assert result["lost_passes"] == ["ncu"]
    with machine.connect() as target:
        plan = Plan(passes=["ncu"], timeout_seconds=1)
        tools, _ = choice.find_tools(target, Manifest(workload=Workload()), plan)
    assert "counters to administrators. Run `invoke setup --yes`" in tools["ncu"].problem

    machine.run("rm", "-r", "/run/systemd/system")
    assert "--cap-add=SYS_ADMIN" in health(machine)["counters"].fix


def test_a_tracer_that_records_nothing_fails_the_proof(make_machine):
    machine = make_machine(variables={"GPULAB_CUPTI": "/nowhere/libcupti.so.13"})

    with pytest.raises(GpulabError, match=r"(?s)Trace one kernel.*cannot load libcupti"):
        run_setup(machine)

    assert health(machine)["tracer"].state == "unknown"


def test_on_a_lab_profile_sets_up_unasked_and_a_package_never_drags_in_a_driver(
    make_machine, monkeypatch, capsys
):
    machine = make_machine(mirror="hazard", files=OPEN)
    machine.run("sh", "-c", f"apt-get update && apt-get install -y {DRIVER}=1")
    machine.run("mv", "/usr/bin/g++", "/usr/bin/g++.away")
    machine.run("touch", "/var/lib/dpkg/updates/0000")  # what a preempted install leaves
    monkeypatch.setattr(setup, "steps_for", only("compiler", "ncu", "nvtop"))

    with machine.connect() as target:
        assert not setup.ensure_ready(target).facts.has_compiler
    with machine.connect(as_lab=True) as target:
        assert setup.ensure_ready(target).facts.has_compiler

    assert "nsight-compute-2025.3.1 would change the GPU driver" in capsys.readouterr().err
    assert machine.run("dpkg-query", "--show", DRIVER).split() == [DRIVER, "1"]
    assert machine.run("nvtop") == "nvtop\n"


def test_the_live_parameter_decides_and_a_vain_reboot_is_not_repeated(make_machine, monkeypatch):
    machine = make_machine()
    machine.write(str(boot.OPTION_FILE), boot.OPTION)
    machine.write("/etc/modprobe.d/zzz.conf", boot.OPTION.replace("=0", "=1"))
    monkeypatch.setattr(setup, "steps_for", only("counters", "reboot"))
    assert "loaded without it" in health(machine)["counters"].detail

    with pytest.raises(GpulabError, match="No second reboot"):
        run_setup(machine, yes=True)
    with machine.connect(as_lab=True) as target:
        setup.ensure_ready(target)

    assert len(machine.commands("reboot")) == 1


def test_ctrl_c_leaves_a_reboot_to_go_on_and_only_a_new_boot_id_ends_one(make_machine, monkeypatch):
    machine = make_machine()
    machine.write(f"{STATE}/shutdown-seconds", "600")
    argv = [*INVOKE, "setup", "--host", machine.target, "--yes"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, process_group=0) as task:
        until(lambda: machine.commands("reboot"))
        os.killpg(task.pid, signal.SIGINT)
        said = task.stderr.read()
    assert task.returncode == 130
    assert f"goes on to its end on {machine.target}: Reboot" in said
    assert "running this again does the rest" in said

    monkeypatch.setattr(reboot, "LONGEST_SECONDS", 0.1)
    with machine.connect() as target, pytest.raises(HostUnreachable, match="did not come back"):
        reboot.reboot(target, ["sudo"], target.agent.call(facts.boot_id), print)


def test_first_boot_and_apts_locks_are_waited_out_and_a_running_pass_is_spared(make_machine):
    machine = make_machine()
    locks = ["/var/lib/apt/lists/lock", "/var/lib/dpkg/lock-frontend"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [machine.start("python3", "-c", HOLD_APT_LOCKS, lock, **pipes) for lock in locks]
    assert [holder.stdout.readline() for holder in holders] == [b"held\n"] * 2
    machine.write("/run/systemd/system/state", "starting")
    heard = set()

    def relent(line):
        for cue, action in {
            "is starting": lambda: machine.write("/run/systemd/system/state", "running"),
            "waiting for another program": holders[0].stdin.close,
            "Waiting for cache lock": holders[1].stdin.close,
        }.items():
            if cue in line:
                heard.add(cue)
                action()

    with machine.connect() as target:
        host = Machine(target)
        assert host.survey.is_booting
        target.agent.follow(relent, facts.await_boot)
        with pytest.raises(GpulabError, match="Do not delete the lock"):
            host.root.follow(print, apt.install, names=["nvtop"], lock_wait_seconds=0)
        host.root.follow(relent, apt.install, names=["nvtop"])
        job = {"runs": [{"argv": ["sleep", "600"]}], "env": {}, "path_first": [], "gpus": []}
        folder = f"{target.facts.home}/sessions/one"
        target.agent.call(control.start, folder, job | {"timeout_seconds": 600})

    assert len(heard) == 3 and machine.run("nvtop") == "nvtop\n"
    with pytest.raises(GpulabError, match="A pass is running"), pytest.MonkeyPatch.context() as p:
        p.setattr(setup, "steps_for", only("counters", "mig", "reboot"))
        run_setup(machine, "3g.40gb", yes=True)
    assert machine.commands("reboot") == []


def test_arguments_and_environment_pass_through_sudo_byte_for_byte(make_machine):
    machine = make_machine(variables={"GPULAB_HOME": f"{HOME}/$cache | dir"})
    awkward = 'it\'s "$HOME" `id` | é\n*'
    argv = ["sh", "-c", 'printf "%s|" "$(id -u)" "$0" "$PROMPT"', awkward]

    with machine.connect() as target:
        folder, host = f"{target.facts.home}/sessions/one", Machine(target)
        job = {"env": {"PROMPT": awkward}, "path_first": [], "gpus": [], "timeout_seconds": 60}
        host.root.call(control.start, folder, {"runs": [{"argv": argv}], **job})
        host.root.call(control.follow, folder)

    assert machine.read(f"{folder}/output.log") == f"0|{awkward}|{awkward}|"


@story
def layouts(record, make_machine, monkeypatch, tmp_path):
    """MIG is set, changed and removed on an H100 that is no lab."""
    machine = make_machine("h100", files=OPEN)
    monkeypatch.setattr(setup, "steps_for", only("mig", "reboot"))
    (tmp_path / "it's mig.yaml").write_text(
        "version: v1\nmig-configs:\n  halves:\n"
        "  - {devices: [0], mig-enabled: true, mig-devices: {3g.40gb: 2}}\n"
    )

    def refusal(layout, yes):
        with pytest.raises(GpulabError) as refused:
            run_setup(machine, layout, yes=yes)
        return str(refused.value)

    record.unasked = refusal("3g.40gb", yes=False)
    machine.run("systemctl", "start", "nvidia-persistenced")

    run_setup(machine, "2x1g.10gb,3g.40gb", yes=True)
    record.daemon = machine.run("systemctl", "is-active", "nvidia-persistenced")
    with machine.connect() as target:
        record.picked = [devices.pick(target, typed) for typed in ("1g.10gb", "0:1")]

    machine.set_gpus(processes=[1])
    record.while_in_use = refusal("7g.80gb", yes=True)
    machine.set_gpus(processes=[])
    run_setup(machine, "it's mig.yaml:halves", yes=True)
    machine.reboot()
    record.slices_after_boot = machine.slices()
    record.same_again = run_setup(machine, "2x3g.40gb", yes=True)

    run_setup(machine, "off", yes=True)
    record.slices_when_off = machine.slices()
    record.boot_units_when_off = machine.run("ls", f"{STATE}/at-boot")
    record.reboots = machine.commands("reboot")


class TestMigOnAnotherHost:
    def test_it_needs_yes(self, layouts):
        assert "needs --yes" in layouts.unasked

    def test_a_daemon_that_was_paused_runs_again(self, layouts):
        assert layouts.daemon == "active\n"

    def test_a_new_slice_is_picked_by_profile_or_index(self, layouts):
        assert layouts.picked == [("MIG-0-4-2", "1g.10gb")] * 2

    def test_a_gpu_in_use_is_not_cut_anew(self, layouts):
        assert "in use by process 1" in layouts.while_in_use

    def test_a_layout_from_a_file_survives_a_boot(self, layouts):
        assert layouts.slices_after_boot == [[(9, 0), (9, 4)]]

    def test_the_same_layout_in_other_words_changes_nothing(self, layouts):
        assert named(layouts.same_again, "changed") == []

    def test_off_removes_the_slices_and_what_makes_them_at_boot(self, layouts):
        assert layouts.slices_when_off == [None]
        assert layouts.boot_units_when_off == ""

    def test_an_h100_is_never_rebooted_for_it(self, layouts):
        assert len(layouts.reboots) == 1  # the story's own


def test_on_an_a100_lab_a_chosen_layout_outlasts_boots_until_the_stack_changes(
    make_machine, monkeypatch
):
    machine = make_machine("a100", files=OPEN | {STARTUP_SCRIPT: boot_script.render("h100", [], 0)})
    monkeypatch.setattr(setup, "steps_for", only("mig", "reboot"))
    monkeypatch.setattr(setup, "connect", lambda *_, **__: machine.connect(as_lab=True))

    assert named(run_setup(machine, "7g.80gb"), "changed") == ["mig", "reboot"]
    assert machine.slices() == [[(0, 0)]]
    assert len(machine.commands("reboot")) == 1

    machine.write(STARTUP_SCRIPT, boot_script.render("h100", mig.plan("h100", 1, "2g.20gb"), 0))
    machine.run("chmod", "+x", STARTUP_SCRIPT)
    machine.reboot()
    assert machine.slices() == [[(14, 0)]]
