"""Adds the tracer to the pods of a manifest."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpulab.errors import GpulabError
from gpulab.kube import aliases, delivery, manifests, yaml_edits
from gpulab.kube.delivery import Payload, Tracer
from gpulab.kube.kubectl import Object
from gpulab.kube.manifests import Document, Part, entries, has_tracer
from gpulab.kube.removal import UNDO, VARIABLES, VOLUMES, Before, remove_from
from gpulab.kube.yaml_edits import Edit, Style
from gpulab.kube.yaml_tree import Malformed, Node

# Whole GPUs, MIG slices, the shares of either, and Volcano's shares.
GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)|volcano\.sh/v?gpu-")


@dataclass(frozen=True)
class Choices:
    payload_for: Callable[[str], Payload]  # given the architecture that a pod selects, or ""
    claim: str | None = None
    settings: Mapping[str, str] = field(default_factory=delivery.CONTINUOUS.copy)
    containers: tuple[str, ...] = ()  # none: those that ask for a GPU


@dataclass
class Outcome:
    text: str = ""
    traced: list[tuple[str, str]] = field(default_factory=list)  # workload, container
    captures: list[tuple[str, ...]] = field(default_factory=list)  # the arguments of `capture`
    already: list[str] = field(default_factory=list)
    containers: list[str] = field(default_factory=list)  # the names that can be chosen
    cautions: list[str] = field(default_factory=list)


def inject(text: str, choices: Choices) -> Outcome:
    """Add the tracer to the chosen containers. A pod that has it is left as it is."""
    outcome = Outcome()
    printed: set[tuple[str, str]] = set()  # the ConfigMaps' names and namespaces

    def change(document: Document) -> str:
        body, root, written_out = aliases.write_out(
            document.text, lambda root: list(_nodes_to_edit(root, choices))
        )
        style = yaml_edits.style_of(body, root)
        outcome.cautions += _left_untraced(root, choices)
        for pod in manifests.pods(root):
            outcome.already += [pod.label] if has_tracer(pod.spec) else []
            outcome.containers += sorted(_names(pod.spec, "containers") - {""})
        outcome.containers += [key for part in manifests.parts(root) for key in _lone(part)]
        edits: list[tuple[Node, Edit]] = []
        ahead = ""
        for pod, containers in _chosen_containers(root, choices):
            _refuse_clashes(pod, containers)
            outcome.traced += [(pod.label, container.string("name")) for container in containers]
            outcome.captures.append(_capture_arguments(pod, choices.claim))
            outcome.cautions += _cautions(pod, containers, choices)
            tracer = _tracer_for(pod, choices)
            before = Before(anchors=[] if edits else written_out)
            edits += _add(body, style, pod, containers, tracer, choices.settings, before)
            for config_map in tracer.config_maps:
                if (key := (config_map["metadata"]["name"], pod.namespace)) not in printed:
                    printed.add(key)
                    ahead += _as_document(config_map, document, style)
        if not edits:
            return document.text
        # Where lists end together, the inner one's items come first.
        edits.sort(key=lambda edit: -edit[0].start)
        injected = yaml_edits.apply(body, [edit for _, edit in edits])
        _check(injected, document.text)
        return yaml_edits.apply(injected, [Edit(0, 0, ahead)])

    outcome.text = manifests.rewrite(text, change)
    return outcome


def _chosen_containers(root: Node, choices: Choices) -> Iterator[tuple[Part, list[Node]]]:
    for pod in manifests.parts(root):
        containers = [
            container
            for container in (entries(pod.spec, "containers") if manifests.is_pod(pod.spec) else [])
            if container.string("name") in choices.containers
            or (not choices.containers and _asks_for_gpu(container))
        ]
        containers += [one for key, one in _lone(pod).items() if key in choices.containers]
        if containers and not has_tracer(pod.spec):
            yield pod, containers


def _tracer_for(pod: Part, choices: Choices) -> Tracer:
    """Give each workload ConfigMaps of its own, so that it can be deleted together with them."""
    payload = choices.payload_for(pod.spec.string("nodeSelector", delivery.ARCHITECTURE_LABEL))
    config_maps = payload.config_maps(f"gpulab-{pod.kind.lower()}-{pod.name}", pod.namespace)
    return Tracer(config_maps, choices.claim, delivery.RUNS.get(pod.group, delivery.POD_RUN))


def _lone(part: Part) -> dict[str, Node]:
    return {key: each for key, each in part.lone_containers.items() if _asks_for_gpu(each)}


def _capture_arguments(pod: Part, claim: str | None) -> tuple[str, ...]:
    target = f"pvc/{claim}" if claim and pod.is_of_a_job else pod.label
    return (target, f"--namespace={pod.namespace}") if pod.namespace else (target,)


def _asks_for_gpu(container: Node) -> bool:
    return _has_gpus(container.get("resources"))


def _has_gpus(resources: Node | None) -> bool:
    bounds = [resources.get(bound) for bound in ("limits", "requests")] if resources else []
    return any(
        GPU_RESOURCE.match(name) and amount.data() not in (None, 0, "0")
        for bound in filter(None, bounds)
        for name, amount in bound.values().items()
    )


def _nodes_to_edit(root: Node, choices: Choices) -> Iterator[Node]:
    for pod, containers in _chosen_containers(root, choices):
        yield pod.spec.get("volumes") or pod.spec
        yield from (each.get(key) or each for each in containers for key in ("env", "volumeMounts"))


def _add(
    text: str,
    style: Style,
    pod: Part,
    containers: list[Node],
    tracer: Tracer,
    settings: Mapping[str, str],
    before: Before,
) -> list[tuple[Node, Edit]]:
    """Return the edits that add the tracer to a pod, each with the node that it extends."""
    additions = []
    for container in containers:
        name, own = container.string("name"), _names(container, "env")
        lists = tracer.for_container(name, settings)
        has_own_schedule = own & {"GPULAB_CAPTURE", "GPULAB_DURATION"}
        overruled = own | delivery.SCHEDULE if has_own_schedule else own
        lists["env"] = [variable for variable in lists["env"] if variable["name"] not in overruled]
        additions.append((name, container, lists))
        if own & VARIABLES:
            before.own[name] = sorted(own & VARIABLES)
    additions.append(("", pod.spec, tracer.for_pod()))

    for name, owner, lists in additions:
        for key in lists:
            if (node := owner.get(key)) and not entries(owner, key):
                before.empty[f"{name}/{key}"] = text[node.start : node.end]
    if before != Before():
        note = {"name": UNDO, "value": before.model_dump_json(exclude_defaults=True)}
        _, _, first_lists = additions[0]
        first_lists["env"].append(note)

    edits = []
    for _, owner, lists in additions:
        for key in list(lists):
            if node := owner.get(key):
                edits.append((node, yaml_edits.append(text, node, lists.pop(key), style)))
        if lists:
            edits.append((owner, yaml_edits.append(text, owner, lists, style)))
    return edits


def _names(owner: Node, key: str, name: str = "name") -> set[str]:
    return {entry.string(name) for entry in entries(owner, key)}


def _as_document(config_map: Object, following: Document, style: Style) -> str:
    if following.is_json:
        return json.dumps(config_map, indent=2) + "\n"
    return yaml_edits.block(config_map, style) + "---\n"


def _check(injected: str, original: str) -> None:
    """Refuse edits that cannot be undone: YAML has more forms than we can edit, such as `? key`."""
    try:
        is_sound = remove_from(injected) == remove_from(original)
    except Malformed:
        is_sound = False
    if not is_sound:
        raise Malformed("this object is written in a form that gpulab cannot edit", 0)


def _refuse_clashes(pod: Part, containers: list[Node]) -> None:
    for owner in (pod.spec, *containers):
        for path in (["securityContext"], ["resources", "limits"], ["resources", "requests"]):
            node = owner.get(*path)
            if node and not node.is_null and node.kind != "mapping":
                raise Malformed(f"{path[-1]} must be a mapping", node.start)
    taken = _names(pod.spec, "volumes") & VOLUMES
    for container in containers:
        if variables := _names(container, "env") & delivery.INJECTION.keys():
            raise GpulabError(
                f"{container.string('name')} in {pod.label} sets {min(variables)} already.",
                "A program can have one profiler at a time. Remove that variable.",
            )
        paths = {path.rstrip("/") for path in _names(container, "volumeMounts", "mountPath")}
        taken |= paths & {"/gpulab", delivery.TRACER, delivery.UNPACKED, delivery.TRACES}
    if taken:
        raise GpulabError(f"{pod.label} uses {min(taken)}, which the tracer needs.", "Rename it.")


def _cautions(pod: Part, containers: list[Node], choices: Choices) -> Iterator[str]:
    claim = choices.claim
    if pod.is_of_a_job and not claim:
        yield f"The traces of {pod.label} end with its pods. --claim NAME keeps them."
    for container in containers:
        where = f"{container.string('name')} in {pod.label}"
        if own := _names(container, "env") & {*VARIABLES, "GPULAB_CAPTURE"}:
            yield f"{where} keeps its own {', '.join(sorted(own))}."
        if container.get("resources", "limits", "ephemeral-storage"):
            yield f"The tracer and its traces count toward the ephemeral-storage limit of {where}."
        is_root = not delivery.user_of(pod.spec.data(), container.data())
        if claim and not is_root and not pod.spec.get("securityContext", "fsGroup"):
            yield f"{where} is not root: it may need securityContext.fsGroup to write to {claim}."


def _left_untraced(root: Node, choices: Choices) -> Iterator[str]:
    for pod in manifests.pods(root):
        for container in filter(_asks_for_gpu, entries(pod.spec, "initContainers")):
            where = f"{container.string('name')} in {pod.label}"
            yield f"{where} asks for a GPU, but init containers and sidecars are not traced."
    for part in manifests.parts(root):
        above, _, key = part.place.rpartition(".")
        is_traced = any(each.string("name") in VOLUMES for each in part.spec.items("volumeMounts"))
        if is_traced or not any(map(_has_gpus, part.spec.values().values())):
            continue
        where = f"in {part.place or 'its own fields'}, which is no pod template"
        said = f"{part.kind} {part.name} asks for a GPU, but {where}."
        if not (above and key.isidentifier() and _asks_for_gpu(part.spec)):
            yield said
        elif key not in choices.containers:
            yield f"{said} If {above} takes volumes, add --container {key}."
