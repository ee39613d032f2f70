"""`invoke inject`: a manifest in, and the same with the tracer out."""

import functools
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpulab.errors import INVOKE, GpulabError, suggest
from gpulab.kube import injection, removal
from gpulab.kube.delivery import COMPONENT, CONTINUOUS, USUAL_ARCHITECTURE, Payload, labels
from gpulab.progress import say, warn
from gpulab.readers.opening import text_encoding
from gpulab.units import parse_duration
from playbooks.targets import portable
from playbooks.targets.pod_flags import checked

SIZE = r"(?i)[1-9]\d{0,5}(\.\d+)? ?[mg]i?b?|0\.[1-9]\d* ?gi?b?", "Give a size such as 500MB or 2Gi."
CUDA = "|".join(portable.CUPTI_WHEELS), "Give your program's version of CUDA: 12 or 13."
ARCHITECTURE = "|".join(portable.MACHINES), "Give the nodes' architecture: amd64 or arm64."


def inject(
    file: str,
    undo: bool = False,
    claim: str | None = None,
    containers: Sequence[str] = (),
    duration: str | None = None,
    every: str | None = None,
    max_disk: str | None = None,
    cupti: str | None = None,
    arch: str | None = None,
) -> None:
    claim = checked("--claim", claim)
    cupti, arch = checked("--cupti", cupti, CUDA), checked("--arch", arch, ARCHITECTURE)
    settings = _schedule(duration, every)
    cap = checked("--max-disk", max_disk, SIZE)
    settings["GPULAB_MAX_DISK"] = cap or CONTINUOUS["GPULAB_MAX_DISK"]
    text = _read(file)

    @functools.cache
    def payload_for(selected: str) -> Payload:
        wanted = arch or (selected if selected in portable.MACHINES else USUAL_ARCHITECTURE)
        return portable.payload(portable.MACHINES[wanted], cupti)

    if undo:
        text = _take_out(text)
    else:
        if any([claim, containers, duration, every, max_disk, cupti, arch]):
            text = removal.undo(text)  # a pod that has the tracer gets it anew
        text = _add(text, injection.Choices(payload_for, claim, settings, tuple(containers)))
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def _add(text: str, choices: injection.Choices) -> str:
    outcome = injection.inject(text, choices)
    for caution in dict.fromkeys(outcome.cautions):
        warn(caution)
    names = dict.fromkeys(outcome.containers)
    if not (names or outcome.traced or outcome.already):
        raise GpulabError(
            "Nothing here has a pod template: a list of containers, with their images.",
            "If its pods are made from another object, such as a training runtime, inject that.",
        )
    if unknown := set(choices.containers) - names.keys():
        name = min(unknown)
        raise GpulabError(f"No pod has a container named {name}.", suggest(name, names))
    if not outcome.traced and not outcome.already:
        raise GpulabError(
            "No container of a pod template asks for a GPU.",
            "To trace one that gets its GPU in another way, add --container NAME. "
            f"Choose from: {', '.join(names)}.",
        )
    for (workload, container), count in Counter(outcome.traced).items():
        places = f", in {count} templates" if count > 1 else ""
        say(f"{workload}: added the tracer to {container or 'its container'}{places}.")
    for workload in dict.fromkeys(outcome.already):
        say(f"{workload} has the tracer already.")
    for capture in dict.fromkeys(outcome.captures):
        say(f"Once it is applied: {INVOKE} capture {shlex.join(capture)}")
    return outcome.text


def _take_out(text: str) -> str:
    without = removal.undo(text)
    if without == text:
        say("Nothing here has the tracer.")
    else:
        ours = ",".join(f"{key}={value}" for key, value in labels(COMPONENT).items())
        say(f"Took the tracer out. Once no pod needs it: kubectl delete configmap -l {ours}")
    return without


def _read(file: str) -> str:
    shown = "Standard input" if file == "-" else file
    path = Path(file).expanduser()
    if file != "-" and (path.is_dir() or not path.exists()):
        raise GpulabError(
            f"{file} is not a file.",
            f"Give one manifest, or pipe several in: kubectl kustomize . | {INVOKE} inject -",
        )
    content = sys.stdin.buffer.read() if file == "-" else path.read_bytes()
    try:
        text = content.decode(text_encoding(content))
    except UnicodeError as error:
        raise GpulabError(f"{shown} is not text.", "Save it as UTF-8.", str(error)) from None
    if not text.strip():
        raise GpulabError(f"{shown} is empty.", "Give a Kubernetes manifest, in YAML or JSON.")
    return text


def _schedule(duration: str | None, every: str | None) -> dict[str, str]:
    duration = (duration or "").strip().lower()
    if duration == "all" and not every:
        return {}
    duration, every = duration or CONTINUOUS["GPULAB_DURATION"], every or CONTINUOUS["GPULAB_EVERY"]
    if duration == "all" or not 0 < _milliseconds(duration) < _milliseconds(every):
        raise GpulabError(
            f"A window of {duration} cannot open every {every}.",
            "Give a --duration that is shorter than --every, or --duration all by itself.",
        )
    times = {"GPULAB_DURATION": _milliseconds(duration), "GPULAB_EVERY": _milliseconds(every)}
    return {name: f"{ms}ms" if ms % 1000 else f"{ms // 1000}s" for name, ms in times.items()}


def _milliseconds(text: str) -> int:
    if short := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(m?s)", text.strip().lower()):
        return round(float(short[1]) * (1 if short[2] == "ms" else 1000))
    return parse_duration(text) * 1000
