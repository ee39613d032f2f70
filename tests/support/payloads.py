"""What traced pods are given, without a cluster."""

import base64
from dataclasses import replace

from gpulab.kube.delivery import TRACER_FILE, Payload
from gpulab.kube.injection import Choices

# For tests of manifests, in which nothing runs.
TINY = Payload(b"loader", b"courier", {TRACER_FILE: b"tracer"})


def choices_of(payload=TINY, **fields):
    return Choices(lambda _: payload, **fields)


def mount(config_maps, root):
    """Make the folders that a pod has in /gpulab, and return the path that CUDA is given."""
    for name in ("tracer", "unpacked"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for config_map in config_maps:
        for name, content in config_map["binaryData"].items():
            (root / "tracer" / name).write_bytes(base64.b64decode(content))
            (root / "tracer" / name).chmod(0o755)
    return root / "tracer" / TRACER_FILE


def for_another_machine(payload):
    """Mark the loader and the courier as being for IBM's S/390."""

    def marked(elf):
        return elf[:18] + (22).to_bytes(2, "little") + elf[20:]

    return replace(payload, loader=marked(payload.loader), courier=marked(payload.courier))
