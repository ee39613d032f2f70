"""The pods of a custom resource, on the real control plane. The test is its operator."""

import pytest

from gpulab.errors import GpulabError
from gpulab.kube import owners
from gpulab.kube.injection import inject
from playbooks.capture import capture
from tests.support.machine import until
from tests.support.manifests import workload
from tests.support.payloads import choices_of

GROUP = "sets.x-k8s.example"
SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
DEFINITION = {
    "metadata": {"name": f"jobs.{GROUP}"},
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "Job", "plural": "jobs"},  # as Volcano's, it is named like another
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": SCHEMA}],
    },
}


def reference(owner):
    about = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], **about}]


@pytest.fixture
def custom_kind(bed):
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    bed.api("POST", definitions, DEFINITION)
    until(lambda: bed.api.tries("GET", f"/apis/{GROUP}/v1/jobs"))
    yield
    bed.api("DELETE", f"{definitions}/jobs.{GROUP}")


@pytest.mark.linux
def test_pods_are_found_through_any_owners_under_the_name_that_inject_gives(
    bed, custom_kind, tmp_path
):
    bed.only_schedule()
    custom = workload("Job") | {"apiVersion": f"{GROUP}/v1"}
    ((target,),) = inject(str(custom), choices_of()).captures
    top = bed.cluster.create(custom)
    bed.cluster.create(workload("Pod", name="other"))
    leader = bed.cluster.create(workload("Pod", name="leader", ownerReferences=reference(top)))
    bed.cluster.create(workload("Deployment", name="worker", ownerReferences=reference(leader)))
    until(lambda: len(bed.pods()) == 3, seconds=180)

    found = owners.pods_of(bed.cluster, bed.cluster.get(*target.split("/")))

    assert [pod["metadata"]["name"].split("-")[0] for pod in found] == ["leader", "worker"]
    with pytest.raises(GpulabError, match=f"{target} does not have the tracer"):
        capture(target, out=str(tmp_path / "out"))


def pod(uid, api, owner, labels=None):
    above = [{"apiVersion": api, "uid": owner}]
    return {"metadata": {"uid": uid, "labels": labels or {}, "ownerReferences": above}}


JOB, SET = "batch.kubernetes.io/controller-uid", "jobset.sigs.k8s.io/jobset-uid"
GROUP_KEY = "leaderworkerset.sigs.k8s.io/group-key"
PAIRS = {
    "replicas": ("apps/v1", ("a",), ("a",), False),
    "ranks under any operator": ("example.com/v1", ("a",), ("a",), True),
    "two runs of a CronJob": ("batch/v1", ("a", {JOB: "a"}), ("b", {JOB: "b"}), False),
    "a JobSet's jobs": ("batch/v1", ("a", {JOB: "a", SET: "s"}), ("b", {JOB: "b", SET: "s"}), True),
    "a leader and a worker": ("apps/v1", ("a", {GROUP_KEY: "g"}), ("b", {GROUP_KEY: "g"}), True),
    "two leaders": ("apps/v1", ("a", {GROUP_KEY: "g"}), ("a", {GROUP_KEY: "h"}), False),
}


@pytest.mark.parametrize("case", PAIRS)
def test_ranks_are_one_run_and_replicas_are_not(case):
    api, first, second, is_one = PAIRS[case]

    runs = {owners.run_of(pod("1", api, *first)), owners.run_of(pod("2", api, *second))}
    assert (len(runs) == 1) == is_one
