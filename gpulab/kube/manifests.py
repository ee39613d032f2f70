"""A file of Kubernetes objects: its documents, and the pod templates in them."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpulab.errors import INVOKE, GpulabError
from gpulab.kube.delivery import TRACER_VOLUME, TRACES_VOLUME
from gpulab.kube.yaml_tree import Malformed, Node

SEPARATOR = re.compile(r"^---[ \t]*(?:#.*)?\r?(?:\n|\Z)", re.MULTILINE)
CHECK = "Correct it. `kubectl apply --dry-run=server` checks a manifest."
# For a document that cannot be read: what in it may be why.
ADVICE = {
    r"\{\{": f"Render a template first: helm template ... | {INVOKE} inject -",
    r"\r(?!\n)": "Its lines end in CR alone. Save it with LF or CRLF.",
    "\xa0": "It has a no-break space, as text copied from a page does. Make that a plain one.",
    "(?m)^```": "Remove the lines of ``` around it.",
    r"(?m)^ *\t": "Indent YAML with spaces, not tabs.",
}
# No pod template is under these keys: at an object's top, and anywhere in it.
SKIPPED_AT_TOP, SKIPPED = {"metadata", "status"}, {"openAPIV3Schema"}


@dataclass(frozen=True)
class Document:
    text: str
    separator: str  # what stands between it and the next
    line: int
    is_json: bool = False


@dataclass(frozen=True)
class Part:
    """A mapping somewhere in an object, such as a pod's spec."""

    group: str  # these four are the object's
    kind: str
    name: str
    namespace: str
    place: str  # such as spec.tasks[0].template.spec
    spec: Node

    @property
    def label(self) -> str:
        """The object as kubectl takes it. A custom kind may share its name with another."""
        group = f".{self.group}" if "." in self.group else ""
        return f"{self.kind.lower()}{group}/{self.name}"

    @property
    def is_of_a_job(self) -> bool:
        return "job" in f"{self.kind} {self.place}".lower()

    @property
    def lone_containers(self) -> dict[str, Node]:
        """What may be a container outside any list, as KServe's predictor.model is, by its key."""
        values = self.spec.values() if self.place else {}
        return {key: value for key, value in values.items() if value.get("resources")}


def split(text: str) -> list[Document]:
    """Split as kubectl does: JSON objects that follow each other, or YAML between lines of ---."""
    json_ends = _json_ends(text)
    gaps = [(end, end) for end in json_ends[:-1]] or [m.span() for m in SEPARATOR.finditer(text)]
    documents, start, line = [], 0, 1
    for end, following in [*gaps, (len(text), len(text))]:
        documents.append(Document(text[start:end], text[end:following], line, bool(json_ends)))
        line += text.count("\n", start, following)
        start = following
    return documents


def rewrite(text: str, change: Callable[[Document], str | None]) -> str:
    """Apply `change` to each document. One for which it returns None is removed."""
    pieces = []
    for document in split(text):
        newline = "\r\n" if "\r\n" in document.text else "\n"
        missing = "" if document.text.endswith("\n") else newline
        try:
            changed = change(replace(document, text=document.text + missing))
        except Malformed as error:
            line = document.line + document.text.count("\n", 0, error.position)
            hints = (advice for sign, advice in ADVICE.items() if re.search(sign, document.text))
            raise GpulabError(f"Line {line}: {error}.", next(hints, CHECK)) from None
        if changed is not None:
            pieces += [changed.removesuffix(missing), document.separator]
    return "".join(pieces)


def _objects(node: Node, api: str = "", kind: str = "") -> Iterator[tuple[str, str, Node]]:
    """Yield the API group, kind and node of a document's object, or of each in its List."""
    if node.is_null:
        return
    api, kind = node.string("apiVersion") or api, node.string("kind") or kind
    if not api or not kind:
        raise Malformed("this is no Kubernetes object: it needs apiVersion and kind", node.start)
    if kind.endswith("List") and node.get("items"):
        for item in entries(node, "items"):
            yield from _objects(item, api, kind.removesuffix("List"))
    else:
        yield api.rpartition("/")[0], kind, node


def parts(root: Node) -> Iterator[Part]:
    """Yield every mapping that could be a pod's spec, in the order of the text."""
    for group, kind, top in _objects(root):
        name = top.string("metadata", "name") or top.string("metadata", "generateName")
        owner = group, kind, name, top.string("metadata", "namespace")
        ahead = [("", top)]
        while ahead:
            place, node = ahead.pop()
            if node.kind == "mapping":
                yield Part(*owner, place, node)
            skipped = SKIPPED if place else SKIPPED_AT_TOP
            skipped = skipped | {"containers", "initContainers"} if is_pod(node) else skipped
            inner = [(f"{place}[{index}]", item) for index, item in enumerate(node.items())]
            inner += [(f"{place}.{k}", v) for k, v in node.values().items() if k not in skipped]
            ahead += [(where.lstrip("."), value) for where, value in reversed(inner)]


def pods(root: Node) -> list[Part]:
    return [part for part in parts(root) if is_pod(part.spec)]


def is_pod(node: Node) -> bool:
    """Return whether a mapping lists containers, and not a patch's names or a policy's patterns."""
    return has_tracer(node) or any(
        (each.get("image") or (each.get("name") and each.get("resources")))
        and not re.search("[*?]", each.string("name") + each.string("image"))
        for each in node.items("containers")
    )


def has_tracer(pod: Node) -> bool:
    return {TRACER_VOLUME, TRACES_VOLUME} <= {each.string("name") for each in pod.items("volumes")}


def entries(owner: Node, key: str) -> list[Node]:
    """Return the mappings in a list that may be null or missing."""
    node = owner.get(key)
    if not node or node.is_null:
        return []
    if node.kind != "list" or any(item.kind != "mapping" for item in node.items()):
        raise Malformed(f"{key} must be a list of mappings", node.start)
    return node.items()


def _json_ends(text: str) -> list[int]:
    """Return where each object ends, with the space after it, if all of the text is JSON."""
    ends, at = [], _skip_space(text, 0)
    while text.startswith("{", at):
        try:
            at = _skip_space(text, json.JSONDecoder().raw_decode(text, at)[1])
        except (ValueError, RecursionError):
            return []
        ends.append(at)
    return ends if at == len(text) else []


def _skip_space(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip())
