"""invoke submit: run training as a traced job, follow it, and bring back one session."""

import re
import sys
from secrets import token_hex
from typing import Any

from gpulab.errors import INVOKE, GpulabError
from gpulab.hosts.trace_files import fetch_claim
from gpulab.kube import jobs, training_job, yaml_edits
from gpulab.kube.following import follow
from gpulab.kube.kubectl import Cluster, Object
from gpulab.kube.training_job import Record, Training
from gpulab.lab.formatting import format_duration, format_price
from gpulab.progress import if_interrupted, say
from gpulab.session.folder import check_out_folder
from gpulab.session.manifest import Manifest, Plan, Pod, Workload
from gpulab.session.summary_format import Summary
from gpulab.units import parse_count, parse_duration
from playbooks import capture
from playbooks.staging import secrets, training_script
from playbooks.targets import clusters, portable
from playbooks.targets.clusters import Place

USUAL_SECONDS = 4 * 3600
# We and Kubernetes add to the name, and must stay within 63 characters.
NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
FELL_BACK = "the data is synthetic"  # as workloads/mnist.py says it
TRACE_MORE = "Train for longer, or widen the tracer's windows: --env GPULAB_DURATION=100s"


def submit(
    workload: Workload | None,
    pod: Pod | None,
    steps: str | None,
    nodes: str,
    name: str | None,
    timeout: str | None,
    dry_run: bool,
    out: str | None,
) -> Summary | dict[str, list[Object]]:
    """Start a job and follow it. With a name and no workload, go on following that job."""
    pod, count = pod or Pod(), parse_count("--nodes", nodes)
    seconds = max(1, parse_duration(timeout)) if timeout else None
    if name:
        _check_name(name)
    check_out_folder(out)
    if workload:
        secrets.take_out(workload, Plan())
    program = training_script.arguments(workload, steps) if workload else []
    lab = clusters.lab_unless(pod.context)
    cluster = clusters.cluster_of(lab, pod.context, pod.namespace)

    with if_interrupted(lambda: clusters.bill_of(lab)):
        if name and not dry_run and (job := cluster.get(training_job.JOB, name)):
            _require_same(name, jobs.record_of(job).workload, workload)
            return _see_through(cluster, job, False, out)
        if not workload:
            raise GpulabError(
                f"Namespace {cluster.namespace} has no job {name} to follow.",
                "To start it, or to resume from its checkpoint, add --model or --command.",
            )
        place = clusters.place(cluster, lab, pod, nodes=count)
        seconds = seconds or (place.lab.run_limit_seconds if place.lab else USUAL_SECONDS)
        record = Record(workload=workload, pod=pod, nodes=count, seconds=seconds, lab=place.record)
        name = name or f"{workload.model or 'train'}-{token_hex(3)}"
        payload = portable.payload(portable.MACHINES[place.offer.architecture])
        wanted = Training(
            name, record, program, place.offer, payload, storage_class=place.storage_class
        )
        if dry_run:
            return _manifests(wanted, cluster)
        return _see_through(cluster, _start(place, wanted), True, out)


def remove(
    name: str | None, context: str | None, namespace: str | None, dry_run: bool
) -> dict[str, list[str]]:
    if dry_run or not name:
        raise GpulabError("--remove needs --name, and has no dry run.", "Nothing was removed.")
    _check_name(name)
    cluster = clusters.choose(context, namespace)
    with if_interrupted(lambda: _may_remain(cluster, name)):
        removed = jobs.remove(cluster, name)
    if not removed:
        cause = f"Namespace {cluster.namespace} has nothing of a job {name}."
        raise GpulabError(cause, "Check --name and --namespace.")
    return {"removed": removed}


def print_result(result: Any) -> None:
    if "manifests" in result:
        documents = (yaml_edits.block(each, yaml_edits.Style()) for each in result["manifests"])
        # As bytes, which the locale cannot change.
        sys.stdout.buffer.write("---\n".join(documents).encode(errors="backslashreplace"))
    elif "removed" in result:
        print("\n".join(f"Removed {each}" for each in result["removed"]))
    else:
        from gpulab.report.terminal import print_summary

        print_summary(result)


