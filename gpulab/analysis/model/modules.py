"""Forward and backward time by module, as a tree in which repeated layers are one row."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpulab.analysis import causes
from gpulab.analysis.model.operators import OperatorTimes
from gpulab.analysis.sources import Sources
from gpulab.analysis.stack_meaning import Meanings
from gpulab.session.summary_format import ModuleTime
from gpulab.session.tables import MODULE_PREFIX

NO_MODULE = "(no module)"
MOST_ROWS = 300
KERNELS_BY_STACK = "SELECT stack, sum(total_ns) AS ns FROM measured_kernels GROUP BY ALL ORDER BY 1"
# We name a module by its path and class. PyTorch's own traces number it among those of its class.
OURS = re.compile(r"(.+) \(([^()]+)\)", re.DOTALL)
THEIRS = re.compile(r"_\d+$")


@dataclass
class Node:
    name: str
    kind: str = ""
    times: Counter[str] = field(default_factory=Counter)
    instances: set[str] = field(default_factory=set)
    children: dict[str, "Node"] = field(default_factory=dict)


def gpu_modules(times: OperatorTimes, scale: float) -> list[ModuleTime]:
    rows = times.session.query(KERNELS_BY_STACK)
    return module_tree(times.sources, ((row["stack"], row["ns"] * scale) for row in rows))


def own_times(tree: list[ModuleTime]) -> list[tuple[ModuleTime, int]]:
    """Give each module its time without that of those that it calls."""
    times = [module["forward_ns"] + module["backward_ns"] for module in tree]
    own, callers = list(times), list[int]()
    for place, module in enumerate(tree):
        del callers[module["depth"] :]
        if callers:
            own[callers[-1]] -= times[place]
        callers.append(place)
    return [(module, ns) for module, ns in zip(tree, own, strict=True) if ns > 0]


def module_tree(sources: Sources, costs: Iterable[tuple[int | None, float]]) -> list[ModuleTime]:
    """List each module before those that it calls. Its times include theirs."""
    labels = {f["function"] for f in sources.frames.values() if _is_module(f["function"])}
    if not labels:
        return []
    matches = filter(None, (OURS.fullmatch(_bare(label)) for label in labels))
    folded = fold({match[1]: match[2] for match in matches})
    root, meanings = Node(""), Meanings(sources)
    known: dict[str, Node] = {}
    for stack, ns in costs:
        is_backward = meanings.of(stack).phase == causes.BACKWARD
        frames = [f["function"] for f in sources.outwards(stack) if _is_module(f["function"])]
        parent, passed = root, set()
        for label in map(_bare, reversed(frames)) if frames else [NO_MODULE]:
            if ours := OURS.fullmatch(label):
                name, kind = folded[ours[1]], ours[2]
            else:
                kind = THEIRS.sub("", label)
                name = f"{parent.name}.{kind}".removeprefix(".")
            if name not in known:
                known[name] = parent.children[name] = Node(name, kind * bool(frames))
            parent = known[name]
            parent.instances.add(label)
            if name not in passed:
                passed.add(name)
                parent.times["backward_ns" if is_backward else "forward_ns"] += round(ns)
    largest = sorted(known.values(), key=lambda node: -node.times.total())[:MOST_ROWS]
    return list(_listed(root, 0, {node.name for node in largest}))


def fold(kinds: dict[str, str]) -> dict[str, str]:
    """Put * for the numbers of repeated layers, given the class of the module at each path.

    Numbered siblings are repeated if all have one class, or else if they have children too.
    """
    paths = {name: name.split(".") for name in kinds}
    folded = {name: list(path) for name, path in paths.items()}
    for depth in range(max(map(len, paths.values()), default=0)):
        siblings: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, path in paths.items():
            if path[depth:] and path[depth].isdecimal():
                siblings[tuple(folded[name][:depth])].append(name)
        for names in siblings.values():
            kind_of = {name: kinds.get(".".join(paths[name][: depth + 1]), "") for name in names}
            layers = {(kind_of[name], paths[name][depth]) for name in names}
            nested = {kind_of[name] for name in names if paths[name][depth + 1 :]}
            counts = Counter(kind for kind, _ in sorted(layers))
            repeated = (
                k for k, n in counts.most_common() if n > 1 and (k in nested or len(counts) == 1)
            )
            chosen = next(repeated, None)
            for name in names:
                if kind_of[name] == chosen:
                    folded[name][depth] = "*"
    return {name: ".".join(path) for name, path in folded.items()}


def _listed(parent: Node, depth: int, kept: set[str]) -> Iterator[ModuleTime]:
    children = (node for node in parent.children.values() if node.name in kept)
    for node in sorted(children, key=lambda n: (n.name == NO_MODULE, -n.times.total(), n.name)):
        yield ModuleTime(
            name=node.name,
            kind=node.kind,
            depth=depth,
            instances=len(node.instances),
            forward_ns=node.times["forward_ns"],
            backward_ns=node.times["backward_ns"],
        )
        yield from _listed(node, depth + 1, kept)


def _is_module(function: str | None) -> bool:
    return (function or "").startswith(MODULE_PREFIX)


def _bare(label: str) -> str:
    return label.removeprefix(MODULE_PREFIX)
