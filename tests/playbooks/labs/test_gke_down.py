"""What goes with a cluster, what stays and is named, and what `down` asks first."""

import base64
import pickle
from dataclasses import dataclass

import pytest
from pulumi.dynamic.dynamic import serialize_provider

from gpulab.errors import GpulabError
from gpulab.kube import delivery, gpu_pod, training_job
from gpulab.kube.gpu_offers import Offer
from gpulab.lab import gke, load_balancers
from gpulab.lab.stack import CLUSTER_TYPE, POOL_TYPE
from gpulab.lab.volume_provider import Provider
from gpulab.lab.volumes import MADE_BY, USED_BY, Volume
from gpulab.session.manifest import Pod
from playbooks import down
from playbooks.labs import gke_down
from tests.support.google_api import disk
from tests.support.gpu_pods import meanwhile
from tests.support.machine import until

pytestmark = pytest.mark.linux

STORED_PROVIDER = "gASVLgAAAAAAAACMGmdwdWxhYi5sYWIudm9sdW1lX3Byb3ZpZGVylIwIUHJvdmlkZXKUk5QpgZQu"
OURS = {MADE_BY: "ours"}
CLEAN_UP = ["service.kubernetes.io/load-balancer-cleanup"]


@dataclass
class StandInStack:
    """Its destroy removes the cluster, and does not run the provider."""

    cloud: object
    cluster: str | None = "ours"

    def config(self):
        return {"gcp:project": self.cloud.project}

    def project(self):
        return self.cloud.project

    def cluster_name(self):
        return self.cluster

    def may_be_astray(self):
        return ""

    def apply(self, verb, on_line, **variables):
        self.cloud.delete(CLUSTER_TYPE, self.cluster)
        self.cluster = None


@pytest.fixture
def stack(cloud, bed, monkeypatch):
    """Its cluster is the bed's control plane."""
    monkeypatch.setattr(gke, "POLL_SECONDS", 0.05)
    cloud.control_plane = bed.api.as_gke_describes_it
    cloud.create(CLUSTER_TYPE, {"name": "ours", "deletionProtection": False})
    return StandInStack(cloud)


@pytest.fixture
def destroy(stack, cloud, capsys):
    """Does the provider's part of `pulumi destroy`, and returns what it said."""

    def destroy():
        Provider().delete("ours", {"project": cloud.project, "cluster": "ours"})
        return capsys.readouterr().err

    return destroy


def add_disk(cloud, bed, name, labels=OURS, claim="ml/data", policy="Delete", **source):
    cloud.disks[name] = disk(claim, labels)
    bed.add_volume(name, claim, policy, **source)


def test_a_disk_goes_only_if_the_cluster_made_it_and_kubernetes_would_delete_it(
    cloud, bed, destroy
):
    add_disk(cloud, bed, "pvc-labelled")
    add_disk(cloud, bed, "pvc-of-gkes-class", {})
    add_disk(cloud, bed, "pvc-in-tree", {}, gcePersistentDisk={"pdName": "pvc-in-tree"})
    add_disk(cloud, bed, "pvc-retained", {}, policy="Retain")
    add_disk(cloud, bed, "unclaimed", {}, claim="", policy="Retain")
    add_disk(cloud, bed, "brought-along", {USED_BY: "ours"})
    add_disk(cloud, bed, "pvc-borrowed", {MADE_BY: "theirs", USED_BY: "ours"})
    add_disk(cloud, bed, "pvc-taken-over", {MADE_BY: "ours", USED_BY: "theirs"})
    cloud.disks["pvc-released"] = disk("ml/data", OURS)
    others = {
        "attached-by-hand": disk("", {USED_BY: "ours"}),
        "alike": disk("ml/data", {MADE_BY: "ours-too", USED_BY: "ours-too"}),
        "unlabelled": disk("ml/data", {}),
    }
    cloud.disks |= others

    notices = destroy().splitlines()

    reasons = {line.split()[2]: line.partition("since ")[2].partition(".")[0] for line in notices}
    assert reasons == {
        **dict.fromkeys(["pvc-retained", "unclaimed"], "its reclaim policy is Retain"),
        **dict.fromkeys(["pvc-borrowed", "pvc-taken-over"], "it may be another cluster's"),
        "brought-along": "the cluster did not make it",
        "pvc-released": "no volume of the cluster names it any more",
    }
    assert cloud.disks.keys() == {*reasons, *others}


@pytest.mark.parametrize(
    ("place", "disk_type", "bill"),
    [
        ("zones/a", "pd-ssd", " about $17.00 a month until: {} --zone a"),
        ("regions/r", "pd-balanced", " about $20.00 a month until: {} --region r"),
        ("zones/a", "hyperdisk-ml", " until: {} --zone a"),
    ],
)
def test_a_disk_that_stays_is_named_with_its_price_and_its_command(place, disk_type, bill):
    notice = Volume(f"projects/p/{place}/disks/d", "ml/data", 100, disk_type, "why").notice

    assert notice.endswith(f"It bills{bill.format('gcloud compute disks delete d')} --project p")


