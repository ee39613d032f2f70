"""Starting, stopping and reaching a lab's VM: Google's API is a stand-in, and SSH is real."""

import io
import time
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest

from gpulab.errors import GpulabError, HostUnreachable
from gpulab.hosts.agent import Agent
from gpulab.hosts.ssh_host import SshHost
from gpulab.lab import google
from gpulab.lab.api import Api
from gpulab.lab.google import Compute
from gpulab.lab.stack_outputs import Lab
from gpulab.remote.machine import facts
from gpulab.session.manifest import Plan, Workload
from playbooks import extend, monitor, profile, setup, ssh
from playbooks.labs.vm_lab import agree_to_cost
from playbooks.status import describe, print_status
from playbooks.targets import connect as connecting
from playbooks.targets import lab_vm, reboot
from playbooks.targets.setup_steps import Step
from tests.support import sshd
from tests.support.google_api import INSTANCE, over_quota, stock_out

pytestmark = pytest.mark.linux

ZONE = "us-central1-a"


@pytest.fixture
def cloud(user, monkeypatch):
    for module in (google, lab_vm):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.01)
    # There is no stack to ask for the run limit of today.
    monkeypatch.setattr(lab_vm, "selected_stack", lambda: None)
    user.cloud.api_enabled = True
    with user.here():
        yield user.cloud


@pytest.fixture
def make_lab(cloud, monkeypatch):
    def make(iap=False, os_login=False):
        private, public = sshd.new_key()
        login = {"enable-oslogin": "TRUE"} if os_login else {"ssh-keys": f"{sshd.USER}:{public}"}
        vm = {
            "name": "gpulab-1",
            "zone": ZONE,
            "machineType": "a2-ultragpu-1g",
            "metadata": login | {"enable-guest-attributes": "TRUE"},
            "networkInterfaces": [{} if iap else {"accessConfigs": [{}]}],
            "scheduling": {"provisioningModel": "SPOT", "maxRunDuration": {"seconds": 7200}},
        }
        cloud.create(INSTANCE, vm)
        lab = Lab(
            formatVersion=1,
            kind="vm",
            project=cloud.project,
            zone=ZONE,
            instance=vm["name"],
            sshUser="unused" if os_login else sshd.USER,
            sshPrivateKey=private,
            gpu="a100-80gb",
            machineType=vm["machineType"],
            spot=True,
            runLimitSeconds=7200,
            hourlyPriceUsd=3.0,
            diskMonthlyUsd=12.8,
            iap=iap,
            osLogin=os_login,
        )
        monkeypatch.setattr(connecting, "selected_lab", lambda: ("dev", lab))
        return lab

    return make


def reach(start=False):
    with connecting.connect(None, start) as target:
        return target.facts.home


def test_a_stopping_lab_is_waited_out_and_started_with_its_own_limit(cloud, make_lab):
    make_lab()
    old_address, scheduling = cloud.address, cloud.only(INSTANCE)["scheduling"]
    scheduling["maxRunDuration"] = {"seconds": 99999}  # left by an extension
    cloud.preempt()
    with pytest.raises(HostUnreachable, match="is stopped"):
        reach()
    cloud.next_statuses = ["STOPPING"] * 3

    assert reach(start=True).startswith(str(cloud.vm.home))
    assert cloud.address != old_address
    assert cloud.only(INSTANCE)["scheduling"] == scheduling | {"maxRunDuration": {"seconds": 7200}}


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        (stock_out(ZONE), "Its disk is safe"),
        (stock_out(ZONE, "us-central1-c"), "Its disk is safe"),
        (over_quota("GPUS_ALL_REGIONS", "globally"), "filter by GPUS_ALL_REGIONS"),
    ],
)
def test_a_refused_start_is_explained_and_not_repeated(cloud, make_lab, refusal, expected):
    make_lab()
    cloud.preempt()
    cloud.refusals[ZONE], cloud.attempts = refusal, []

    with pytest.raises(GpulabError, match=expected):
        reach(start=True)
    assert cloud.attempts == [ZONE]


def test_a_preemption_that_google_reports_late_is_told_from_a_dropped_connection(cloud, make_lab):
    lab = make_lab()
    assert not lab_vm.was_stopped(lab)

    cloud.preempt()
    cloud.next_statuses = ["RUNNING"] * 5
    assert lab_vm.was_stopped(lab)


def test_a_running_lab_that_never_answers_is_unreachable_not_stopped(cloud, make_lab, monkeypatch):
    lab = make_lab()
    cloud.started -= timedelta(hours=1)
    cloud.vm.stop()
    monkeypatch.setattr(lab_vm, "PREEMPTION_SHOWS_SECONDS", 0.2)

    assert not lab_vm.was_stopped(lab)
    with pytest.raises(HostUnreachable, match="running, and billing"):
        reach(start=True)


@pytest.mark.parametrize(
    ("gpus", "minutes", "misses", "is_reached"),
    [(1, 15, 2, True), (1, 15, 3, False), (8, 15, 10, True), (8, 25, 3, False)],
)
def test_a_large_lab_gets_longer_to_boot_and_any_lab_a_few_tries(
    cloud, make_lab, gpus, minutes, misses, is_reached
):
    compute = Compute(make_lab().model_copy(update={"gpu_count": gpus}))
    cloud.started -= timedelta(minutes=minutes)
    cloud.requests_until_host_keys = misses

    outcome = nullcontext() if is_reached else pytest.raises(HostUnreachable, match="sshRanges")
    with outcome, lab_vm.connect("dev", compute, start=False) as target:
        assert target.facts.home.startswith(str(cloud.vm.home))


