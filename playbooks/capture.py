"""`invoke capture`: a session from a program that `launch` or `inject` gave the tracer."""

import contextlib
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpulab.errors import INVOKE, GpulabError
from gpulab.hosts import launched, traced_pods
from gpulab.hosts.trace_files import TraceFile, download, fetch_claim
from gpulab.hosts.traced_pods import TARGETS, TracedPod
from gpulab.progress import if_interrupted, stage, warn
from gpulab.readers.trace import PATTERN, read_traces
from gpulab.session.database import Database
from gpulab.session.folder import TABLES, check_out_folder, create_folder
from gpulab.session.manifest import Details, Manifest, Pass, Workload
from gpulab.session.summary_format import Summary
from gpulab.session.tables import TableWriter
from gpulab.units import parse_count, parse_duration
from playbooks.analyze import write_report
from playbooks.targets import clusters
from playbooks.targets.connect import connect
from playbooks.targets.pod_flags import IMAGE, checked

Traced = TracedPod | launched.Node
CLAIM_KINDS = ("pvc", "persistentvolumeclaim", "persistentvolumeclaims")
PASS = "trace"
# A tracer looks for a request five times a second, and waits up to five for the GPU's queue.
ANSWER_SECONDS = 15
POLL_SECONDS = 0.2
TRACE_MORE = "Capture while it has work, or for longer. Pods that end need a longer --duration."
ADD_CUPTI = (
    "The image has no libcupti. Add it there, or deliver it for your version of CUDA: "
    f"{INVOKE} inject FILE --cupti 12 (or 13)"
)


def capture(
    target: str,
    seconds: str = "30",
    container: str | None = None,
    context: str | None = None,
    namespace: str | None = None,
    out: str | None = None,
    image: str | None = None,
    host: str | None = None,
) -> Summary:
    has_unit = seconds.strip()[-1:].isalpha()
    length = parse_count("--seconds", str(parse_duration(seconds)) if has_unit else seconds)
    check_out_folder(out)
    if "/" in target and not host:
        return _from_cluster(target, length, container, context, namespace, out, image)
    if "/" in target or container or context or namespace or image:
        raise GpulabError(
            f"{target} is in Kubernetes, which has no --host."
            if "/" in target
            else f"{target!r} does not name a kind and an object.",
            f"{TARGETS} For a program that `launch` started, give only its name and --host.",
        )
    return _from_host(launched.checked(target), length, host or "local", out)


def _from_host(name: str, length: int, host: str, out: str | None) -> Summary:
    with connect(host) as reached, staging() as fetched:
        with if_interrupted(lambda: f"{name} runs on, as it did before."):
            record(launched.find(reached.agent, name), length, fetched)
        folder = keep(fetched, out, name)
    details = Details(captured_with=shlex.join(["invoke", "capture", name, "--host", host]))
    workload = Workload(file=name, details=details)
    manifest = Manifest(workload=workload, host_name=reached.agent.host.name)
    return report(folder, manifest, "Capture while it has work, or for longer.")


def _from_cluster(
    target: str,
    length: int,
    container: str | None,
    context: str | None,
    namespace: str | None,
    out: str | None,
    image: str | None,
) -> Summary:
    kind, _, name = target.strip().partition("/")
    if not re.fullmatch(r"[A-Za-z][\w.-]*", kind) or not name:
        raise GpulabError(f"{target!r} does not name a kind and an object.", TARGETS)
    checked(f"The name in {target}", name)
    container, image = checked("--container", container), checked("--image", image, IMAGE)
    lab = clusters.lab_unless(context)
    cluster = clusters.cluster_of(lab, context, checked("--namespace", namespace))

    with if_interrupted(lambda: clusters.bill_of(lab)), staging() as fetched:
        if kind.lower() in CLAIM_KINDS:
            fetch_claim(cluster, name, fetched, container, image)
        else:
            with if_interrupted(lambda: f"{target} runs on, as it did before."):
                record(traced_pods.find(cluster, kind, name, container), length, fetched)
        folder = keep(fetched, out, target)
    details = Details(captured_with=cluster.typed("invoke", "capture", target))
    manifest = Manifest(workload=Workload(file=target, details=details), host_name=cluster.name)
    try:
        return report(folder, manifest, TRACE_MORE)
    except GpulabError as error:
        if "cannot load libcupti" in error.evidence:
            error.next_step = ADD_CUPTI
        raise


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """Yield a folder where traces wait until all have come, so that a failure leaves no session."""
    with tempfile.TemporaryDirectory(prefix="gpulab-") as scratch:
        yield Path(scratch) / PASS