def test_no_disk_goes_while_its_policy_cannot_be_read(cloud, bed, stack, destroy, capsys):
    add_disk(cloud, bed, "pvc-1")
    cloud.admits_us = False

    assert "since its reclaim policy could not be read. It bills about $2.00" in destroy()
    with pytest.raises(GpulabError, match=r"(?s)does not answer.*add --yes"):
        down._remove(stack, yes=False)
    down._remove(stack, yes=True)

    said = capsys.readouterr().err
    assert "disks delete pvc-1" in said and "forwarding-rules list" in said
    assert "nothing of it bills" not in said
    assert cloud.disks.keys() == {"pvc-1"}


def test_a_destroy_outwaits_a_restart_of_the_api_server(cloud, bed, destroy):
    add_disk(cloud, bed, "pvc-1")
    cloud.next_statuses = ["RECONCILING"] * 2

    assert (destroy(), cloud.disks) == ("", {})


def test_a_pool_made_by_hand_keeps_the_disks_but_does_not_stop_a_destroy(cloud, bed, destroy):
    cloud.create(POOL_TYPE, {"name": "by-hand", "cluster": "ours"})
    add_disk(cloud, bed, "pvc-1")

    assert "has pools: by-hand.\nDisks may still bill" in destroy()
    assert cloud.disks.keys() == {"pvc-1"}


def test_a_login_that_only_pulumi_has_stops_neither_up_nor_down(
    cloud, stack, destroy, monkeypatch, capsys
):
    monkeypatch.delenv("GOOGLE_OAUTH_ACCESS_TOKEN")

    assert Provider().create({"project": cloud.project, "cluster": "ours"}).id == "ours"
    assert "gcloud compute disks list" in destroy()
    with pytest.raises(GpulabError, match="cluster is gone"):
        down._remove(stack, yes=True)

    said = capsys.readouterr().err
    assert "cannot be listed" in said and "forwarding-rules list" in said


def test_what_stacks_store_still_deletes_their_disks(cloud, bed, stack):
    stored = {"project": cloud.project, "cluster": "ours", "since": "2026-06-01T12:00:00+00:00"}
    add_disk(cloud, bed, "pvc-1", {USED_BY: "ours"})
    provider = pickle.loads(base64.b64decode(STORED_PROVIDER))

    assert provider.diff("ours", stored, {"cluster": "ours", "more": 1}).changes is False
    assert provider.diff("ours", stored, {"cluster": "new"}).replaces == ["cluster"]
    provider.delete("ours", stored)
    assert cloud.disks == {}
    assert len(serialize_provider(Provider())) == len(STORED_PROVIDER)  # no code, and no state


def test_down_of_a_lab_that_holds_nothing_asks_nothing(stack, capsys):
    down._remove(stack, yes=False)

    assert "nothing of it bills" in capsys.readouterr().err


