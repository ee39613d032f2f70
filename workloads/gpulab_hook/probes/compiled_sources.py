"""Finds the source of the kernels that Inductor and XLA have generated.

A row of Inductor's has a `stack`, and the `file` and `line` of generated code that launches a
kernel. hlo_text.py makes XLA's rows. Both compilers tell this through private interfaces.
"""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpulab_hook import hlo_text, jax_steps
from gpulab_hook.call_stacks import Stack
from gpulab_hook.patching import harmless, hooked, on_import
from gpulab_hook.probes import BaseProbe

Row = dict[str, object]
TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+), in (.+)')
PRINTED_NODE = re.compile(r"# (?:File: (.+):(\d+) in (.+?), code|No stacktrace)|^ +(\w+)[: ]", re.M)
SOURCE_NODES = re.compile(r"^ +# .*Source Nodes: \[(.*?)\]")
LAUNCH = re.compile(r"\.run\(|extern_kernels\.|torch\.ops\.")

traced: dict[str, dict[str, str]] = {}  # for each of Dynamo's compiles, its nodes' tracebacks
generated: dict[str, tuple[str, str]] = {}  # for each file, its compile and its printed graph


class Probe(BaseProbe):
    def stop(self) -> None:
        rows = [row for file in generated for row in _inductor_rows(file)]
        rows += hlo_text.kernel_sources(_xla_modules()) if jax_steps.called else ()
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


def _xla_modules() -> Iterator[str]:
    wanted = {re.sub(r"\W", "", f"jit_{name}").rstrip("_") for name in jax_steps.called}
    for executable in sys.modules["jax"].devices()[0].client.live_executables():
        yield from (m.to_string() for m in executable.hlo_modules() if m.name in wanted)


def _watch_dynamo(module: Any) -> None:
    kind = module.OutputGraph
    kind.call_user_compiler = hooked(_on_traced, kind.call_user_compiler, first=True, always=True)


def _watch_inductor(module: Any) -> None:
    kind = module.CompiledFxGraph
    kind.post_compile = hooked(_on_generated, kind.post_compile, first=True, always=True)


on_import("torch._dynamo.output_graph", _watch_dynamo)
on_import("torch._inductor.output_code", _watch_inductor)