def preempt_in_set_up(cloud, monkeypatch):
    """Once, and so that the step at first looks like a script that failed."""
    attempts = []

    def apply(machine, show):
        attempts.append(cloud.address)
        if len(attempts) == 1:
            cloud.preempt()
            cloud.next_statuses = ["RUNNING"] * 3
            raise GpulabError("apt-get was killed.", "")

    step = Step("one", "One", lambda _: len(attempts) > 1, apply, privileged=False)
    monkeypatch.setattr(setup, "steps_for", lambda *_, **__: [step])
    return attempts


def test_a_preemption_in_set_up_is_not_a_failed_step(cloud, make_lab, monkeypatch, capsys):
    make_lab()
    preempt_in_set_up(cloud, monkeypatch)
    with pytest.raises(HostUnreachable, match="the lab was preempted"):
        setup.setup(None, None, dry_run=False, yes=False)

    attempts = preempt_in_set_up(cloud, monkeypatch)
    workload = Workload(command="true", python="python3")
    profile.profile(workload, Plan(passes=["baseline"], timeout_seconds=60), None)

    said = capsys.readouterr().err
    assert "was preempted" in said and "apt-get" not in said
    assert len(set(attempts)) == 2


def test_a_reboot_is_not_waited_for_once_google_says_that_the_lab_has_stopped(
    cloud, make_lab, monkeypatch
):
    make_lab()
    monkeypatch.setattr(reboot, "POLL_SECONDS", 0)
    with connecting.connect(None) as target:
        cloud.preempt()
        cloud.next_statuses = ["RUNNING"] * 2
        with pytest.raises(HostUnreachable, match="stopped as it rebooted"):
            reboot.reboot(target, [], "an old boot", print)


def press_ctrl_c(*arguments, **options):
    raise KeyboardInterrupt


def notes_of(task, *arguments):
    with pytest.raises(KeyboardInterrupt) as interrupt:
        task(*arguments)
    return " ".join(interrupt.value.__notes__)


def test_ctrl_c_says_what_the_lab_costs_and_when_it_stops(cloud, make_lab, monkeypatch, capsys):
    lab = make_lab()
    cloud.started -= timedelta(minutes=1)
    running = "still runs, at about $3.00 an hour, and stops itself in 1h"

    step = Step("one", "Reboot", lambda _: False, press_ctrl_c, privileged=False)
    monkeypatch.setattr(setup, "steps_for", lambda *_: [step])
    notes = notes_of(setup.setup, None, None, False, False)
    assert running in notes and "goes on to its end on lab dev: Reboot." in notes

    monkeypatch.setattr(SshHost, "shell", press_ctrl_c)
    notes = notes_of(ssh.ssh, None, "python train.py")
    assert running in notes and "The command may still run" in notes

    monkeypatch.setattr(Agent, "call", lambda *_, **__: facts.gather())
    monkeypatch.setattr(monitor, "draw", press_ctrl_c)
    monitor.monitor(None, once=False)
    assert running in capsys.readouterr().err

    stack = SimpleNamespace(name="dev", any_lab=lambda: lab)
    monkeypatch.setattr(extend, "selected_stack", lambda: stack)
    monkeypatch.setattr(Api, "post", press_ctrl_c)
    notes = notes_of(extend.extend, "1h", True)
    assert "To start it: invoke extend 2h" in notes and "may be running, at about $3" in notes

    cloud.preempt()
    monkeypatch.setattr(extend, "agree_to_cost", press_ctrl_c)
    assert "is stopped. Its disk bills about $12.80" in notes_of(extend.extend, "1h", True)


def test_a_private_lab_is_reached_through_iap_with_an_expiring_key(user, cloud, make_lab):
    lab = make_lab(iap=True, os_login=True)
    with pytest.raises(GpulabError, match="needs gcloud"):
        reach()
    user.has_gcloud()
    cloud.need_a_quota_project = {"os_login"}

    assert reach().startswith(str(cloud.vm.home))
    assert Compute(lab).vm().address is None
    key = next(request.body for request in cloud.requests if request.service == "os_login")
    assert 0 < int(key["expirationTimeUsec"]) / 1e6 - time.time() <= 3600


def test_status_counts_time_and_money_only_while_the_vm_runs(cloud, make_lab, capsys):
    lab = make_lab()
    compute = Compute(lab)
    cloud.started -= timedelta(minutes=90)
    running = describe("dev", lab, compute.vm())
    compute.stop()
    cloud.stopped = cloud.started + timedelta(minutes=20)
    stopped = describe("dev", lab, compute.vm())
    print_status(stopped)

    assert running["seconds_left"] + running["latest_run_seconds"] == pytest.approx(7200, abs=2)
    assert running["latest_run_usd"] >= 4.5
    assert (stopped["state"], stopped["seconds_left"]) == ("stopped", None)
    assert stopped["latest_run_usd"] == 1.0
    assert "the disk, about $12.80 a month, bills" in capsys.readouterr().out


@pytest.mark.parametrize(("typed", "agreed"), [("y\n", True), ("\n", False), ("", False)])
def test_a_worst_case_above_twenty_dollars_is_asked_about(monkeypatch, capsys, typed, agreed):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal(typed))
    agree_to_cost(5.0, 4 * 3600, yes=False)
    assert "Go ahead?" not in capsys.readouterr().err

    if agreed:
        agree_to_cost(5.01, 4 * 3600, yes=False)
    else:
        with pytest.raises(GpulabError, match="Cancelled"):
            agree_to_cost(5.01, 4 * 3600, yes=False)
    assert "$20.04" in capsys.readouterr().err
