"""The tracer's files on a host, in a pod or on a volume claim, and bringing them here."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpulab.errors import INVOKE, GpulabError, last_lines
from gpulab.hosts.host import Host
from gpulab.hosts.pod import PodHost
from gpulab.kube import claims, delivery
from gpulab.kube.kubectl import Cluster
from gpulab.kube.labs import SHELL_IMAGE
from gpulab.progress import stage, warn
from gpulab.units import format_bytes

NAME = re.compile(
    r"trace-(?:(?P<run>.*)@)?(?P<host>.*)-(?P<pid>\d+)-(?P<started>\d{15,20})"
    r"(?P<requested>-requested)?-\d+\.gpulab"
)


@dataclass(frozen=True)
class TraceFile:
    path: str
    run: str
    host: str
    pid: int
    started_ns: int
    is_requested: bool


def trace_files(paths: Iterable[str]) -> list[TraceFile]:
    """Parse the paths of the tracer's files, and pass over any others."""
    return [
        TraceFile(
            path, m["run"] or "", m["host"], int(m["pid"]), int(m["started"]), bool(m["requested"])
        )
        for path in sorted(paths)
        if (m := NAME.fullmatch(PurePosixPath(path).name))
    ]


def output_of(host: PodHost, *argv: str) -> list[str]:
    """Run a program in the pod, and return the lines that it prints."""
    complaints: list[str] = []
    with tempfile.TemporaryFile() as output:
        if host.run(argv, [], output, complaints.append):
            raise GpulabError(
                f"The traces in {host.name} cannot be reached.",
                "Check the volume's permissions and free space.",
                last_lines("\n".join(complaints)),
            )
        output.seek(0)
        return output.read().decode(errors="replace").splitlines()


def download(host: Host, cat: Sequence[str], files: Sequence[TraceFile], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with stage(f"Fetching the traces from {host.name}") as show:
        fetched = 0
        for file in files:
            path = folder / PurePosixPath(file.path).name
            complaints: list[str] = []
            with path.open("wb") as output:
                status = host.run([*cat, file.path], [], output, complaints.append)
            fetched += path.stat().st_size
            show(format_bytes(fetched))
            if status:  # the disk cap may have taken it meanwhile
                path.unlink()
                warn(f"A file could not be fetched: {' '.join(complaints)}")


def fetch_claim(
    cluster: Cluster,
    claim: str,
    folder: Path,
    container: str | None = None,
    image: str | None = None,
) -> list[TraceFile]:
    """Download the files of the run that began last: of all its pods, and their restarts."""
    with claims.reader(cluster, claim, image or SHELL_IMAGE) as pod:
        host = PodHost(f"pvc/{claim}", cluster, pod, claims.READER)
        listing = 'if [ -e "$0" ]; then find "$0" -type f; fi'
        place = f"{delivery.TRACES}/{delivery.FOLDER}/{container or ''}"
        files = trace_files(output_of(host, "sh", "-c", listing, place))
        if not files:
            raise GpulabError(
                f"pvc/{claim} holds no traces{f' of {container}' if container else ''}.",
                f"Run a pod that was made with `{INVOKE} inject --claim {claim}`. If one ran, see "
                "its log, and check that the tracer's ConfigMaps are in its namespace.",
            )
        began: dict[str, int] = {}
        for file in files:
            began[file.run] = min(file.started_ns, began.get(file.run, file.started_ns))
        newest = max(began, key=began.__getitem__)
        files = [file for file in files if file.run == newest]
        download(host, ["cat"], files, folder)
    return files