def keep(fetched: Path, out: str | None, label: str) -> Path:
    folder = create_folder(out, label)
    shutil.move(fetched, folder / PASS)
    return folder


def record(places: Sequence[Traced], seconds: int, folder: Path) -> None:
    with stage("Checking that the tracer is loaded") as show:
        earlier = {file for place in places for file in place.await_files(show)}
    scheduled = [place for place in places if place.has_schedule]
    if left := max((place.requested_seconds() for place in scheduled), default=0):
        raise GpulabError(
            "Another capture of this program is under way.", f"Try again in {left} s."
        )

    def answers(place: Traced) -> list[TraceFile]:
        return [file for file in place.files() if file.is_requested and file not in earlier]

    expires = f"The tracer stops this capture by itself within {seconds + ANSWER_SECONDS} s."
    try:
        with if_interrupted(lambda: expires), stage(f"Tracing for {seconds} s"):
            for place in scheduled:
                place.request(seconds + ANSWER_SECONDS)
            silent = _await(scheduled, lambda place: bool(answers(place)))
            for place in silent:
                error = place.explain_silence("no longer uses CUDA", "Try again while it does.")
                # A shared folder also knows the machines of earlier runs.
                if silent == scheduled or isinstance(place, TracedPod):
                    raise error
                warn(f"{error.cause} That machine is left out.")
            for place in scheduled:
                place.request(seconds)
            time.sleep(seconds)
            _await(scheduled, lambda place: _has_moved_on(place.files(), earlier))
    except BaseException:
        for place in scheduled:
            with contextlib.suppress(GpulabError):  # the request expires by itself too
                place.request(0)
        raise
    for place in places:
        if not place.has_schedule:
            warn(
                f"{place.host.name} is not in continuous mode, so this is all that it has recorded."
            )
        files = _of_newest_run(answers(place)) if place.has_schedule else place.files()
        download(place.host, place.cat, files, folder)


def report(folder: Path, manifest: Manifest, if_empty: str = TRACE_MORE) -> Summary:
    """Read the tracer's files in the session's folder `trace`, and write the report."""
    manifest.passes[PASS] = Pass(state="imported")
    with manifest.tracking(folder):
        with stage("Reading the traces"), TableWriter(folder / PASS / TABLES) as tables:
            read_traces(sorted((folder / PASS).glob(PATTERN)), tables)
        session = Database(folder)
        if not session.query("FROM kernels LIMIT 1"):
            raise GpulabError(
                f"No kernel ran in {manifest.workload.label} while it was traced.",
                if_empty,
                "\n".join(row["message"] for row in session.query("FROM warnings")),
            )
        return write_report(folder, manifest)


def _of_newest_run(files: list[TraceFile]) -> list[TraceFile]:
    """Jobs that were launched under one name all answer."""
    runs = sorted({file.run for file in files})
    if len(runs) > 1:
        warn(f"{len(runs)} jobs of this name are running. This is the one that was launched last.")
    return [file for file in files if file.run == runs[-1]]


def _has_moved_on(files: list[TraceFile], earlier: set[TraceFile]) -> bool:
    """Return whether each tracer has begun its next trace, and so has written the requested one."""
    latest = {
        (file.host, file.pid): file for file in sorted(files, key=lambda file: file.started_ns)
    }
    return not any(file.is_requested and file not in earlier for file in latest.values())


def _await(places: Sequence[Traced], condition: Callable[[Traced], bool]) -> list[Traced]:
    """Wait for a condition in each place, and return those where it did not come true in time."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while (
        places := [place for place in places if not condition(place)]
    ) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return list(places)
