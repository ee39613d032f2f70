"""Finds the source of the kernels that Inductor and XLA have generated.

Each row has a `stack`, and either the `file` and `line` of generated code that launches a kernel,
or a `kernel`'s name. Both compilers tell this through private interfaces.
"""

from __future__ import annotations

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpulab_hook import jax_steps
from gpulab_hook.call_stacks import Stack
from gpulab_hook.patching import harmless, hooked, on_import
from gpulab_hook.probes import BaseProbe

Row = dict[str, object]
TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+), in (.+)')
PRINTED_NODE = re.compile(r"# (?:File: (.+):(\d+) in (.+?), code|No stacktrace)|^ +(\w+)[: ]", re.M)
SOURCE_NODES = re.compile(r"^ +# .*Source Nodes: \[(.*?)\]")
LAUNCH = re.compile(r"\.run\(|extern_kernels\.|torch\.ops\.")
HLO_TEXT = re.compile(r'^(\d+) "(.*)"$', re.M)
HLO_LOCATION = re.compile(r"^(\d+) {file_name_id=(\d+) function_name_id=(\d+) line=(\d+)", re.M)
HLO_FRAME = re.compile(r"^(\d+) {file_location_id=(\d+) parent_frame_id=(\d+)}", re.M)
HLO_FUSION = re.compile(r'%(\S+) = .* fusion\(.*op_name="([^"]*)".*? stack_frame_id=(\d+)')

traced: dict[str, dict[str, str]] = {}  # for each of Dynamo's compiles, its nodes' tracebacks
generated: dict[str, tuple[str, str]] = {}  # for each file, its compile and its printed graph


class Probe(BaseProbe):
    def stop(self) -> None:
        rows = [row for file in generated for row in _inductor_rows(file)]
        rows += _xla_rows() if jax_steps.called else ()
        if rows:
            Path(self.path("compiled", ".json")).write_text(json.dumps(rows))


def _compile_id() -> str:
    return str(sys.modules["torch._guards"].CompileContext.current_compile_id())


@harmless
def _on_traced(_output: Any, module: Any, *_arguments: Any, **_options: Any) -> None:
    nodes = (node for node in module.graph.nodes if node.meta.get("stack_trace"))
    traced[_compile_id()] = {node.name: node.meta["stack_trace"] for node in nodes}


@harmless
def _on_generated(graph: Any, *_arguments: Any, **_options: Any) -> None:
    """Note a generated file, also one from the cache. Only its backward graph has new names."""
    if code := getattr(graph.current_callable, "__code__", None):
        printed = graph.inductor_post_grad_graph_str if graph.fx_kwargs.get("is_backward") else ""
        generated[code.co_filename] = _compile_id(), printed


def _inductor_rows(file: str) -> Iterator[Row]:
    """Read the comment above each launch. A fused kernel gets the line that most of it is from."""
    compile_id, printed = generated[file]
    stacks = {name: _parsed(text) for name, text in traced.get(compile_id, {}).items()}
    stacks |= _printed_stacks(printed)
    names: list[str] = []
    for number, line in enumerate(Path(file).read_text().split("\n"), 1):
        if comment := SOURCE_NODES.match(line):
            names = comment[1].split(", ")
        elif LAUNCH.search(line):
            votes = Counter(tuple(stacks[name]) for name in reversed(names) if stacks.get(name))
            for stack, _ in votes.most_common(1):
                yield {"file": file, "line": number, "stack": stack}
            names = []


def _parsed(traceback: str) -> Stack:
    return [(file, name, int(line)) for file, line, name in TRACEBACK_LINE.findall(traceback)]


def _printed_stacks(graph: str) -> dict[str, Stack]:
    stacks: dict[str, Stack] = {}
    latest: Stack = []
    for file, line, function, node in PRINTED_NODE.findall(graph):
        if node:
            stacks[node] = latest
        else:
            latest = [(file, function, int(line))] if file else []
    return stacks


def _xla_rows() -> list[Row]:
    """A kernel is named after its fusion. A name that two functions give is left out."""
    found: dict[str, set[tuple[tuple[tuple[str, str, int], ...], bool]]] = defaultdict(set)
    wanted = {re.sub(r"\W", "", f"jit_{name}").rstrip("_") for name in jax_steps.called}
    for executable in sys.modules["jax"].devices()[0].client.live_executables():
        for module in (module for module in executable.hlo_modules() if module.name in wanted):
            text = module.to_string()
            stacks = _hlo_stacks(text)
            for name, operator, frame in HLO_FUSION.findall(text):
                origin = tuple(stacks.get(int(frame), ())), "transpose(" in operator
                found[re.sub(r"\W", "_", name)].add(origin)
    return [
        {"kernel": name, "stack": stack, "is_backward": is_backward}
        for name, ((stack, is_backward), *others) in found.items()
        if stack and not others
    ]


def _hlo_stacks(text: str) -> dict[int, Stack]:
    tables = text.partition("\nFileLocations\n")[0].partition("\nFunctionNames\n")[::2]
    files, functions = (dict(HLO_TEXT.findall(table)) for table in tables)
    places = {
        n: (files[f], functions[g], int(line)) for n, f, g, line in HLO_LOCATION.findall(text)
    }
    frames, stacks = HLO_FRAME.findall(text), dict[int, Stack]()
    for number, place, parent in frames:
        # The first frame has no parent, so its number for one shows where the numbers start.
        stacks[int(number)] = [*stacks.get(int(parent) - int(frames[0][2]), []), places[place]]
    return stacks


def _watch_dynamo(module: Any) -> None:
    kind = module.OutputGraph
    kind.call_user_compiler = hooked(_on_traced, kind.call_user_compiler, first=True, always=True)


def _watch_inductor(module: Any) -> None:
    kind = module.CompiledFxGraph
    kind.post_compile = hooked(_on_generated, kind.post_compile, first=True, always=True)


on_import("torch._dynamo.output_graph", _watch_dynamo)
on_import("torch._inductor.output_code", _watch_inductor)