def _check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise GpulabError(
            f"--name cannot be {name!r}.",
            "Give up to 40 lower-case letters, digits and hyphens, starting with a letter.",
        )


def _require_same(name: str, recorded: Workload, asked: Workload | None) -> None:
    if asked and asked.model_dump() != recorded.model_dump():
        raise GpulabError(
            f"Job {name} exists, and runs {recorded.label} with other settings.",
            "Give another --name, or only --name to follow it.",
        )
    say(f"Following job {name}, as it was submitted.")


def _manifests(wanted: Training, cluster: Cluster) -> dict[str, list[Object]]:
    if names := wanted.record.workload.secrets:
        say(f"Left out: the Secret {wanted.name}-secrets, with the keys {', '.join(names)}.")
    manifests = [*wanted.claims(), *wanted.config_maps(), *wanted.services(), *wanted.jobs()]
    for each in manifests:
        each["metadata"]["namespace"] = cluster.namespace
    return {"manifests": manifests}


def _start(place: Place, wanted: Training) -> Object:
    record, worst = wanted.record, ""
    values = secrets.values(record.workload)
    place.announce(record.pod.gpus)
    if place.pool:
        price = place.pool.hourly_price_usd * record.nodes * record.seconds / 3600
        worst = f", or about {format_price(price)}"
    nodes = f"{record.nodes} nodes" if record.nodes > 1 else "one node"
    say(f"Job {wanted.name} runs on {nodes} for at most {format_duration(record.seconds)}{worst}.")
    with if_interrupted(lambda: _may_remain(place.cluster, wanted.name)):
        job = jobs.create(place.cluster, wanted, values)
        place.wake_for(job)
    return job


def _see_through(cluster: Cluster, job: Object, is_new: bool, out: str | None) -> Summary:
    name, record = job["metadata"]["name"], jobs.record_of(job)
    nodes = range(record.nodes)
    claims = [training_job.claim_of(name, node) for node in nodes]
    again = _follow_command(cluster, name)
    state = (
        f"goes on. Its GPUs bill until it ends, at most {format_duration(record.seconds)} after it "
        "began, and its disks until they are removed"
    )

    def what_is_left() -> str:
        return f"Job {name} {state}.\n  Follow it: {again}\n  Remove it: {again} --remove"

    try:
        with if_interrupted(what_is_left):
            if failure := follow(cluster, job, is_new):
                kept = claims
            else:
                state = "has finished, and holds no GPU. Its disks bill until they are removed"
                summary, kept = _fetch(cluster, name, claims, record, out), claims[:1]
            cluster.delete(training_job.JOB, *(training_job.job_of(name, node) for node in nodes))
            cluster.delete(jobs.CLAIM, *claims[len(kept) :])
    except GpulabError as error:
        error.next_step += f"\n{what_is_left()}"
        raise
    say(
        f"The job holds no GPU now. Its checkpoint and traces stay on pvc/{', pvc/'.join(kept)}, "
        f"and {training_job.DISK_GB * len(kept)} GB bill until: {again} --remove"
    )
    if failure:
        raise failure
    return summary


def _fetch(
    cluster: Cluster, name: str, claims: list[str], record: Record, out: str | None
) -> Summary:
    """Make a session of the traces on each claim, which are of its node's last attempt."""
    workload = record.workload
    workload.details["submit"] = [("nodes", record.nodes), *record.pod.flags()]
    if workload.model == "mnist":
        is_asked_for = workload.options.get("data") == "synthetic"
        is_synthetic = is_asked_for or FELL_BACK in jobs.log_head(cluster, name)
        workload.details["synthetic_fallback"] = is_synthetic
    manifest = Manifest(workload=workload, host_name=cluster.name, lab=record.lab)
    with capture.staging() as fetched:
        for claim in claims:
            fetch_claim(cluster, claim, fetched)
        folder = capture.keep(fetched, out, name)
    return capture.report(folder, manifest, TRACE_MORE)


def _follow_command(cluster: Cluster, name: str) -> str:
    return cluster.typed(INVOKE, "submit", f"--name={name}")


def _may_remain(cluster: Cluster, name: str) -> str:
    removal = f"{_follow_command(cluster, name)} --remove"
    return f"A part of job {name} may remain, and bill. To be sure: {removal}"
