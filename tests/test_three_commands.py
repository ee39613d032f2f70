"""pulumi up, invoke profile, pulumi destroy: the real Pulumi CLI, OpenSSH and Fabric."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from gpulab import open_session
from tests.support import sshd
from tests.support.sessions import failure_of, result_of
from tests.support.user import LOG_IN

pytestmark = pytest.mark.linux

QUICK_PROFILE = "invoke profile --command true --python python3"


def test_the_three_commands(user):
    cloud = user.makes_a_stack().cloud
    cloud.requests_until_host_keys = 2

    up = user.types("pulumi up --yes")
    profile = user.types("invoke profile --model flan-t5")
    user.types("pulumi up --yes --expect-no-changes")
    user.types("pulumi destroy --yes")

    assert "hourlyPriceUsd" in up.stdout
    assert "Host: lab dev (t4 in us-central1-a" in profile.stderr
    assert "CPU profile" in profile.stdout
    report = Path(profile.stdout.split("Report: ")[1].strip())
    assert "CPU profile" in report.read_text()
    assert "aten::mm" in report.read_text()

    session = open_session(report.parent)
    summary, manifest = session.summary, session.manifest
    assert (summary["devices"], summary["kernels"]["count"], summary["steps"]["count"]) == (
        [],
        0,
        10,
    )
    assert manifest.workload.details["model"] == "google/flan-t5-small"
    assert len(manifest.workload.details["revision"]) == 40
    assert manifest.workload.details["torch"].endswith("+cpu")
    assert manifest.passes["baseline"].argv[0].startswith(str(cloud.vm.home))

    assert cloud.resources == {}
    assert cloud.api_enabled
    stored = [*report.parent.rglob("*.json"), report, *(user.home / ".pulumi").rglob("*.json*")]
    for text in [up.stdout, *(path.read_text() for path in stored)]:
        assert "PRIVATE KEY" not in text
    assert "Host: this machine" in user.types(QUICK_PROFILE).stderr


def test_a_lab_through_preemption_and_other_troubles(user, plain_build):
    cloud = user.makes_a_stack().cloud
    user.types("pulumi up --yes --skip-preview")

    def refusal(**variables):
        message = failure_of(user.tries(QUICK_PROFILE, **variables))
        assert "Host: this machine" not in message
        assert not (user.checkout / "sessions").exists()
        return message

    assert "PULUMI_CONFIG_PASSPHRASE" in refusal(PULUMI_CONFIG_PASSPHRASE=None)
    assert "stack cannot be read" in refusal(PULUMI_CONFIG_PASSPHRASE="wrong")
    assert "gcloud auth application-default login" in refusal(GOOGLE_OAUTH_ACCESS_TOKEN=None)

    cloud.started -= timedelta(hours=1)
    true_key, cloud.vm.host_key = cloud.vm.host_key, sshd.new_key()[1]
    assert "does not have the host key" in refusal()
    cloud.vm.host_key = true_key
    cloud.vm.stop()
    assert "running, and billing, but cannot be reached" in refusal()
    cloud.preempt()
    assert "`invoke up` starts it again" in failure_of(user.tries("invoke monitor --once"))

    # It comes back at another address, with its disk, and this time with a GPU.
    (cloud.vm.home / "train.py").write_text(
        "import cuda; cuda.init(); cuda.launch('k'); cuda.sync()"
    )
    cloud.vm.variables |= plain_build.gpu_variables
    user.types("pulumi up --yes --skip-preview")
    summary = result_of(
        user.tries("invoke profile --command 'python3 train.py' --python python3 --json")
    )
    assert summary["kernels"] == {"count": 1, "total_ns": 1000}
    assert list((cloud.vm.home / ".cache/gpulab/sessions").iterdir()) == []

    cloud.preempt()
    user.types("pulumi destroy --yes --skip-preview")
    assert cloud.resources == {}


def test_no_login_no_stack_and_an_empty_stack_all_mean_this_machine(user):
    for step in ("true", LOG_IN, "pulumi stack init dev"):
        user.types(step)
        assert "Host: this machine" in user.types(QUICK_PROFILE).stderr


def test_a_damaged_stack_is_an_error_and_not_a_local_run(user):
    user.makes_a_stack()
    next((user.home / ".pulumi/stacks").rglob("dev.json")).write_text("{ damaged")

    assert "--host local" in failure_of(user.tries(QUICK_PROFILE))


def test_the_default_lab(user):
    cloud = user.makes_a_stack().cloud
    user.types("pulumi up --yes --skip-preview")

    vm = cloud.only("Instance")
    assert (vm["zone"], vm["machineType"]) == ("us-central1-a", "n1-highmem-2")
    assert vm["guestAccelerators"] == [{"type": "nvidia-tesla-t4", "count": 1}]
    assert vm["bootDisk"]["initializeParams"]["size"] == 128
    assert "ubuntu-accelerator-2404" in vm["bootDisk"]["initializeParams"]["image"]
    assert vm["scheduling"] == {
        "provisioningModel": "SPOT",
        "preemptible": True,
        "automaticRestart": False,
        "onHostMaintenance": "TERMINATE",
        "instanceTerminationAction": "STOP",
        "maxRunDuration": {"seconds": 4 * 3600},
    }
    assert "NVreg_RestrictProfilingToAdminUsers=0" in vm["metadata"]["startup-script"]
    assert vm["metadata"]["block-project-ssh-keys"] == "TRUE"
    assert vm["networkInterfaces"][0]["subnetwork"] == cloud.only("Subnetwork")["name"]
    assert cloud.only("Firewall")["allows"] == [{"protocol": "tcp", "ports": ["22"]}]
    assert cloud.only("Firewall")["network"] == cloud.only("Network")["name"]
    outputs = json.loads(user.types("pulumi stack output --json").stdout)
    assert outputs["sshPrivateKey"] == "[secret]"
    assert 0 < outputs["hourlyPriceUsd"] < 0.5


def test_a_misspelt_setting_is_refused_before_anything_is_created(user):
    user.makes_a_stack().types("pulumi config set diskgb 200")

    done = user.tries("pulumi up --yes --skip-preview")

    assert done.returncode != 0
    assert "Did you mean diskGb?" in done.stdout
    assert "Traceback" not in done.stdout
    assert user.cloud.resources == {}
    assert "Host: this machine" in user.types(QUICK_PROFILE).stderr
