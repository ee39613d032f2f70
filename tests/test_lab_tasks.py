"""up, doctor, status, extend and down as a user types them, with the real Pulumi CLI."""

import json

import pytest

from gpulab.remote.runner import MANIFEST
from gpulab.session.manifest import Manifest, Plan, Workload
from tests.support.google_api import over_quota, stock_out
from tests.support.sessions import failure_of, result_of

pytestmark = pytest.mark.linux


def test_a_lab_from_first_use_through_a_stock_out_and_an_extension_to_down(user):
    cloud = user.cloud
    del user.env["PULUMI_CONFIG_PASSPHRASE"]
    cloud.refusals["us-central1-a"] = stock_out("us-central1-a", "us-central1-f")

    lab = result_of(user.tries("invoke up --project my-project --json"))

    assert cloud.attempts == ["us-central1-a", "us-central1-f"]
    assert (lab["state"], lab["zone"], lab["address"]) == (
        "running",
        "us-central1-f",
        cloud.address,
    )
    assert (user.home / ".pulumi/gpulab-passphrase").stat().st_mode & 0o077 == 0

    machine = cloud.vm
    assert "add --yes" in failure_of(user.tries("invoke extend 2h"))
    extended = result_of(user.tries("invoke extend 2h --yes --json"))
    assert lab["seconds_left"] < extended["seconds_left"] <= 6 * 3600

    # Plain Pulumi finds the passphrase, the zone that had room, and nothing to replace.
    again = user.types('eval "$(invoke env)" && pulumi up --yes --skip-preview')
    assert "applies from the next time" in again.stdout
    assert cloud.vm is machine
    assert cloud.only("Instance")["scheduling"]["maxRunDuration"]["seconds"] > 4 * 3600

    cloud.preempt()
    restarted = result_of(user.tries("invoke up --json"))
    assert cloud.vm is machine
    assert 0 < restarted["seconds_left"] <= 4 * 3600

    user.types("pulumi config set-all --plaintext driver=595 --plaintext runLimit=1h")
    assert "Its disk is lost" in failure_of(user.tries("invoke up"))
    user.types('eval "$(invoke env)" && pulumi up --yes --skip-preview')
    assert "nvidia-595" in cloud.only("Instance")["bootDisk"]["initializeParams"]["image"]
    assert cloud.only("Instance")["scheduling"]["maxRunDuration"] == {"seconds": 3600}

    checks = json.loads(user.tries("invoke doctor --json").stdout)["checks"]
    assert {"global quota", "driver"} <= {check["name"] for check in checks}

    plan = Plan(folder=str(user.home / "another laptop"), timeout_seconds=1)
    left = cloud.vm.home / ".cache/gpulab/sessions" / plan.id / MANIFEST
    left.parent.mkdir(parents=True)
    left.write_text(Manifest(workload=Workload(command="train"), plan=plan).model_dump_json())
    (left.parents[1] / "cut").mkdir()
    (left.parents[1] / "cut" / MANIFEST).touch()
    (left.parents[2] / "notebooks").mkdir()
    (left.parents[2] / "notebooks/mine.ipynb").write_text("{}")
    cloud.preempt()
    cloud.refusals["us-central1-f"] = stock_out("us-central1-f")
    assert "cannot be fetched" in failure_of(user.tries("invoke down"))
    assert cloud.only("Instance")

    cloud.refusals.clear()
    user.types("pulumi config set runLimit 30m")
    assert "for at most 30" in user.types("invoke down").stderr
    assert cloud.resources == {}
    assert len(list(user.checkout.glob("sessions/*-damaged-cut"))) == 1
    assert len(list(user.checkout.glob("notebooks/*/mine.ipynb"))) == 1
    (fetched,) = user.checkout.glob("sessions/*-train")
    assert Manifest.load(fetched).workload.command == "train"
    assert result_of(user.tries("invoke status --json"))["state"] == "none"


def test_a_lab_that_quota_cost_or_a_full_region_keeps_from_coming_up(user):
    cloud = user.makes_a_stack().cloud
    cloud.quotas["global"] = {"GPUS_ALL_REGIONS": 0}

    assert "filter by GPUS_ALL_REGIONS" in failure_of(user.tries("invoke up"))
    doctor = user.tries("invoke doctor --json")
    failures = [c["name"] for c in json.loads(doctor.stdout)["checks"] if c["state"] == "failed"]
    assert (doctor.returncode, failures) == (1, ["global quota"])

    cloud.quotas["global"] = {}  # so that only the attempt can tell
    cloud.refusals["us-central1-a"] = over_quota("GPUS_ALL_REGIONS", "globally")
    user.types("pulumi config set runLimit 7d")
    assert "add --yes" in failure_of(user.tries("invoke up"))
    assert cloud.resources == {}

    assert "GPUS_ALL_REGIONS is too low globally" in failure_of(user.tries("invoke up --yes"))
    assert cloud.attempts == ["us-central1-a"]

    # With no room anywhere in the region that was asked for, the settings are left as they were.
    cloud.refusals = {zone: stock_out(zone) for zone in ("europe-west4-a", "europe-west4-b")}
    user.types("pulumi config set zone europe-west4-a")
    assert "in europe-west4-a, europe-west4-b." in failure_of(user.tries("invoke up --yes"))
    assert "zone: europe-west4-a" in (user.checkout / "Pulumi.dev.yaml").read_text()
    user.types("invoke down")
    assert cloud.resources == {}