def test_down_names_what_is_only_on_the_lab_and_changes_nothing_unasked(cloud, bed, stack):
    about = {"name": "big-0", "labels": {training_job.JOB_LABEL: "big"}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    bed.api("POST", f"{bed.path}/persistentvolumeclaims", {"metadata": about, "spec": spec})
    add_disk(cloud, bed, "pvc-1", claim=f"{bed.namespace}/big-0")
    add_disk(cloud, bed, "pvc-2", claim="monitoring/prometheus")
    add_disk(cloud, bed, "pvc-3", policy="Retain")
    bed.add_load_balancer("web")
    bed.only_schedule()
    traced = delivery.Tracer([]).add_to(gpu_pod.spec(Pod(), Offer(), ["true"], {}))
    bed.api("POST", f"{bed.path}/pods", {"metadata": {"name": "server"}, "spec": traced})
    bed.api("PATCH", f"{bed.path}/pods/server/status", {"status": {"phase": "Running"}})

    with pytest.raises(GpulabError, match="add --yes") as asked:
        down._remove(stack, yes=False)

    assert asked.value.cause.replace(bed.namespace, "ns").split("\n  ")[1:] == [
        "volume ns/big-0 (20 GB), with the checkpoint and traces of job big",
        "volume monitoring/prometheus (20 GB), with all that is on it",
        "pod ns/server, which is running, with any traces that were not fetched",
        "Service ns/web, with its load balancer",
    ]
    assert (stack.cluster, len(cloud.disks), len(bed.cluster.items("services"))) == ("ours", 3, 1)


def test_a_volume_that_is_retained_while_down_asks_is_kept(cloud, bed, stack, monkeypatch, capsys):
    add_disk(cloud, bed, "pvc-1", {})
    retain = {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}
    path = "/api/v1/persistentvolumes/pvc-1"
    monkeypatch.setattr(gke_down, "confirm", lambda *_: bed.api("PATCH", path, retain))

    down._remove(stack, yes=False)

    said = capsys.readouterr().err
    assert "is Retain. It bills about $2.00" in said and "nothing of it bills" not in said
    assert cloud.disks.keys() == {"pvc-1"}


def test_down_names_a_disk_in_use_and_deletes_the_others(cloud, bed, stack):
    add_disk(cloud, bed, "pvc-busy")
    add_disk(cloud, bed, "pvc-free", {})
    cloud.disks["pvc-busy"]["users"] = ["my-vm"]

    with pytest.raises(GpulabError, match=r"(?s)pvc-busy: .* used by 'my-vm'.*compute disks list"):
        down._remove(stack, yes=True)

    assert cloud.disks.keys() == {"pvc-busy"}


def test_ctrl_c_during_down_deletes_no_disk_and_says_what_bills(cloud, bed, stack):
    add_disk(cloud, bed, "pvc-1")

    with pytest.raises(KeyboardInterrupt) as pressed, gke_down.tidying(stack, "ours", yes=True):
        raise KeyboardInterrupt

    assert "`invoke down` removes them" in pressed.value.__notes__[0]
    assert cloud.disks.keys() == {"pvc-1"}


def add_custom(bed, path, kind, about, scope="Namespaced", **content):
    """An object of a type that GKE defines. Only the type's name is real here."""
    _, group, version, plural = path.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    spec = {"group": group, "scope": scope, "names": {"plural": plural, "kind": kind}}
    unapproved = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    definition = {"metadata": {"name": f"{plural}.{group}", "annotations": unapproved}}
    definition["spec"] = spec | {"versions": [served]}
    bed.api.tries("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    where = f"namespaces/{bed.namespace}/" if scope == "Namespaced" else ""
    folder = f"/apis/{group}/{version}/{where}{plural}"
    item = {"apiVersion": f"{group}/{version}", "kind": kind, "metadata": about, **content}
    until(lambda: bed.api.tries("POST", folder, item))
    return f"{folder}/{about['name']}"


def test_load_balancers_are_gone_before_the_destroy_goes_on(bed, destroy):
    gateways = "apis/gateway.networking.k8s.io/v1/gateways"
    groups = "apis/networking.gke.io/v1beta1/servicenetworkendpointgroups"
    ingresses = f"/apis/networking.k8s.io/v1/namespaces/{bed.namespace}/ingresses"
    backend = {"defaultBackend": {"service": {"name": "inside", "port": {"number": 80}}}}
    bed.api("POST", ingresses, {"metadata": {"name": "site"}, "spec": backend})
    grouped = {"name": "grouped", "annotations": {"cloud.google.com/neg-status": "{}"}}
    for about in ({"name": "inside"}, grouped):
        spec = {"ports": [{"port": 80}]}
        bed.api("POST", f"{bed.path}/services", {"metadata": about, "spec": spec})
    bed.add_load_balancer("web", finalizers=CLEAN_UP)
    web = f"{bed.path}/services/web"
    going = [web, f"{ingresses}/site", f"{bed.path}/services/grouped"]
    going.append(add_custom(bed, gateways, "Gateway", {"name": "gate"}))
    going.append(add_custom(bed, groups, "ServiceNetworkEndpointGroup", {"name": "group"}))

    destroying = meanwhile(destroy)
    until(lambda: not bed.api.tries("GET", going[-1]))
    assert "deletionTimestamp" in bed.api("GET", web)["metadata"] and not destroying.done()
    bed.api("PATCH", web, {"metadata": {"finalizers": None}})  # as GKE's controller would

    assert destroying.result() == ""
    assert [path for path in going if bed.api.tries("GET", path)] == []
    assert bed.api.tries("GET", f"{bed.path}/services/inside")


def test_down_goes_on_past_what_it_cannot_remove_and_names_it(bed, stack, monkeypatch, capsys):
    monkeypatch.setattr(load_balancers, "REMOVAL_SECONDS", 0)
    bed.add_load_balancer("stuck", finalizers=CLEAN_UP)
    share = {"driver": "filestore.csi.storage.gke.io", "volumeHandle": "modeInstance/z/pvc-1/vol1"}
    bed.add_volume("pvc-1", "ml/shared", csi=share)
    contents = "apis/snapshot.storage.k8s.io/v1/volumesnapshotcontents"
    made = {"snapshotHandle": "projects/p/global/snapshots/s"}
    path = add_custom(bed, contents, "VolumeSnapshotContent", {"name": "s"}, "Cluster", status=made)

    down._remove(stack, yes=True)
    bed.api("DELETE", path)

    said = capsys.readouterr().err
    assert f"not finished removing Service {bed.namespace}/stuck" in said
    assert "Volume modeInstance/z/pvc-1/vol1 of filestore.csi.storage.gke.io stays" in said
    assert "Snapshot projects/p/global/snapshots/s stays" in said
    assert stack.cluster is None and "nothing of it bills" not in said
