"""Memory that runs out, or will."""

from gpulab.analysis import causes
from gpulab.analysis.findings.case import Case, Finding, rule
from gpulab.analysis.model.memory import TITLES, Memory, memory_of
from gpulab.analysis.sources import own_line, place
from gpulab.analysis.stack_meaning import Meanings
from gpulab.units import format_bytes

SMALLEST_LEAK_BYTES = 32_000
LONGEST_RUN = 1_000_000  # in steps
NOTICEABLE = 0.001  # of the peak, in each step
FRAGMENTED_SHARE = 0.1
RELEASE = (
    "Keep only what you need of it: take `.item()` before a tensor goes into a list or a running "
    "sum, or empty the list now and then. A tensor that needs gradients keeps all that it was "
    "computed from."
)
BY_CATEGORY = {
    "activations": (
        "Use a smaller batch, and accumulate gradients over several to train as before. bf16 "
        "autocast or activation checkpointing also helps. If this pass needs no gradients, put it "
        "under `torch.no_grad()`."
    ),
    "parameters": "Load the model in bf16 or quantised, or spread it over more GPUs with FSDP.",
    "gradients": "Train fewer weights, as LoRA does, or spread them over more GPUs with FSDP.",
    "optimizer_state": (
        "Use an optimizer with less state, such as 8-bit Adam or Adafactor, or spread the state "
        "over more GPUs with FSDP."
    ),
    "other": "Free what that line holds, or keep it elsewhere and bring in a part at a time.",
}
FOR_OPTIMIZER = (
    "Give the optimizer `fused=True` or `foreach=False`: by default its step makes a temporary "
    "copy of all the weights."
)


@rule("out-of-memory", needs=["allocations"])
def out_of_memory(case: Case) -> Finding | None:
    """An allocation failed, and the program got no further. No finding about speed is made then.

    It saves: memory only.
    """
    if not ((memory := memory_of(case.session)) and (failure := memory.failure)):
        return None
    asked, categories = failure["bytes"], memory.by_category()
    parts = sorted(categories.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{format_bytes(n)} of {TITLES[name]}" for name, n in parts[:3] if n)
    held = f"{format_bytes(memory.peak_bytes)} was in use{': ' * bool(listed)}{listed}."
    room = memory.limit_bytes if memory.device >= 0 else None  # on a CPU, all else shares it
    limit = f" There is room for {format_bytes(room)}." if room else ""
    failed_at = memory.sources.line(failure["stack"] or None)
    alive = memory.alive()
    sizes = zip(*(memory.blocks[name][alive].tolist() for name in ("stack", "bytes")), strict=True)
    line, size = next(((line, n) for line, n in memory.sources.by_line(sizes) if line), (None, 0))
    most = f" `{place(own_line(line))}` holds {format_bytes(size)} of that." if line else ""
    who = f"`{place(own_line(failed_at))}`" if failed_at else "The program"
    return Finding(
        title="The program ran out of memory",
        evidence=f"{who} asked for {format_bytes(asked)} while {held}{most}{limit}",
        advice=_for_failure(case, memory, asked, parts[0][0]),
        source=failed_at if asked > size or not line else line,
        most_saved_bytes=asked + memory.peak_bytes,
    )


def _for_failure(case: Case, memory: Memory, asked: int, largest: str) -> str:
    unused = (memory.reserved_bytes or 0) - memory.peak_bytes
    limit = memory.limit_bytes or 0
    if asked > memory.peak_bytes and (not limit or asked > limit / 2):
        return (
            "Make that one tensor smaller: compute it in pieces, and check its shape for a "
            "broadcast that you did not mean."
        )
    if (leak := memory.growth()) and leak.bytes * (memory.steps_taken or 0) > memory.peak_bytes / 4:
        return f"Stop the growth of {format_bytes(leak.bytes)} in each step. {RELEASE}"
    if unused > max(asked, FRAGMENTED_SHARE * memory.peak_bytes):
        return (
            f"Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`. {format_bytes(unused)} was "
            "free, in pieces too small for it."
        )
    if memory.device >= 0 and memory.peak_bytes + asked < (memory.total_bytes or 0) / 2:
        return (
            "Free the GPU: other processes, or a limit on this one, leave it little of its "
            "memory. `nvidia-smi` lists them."
        )
    stack = (memory.failure or {})["stack"]
    is_temporary = any("_multi_tensor" in f["function"] for f in memory.sources.outwards(stack))
    if Meanings(memory.sources).of(stack).phase == causes.OPTIMIZER:
        return FOR_OPTIMIZER if is_temporary else BY_CATEGORY["optimizer_state"]
    return BY_CATEGORY[largest]


@rule("memory-leak", needs=["allocations"])
def memory_leak(case: Case) -> Finding | None:
    """At least 32 kB more stays allocated after each step, and the growth does not level off. It
    must be a thousandth of the peak, or fill the device within a million steps.

    It saves: memory only.
    """
    is_a_cache = (case.steps["found_by"] or "").startswith("tokens")
    if is_a_cache or not ((memory := memory_of(case.session)) and (leak := memory.growth())):
        return None
    left = (memory.limit_bytes - memory.peak_bytes) / leak.bytes if memory.limit_bytes else None
    matters = leak.bytes >= NOTICEABLE * memory.peak_bytes or (left or LONGEST_RUN) < LONGEST_RUN
    if leak.bytes < SMALLEST_LEAK_BYTES or not matters:
        return None
    line, size = next(iter(memory.sources.by_line(leak.stacks.items())), (None, 0))
    line = line if size >= leak.bytes / 2 else None
    where = f" `{place(own_line(line))}` allocates most of it." if line else ""
    full = ""
    if left is not None and not memory.failure:
        step = f"{float(f'{max(0, left) + (memory.steps_taken or 0):.3g}'):,.0f}"
        when = f"at about step {step}" if memory.steps_taken else f"in about {step} more steps"
        whose = "The GPU" if memory.device >= 0 else "The host's memory"
        full = f" {whose} will be full {when}, unless something lets go of it by then."
    return Finding(
        title="Memory grows with every step",
        evidence=(
            f"{format_bytes(leak.bytes)} more stays allocated after each step, on average over "
            f"{leak.steps:,} steps.{where}{full}"
        ),
        advice=RELEASE,
        source=line,
        most_saved_bytes=leak.bytes,
    )
