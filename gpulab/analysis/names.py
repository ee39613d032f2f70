"""What a kernel's name says, and a form of it short enough to read."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

# NCCL's, and the all-reduce that vLLM and SGLang use within a machine.
COLLECTIVE = re.compile(r"^(void )?nccl|cross_device_reduce")
TENSOR_CORES = re.compile(r"tf32|tensorop|wmma|[hs](884|1688|16816)|tensor\d+x\d+")
ELEMENTWISE = re.compile(r"elementwise_kernel|fused_dropout|masked_fill|triu_tril")
CUDNN_ATTENTION = "cudnn.*(sdpa|attention)"  # its kernels, and PyTorch's operators for them
# In PyTorch's generic kernels, a template argument says what they compute.
OPERATION = re.compile(r"\b(\w*Functor\w*|\w+_kernel_(?:cuda|impl)\w*|\w+_kernel(?=\()|\w+Ops)\b")
WRAPPERS = re.compile(r"^(gpu_kernel\w*|A?B?UnaryFunctor|BinaryFunctor)$")
BRACKETS = re.compile(r"([<>()])")
MOST_HINTS = 3


@functools.lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Shorten `void ns::apply<4, ns::AddFunctor<float>>(int)` to `apply[AddFunctor]`."""
    bare = name.replace("(anonymous namespace)::", "")
    depth, outer = 0, ""
    for piece in BRACKETS.split(bare):
        depth += piece in ("<", "(")
        outer += piece if depth == 0 else ""
        depth -= piece in (">", ")") and depth > 0
    base = re.split(r"[\s:]", outer.strip())[-1] if outer != bare or "::" in bare else bare
    inside = bare.partition(f"{base}<")[2]
    if base == "kernel":  # cuBLAS has several, and only their namespace tells them apart
        return outer.split()[-1]
    if base.startswith("Kernel") and "cutlass" in inside:
        return re.split(r"[<>,]", inside)[0]
    operation = next((o for o in OPERATION.findall(inside) if not WRAPPERS.match(o)), None)
    return f"{base}[{operation}]" if operation else base or name


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Shorten a list's names. Those that would read alike gain the words in which they differ."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(names)):
        alike[short_name(name)].append(name)
    shown: dict[str, str] = {}
    for short, group in alike.items():
        hints = _hints({name: re.findall(r"\w+", name) for name in group}, MOST_HINTS)
        labels = [f"{short} <{', '.join(hints[name])}>" if hints[name] else short for name in group]
        for number, (name, label) in enumerate(zip(group, labels, strict=True), 1):
            shown[name] = label if labels.count(label) == 1 else f"{label} #{number}"
    return shown


def _hints(words: dict[str, list[str]], most: int) -> dict[str, list[str]]:
    columns = itertools.zip_longest(*words.values(), fillvalue="")
    if not (most and (first := next((column for column in columns if len(set(column)) > 1), None))):
        return {name: [] for name in words}
    hints = {}
    for word in set(first):
        sharing = {name: words[name] for name, its in zip(words, first, strict=True) if its == word}
        for name, further in _hints(sharing, most - 1).items():
            hints[name] = [word, *further] if word else further
    return hints
