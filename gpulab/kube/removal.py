"""Takes the tracer out of a manifest.

It goes by names, so it also works on a file that was edited since, or came back from the cluster.
"""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from gpulab.kube import aliases, delivery, manifests, yaml_edits
from gpulab.kube.manifests import Part, entries
from gpulab.kube.yaml_edits import Edit
from gpulab.kube.yaml_tree import Malformed, Node, parse

VOLUMES = {delivery.TRACER_VOLUME, delivery.UNPACKED_VOLUME, delivery.TRACES_VOLUME}
VARIABLES = {*delivery.INJECTION, *delivery.CONTINUOUS, "GPULAB_TRACE_DIR", "GPULAB_RUN"}
UNDO = "GPULAB_UNDO"
# Manifests that an earlier release injected are still in clusters and repositories.
OLD_CONTAINER, OLD_VOLUME = "gpulab-installer", "gpulab-source"


class Before(BaseModel):
    """What cannot be told from an injected pod. One of its containers carries it, if needed."""

    own: dict[str, list[str]] = {}  # container: the variables that it set itself
    empty: dict[str, str] = {}  # CONTAINER/KEY or /KEY: how an empty list was spelled
    anchors: list[aliases.Alias] = []  # the aliases that were written out


def undo(text: str) -> str:
    return manifests.rewrite(text, lambda document: remove_from(document.text))


def remove_from(document: str) -> str | None:
    """Return a document without the tracer, or None if the whole document is ours."""
    root = parse(document)
    if _is_our_config_map(root):
        return None
    edits: list[Edit] = []
    gone: dict[Node, list[Node]] = defaultdict(list)  # a list's items, or a mapping's keys
    written_out = []
    for pod in manifests.pods(root):
        if not manifests.has_tracer(pod.spec):
            continue
        before = _read_undo_note(pod)
        written_out += before.anchors
        for name, owner, key, names in _additions(pod, before):
            ours, pair = _named(owner, key, names), owner.pair(key)
            if not ours or not pair:
                continue
            holder, key_node, items = pair
            spelling = before.empty.get(f"{name}/{key}")
            if items.target or any(item not in items.children for item in ours):
                raise Malformed("an alias repeats a part of the tracer; write it out", items.start)
            if len(ours) < len(items.children):
                gone[items] += ours
            elif spelling is not None and items.is_flow:
                start = items.start if spelling else document.index(":", key_node.end) + 1
                edits.append(Edit(start, items.end, spelling))
            else:
                gone[holder].append(key_node)
    for node, its in gone.items():
        edits += yaml_edits.remove(document, node, its)
    document = yaml_edits.apply(document, edits)
    return aliases.put_back(document, written_out) if written_out else document


def _additions(pod: Part, before: Before) -> Iterator[tuple[str, Node, str, set[str]]]:
    if any(each.string("name") == OLD_CONTAINER for each in pod.spec.items("initContainers")):
        yield "", pod.spec, "initContainers", {OLD_CONTAINER}
    yield "", pod.spec, "volumes", VOLUMES | {OLD_VOLUME}
    for container in _traced_containers(pod, "containers"):
        name = container.string("name")
        yield name, container, "env", {*VARIABLES, UNDO} - set(before.own.get(name, []))
        yield name, container, "volumeMounts", VOLUMES


def _traced_containers(pod: Part, *keys: str) -> list[Node]:
    containers = [each for key in keys for each in pod.spec.items(key)]
    containers += pod.lone_containers.values()
    return [each for each in containers if _named(each, "volumeMounts", VOLUMES)]


def _read_undo_note(pod: Part) -> Before:
    carriers = _traced_containers(pod, "containers", "initContainers")
    notes = [note for each in carriers for note in _named(each, "env", {UNDO})]
    try:
        return Before.model_validate_json(notes[0].string("value")) if notes else Before()
    except ValidationError:
        raise Malformed(f"{UNDO} is damaged; remove it", notes[0].start) from None


def _named(owner: Node, key: str, names: set[str]) -> list[Node]:
    return [entry for entry in entries(owner, key) if entry.string("name") in names]


def _is_our_config_map(node: Node) -> bool:
    ours = delivery.labels(delivery.COMPONENT)
    has_our_labels = all(node.string("metadata", "labels", key) == ours[key] for key in ours)
    return has_our_labels and node.string("kind") == "ConfigMap"
