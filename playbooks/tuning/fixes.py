"""The fixes: when each applies, how a profile shows its effect, and what a user would write.

The code that puts a fix on is its module in workloads/gpulab_hook/fixes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpulab.analysis import causes
from gpulab.analysis.names import CUDNN_ATTENTION
from gpulab.errors import GpulabError, suggest
from gpulab.project import project_root
from playbooks.tuning.signs import Signs

# The largest relative error of rounding to each precision.
ROUNDING = {"float32": 2**-23, "tf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}
WORTH_TRYING = 0.03  # of a step


@dataclass(frozen=True)
class Fix:
    module: str
    title: str
    applies: Callable[[Signs], object]
    took_effect: Callable[[Signs, Signs], object]  # given the profiles before and after
    where: str  # with `{}` for the lines at which it was applied
    lines: str
    in_trainer: str = ""  # the same, among the arguments of Hugging Face's Trainer
    for_stock_model: str = ""  # before PyTorch 2.14, Sequential.compile() compiles nothing
    answers: tuple[str, ...] = ()  # findings
    precision: str | None = None  # to which it lowers the program's
    replaces: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()  # the modules beside base.py that it uses
    compiles: bool = False
    adds_launches: bool = False  # so it can be slower, until they are compiled away

    @property
    def sources(self) -> list[str]:
        folder = project_root() / "workloads/gpulab_hook/fixes"
        return [(folder / f"{name}.py").read_text() for name in (*self.helpers, self.module)]


def _costs(cause: str) -> Callable[[Signs], bool]:
    return lambda signs: signs.share(cause) >= WORTH_TRYING


def _costs_less(cause: str) -> Callable[[Signs, Signs], bool]:
    return lambda before, after: after.cost_ns(cause) < 0.8 * before.cost_ns(cause)


def _is_in_the_model(signs: Signs) -> bool:
    """Say whether the model would take most of a step, once the other fixes have worked."""
    curable = (causes.ANOMALY, causes.GC, causes.ALLOCATION, causes.DATA, causes.UNEXPLAINED)
    rest = 1 - sum(map(signs.share, curable))
    return signs.share(causes.COMPUTE) + signs.share(causes.LAUNCH) > max(0.1, rest / 2)


def _has_more(pattern: str) -> Callable[[Signs, Signs], bool]:
    return lambda before, after: after.count(pattern) > before.count(pattern)


CONVOLUTIONS = "aten::conv(2d|_transpose2d)"
ATTENTION = "(?i)att(entio)?n"
FUSED = "_fused_(adam|sgd)|Fused(Adam|Sgd)"
COMPILED = "^(Torch-Compiled Region|CompiledFunction|triton_(poi|red|per))"
BEFORE_THE_CALL = "before the model's first call at {}"
BEFORE_EACH_CALL = "before each call of the model at {}"
# In the order in which they are tried, unless a finding calls for a later one.
FIXES = {
    "no-anomaly-mode": Fix(
        "no_anomaly_mode",
        "Turn anomaly detection off",
        _costs(causes.ANOMALY),
        _costs_less(causes.ANOMALY),
        "at {}",
        "# Remove set_detect_anomaly(True), detect_anomaly() or detect_anomaly=True.",
        answers=("anomaly-mode",),
    ),
    "no-gc-collect": Fix(
        "no_gc_collect",
        "Take gc.collect() out of the step",
        _costs(causes.GC),
        _costs_less(causes.GC),
        "at {}",
        "# Remove gc.collect().",
        answers=("garbage-collection",),
    ),
    "no-empty-cache": Fix(
        "no_empty_cache",
        "Take empty_cache() out of the step",
        _costs(causes.ALLOCATION),
        _costs_less(causes.ALLOCATION),
        "at {}",
        "# Remove torch.cuda.empty_cache().",
        answers=("allocator-stalls",),
    ),
    "loader-workers": Fix(
        "loader_workers",
        "Load batches ahead, in more workers",
        lambda signs: _costs(causes.DATA)(signs) and signs.has_frame("utils/data/dataloader"),
        lambda before, after: after.has_frame("_worker_loop"),
        "in the loader at {}",
        "DataLoader(..., num_workers={workers})",
        in_trainer="dataloader_num_workers={workers}",
        answers=("input-starved",),
        helpers=("dataset_state",),
    ),
    "pinned-memory": Fix(
        "pinned_memory",
        "Pin the loader's batches",
        lambda signs: signs.pageable_ns >= WORTH_TRYING * signs.step_ns,
        lambda before, after: after.pageable_ns < before.pageable_ns / 2,
        "in the loader at {}",
        "DataLoader(..., pin_memory=True)",
        in_trainer="dataloader_pin_memory=True",
        answers=("pageable-copies",),
    ),
    "fused-optimizer": Fix(
        "fused_optimizer",
        "Fuse the optimizer's step",
        lambda signs: (
            signs.phase_share(causes.OPTIMIZER) >= WORTH_TRYING and not signs.count(FUSED)
        ),
        _has_more(FUSED),
        "with one more argument for the optimizer at {}",
        "fused=True",
        in_trainer='optim="adamw_torch_fused"  # only in place of "adamw_torch"',
        answers=("unfused-optimizer",),
    ),
    "sdpa": Fix(
        "sdpa",
        "Use fused attention",
        lambda signs: signs.has_frame("transformers/.* eager_attention_forward"),
        _has_more("scaled_dot_product|flash|fmha|sdpa"),
        "where the model that {} calls is loaded",
        'from_pretrained(..., attn_implementation="sdpa")',
        answers=("unfused-attention",),
    ),
    "no-cudnn-attention": Fix(
        "no_cudnn_attention",
        "Keep attention off cuDNN, which plans anew for each length",
        lambda signs: (
            signs.count(CUDNN_ATTENTION) and signs.cpu_share_in(ATTENTION) >= WORTH_TRYING
        ),
        lambda before, after: not after.count(CUDNN_ATTENTION),
        "after the import of torch",
        "torch.backends.cuda.enable_cudnn_sdp(False)",
    ),
    "channels-last": Fix(
        "channels_last",
        "Lay convolutions out with the channels last",
        lambda signs: signs.count(CONVOLUTIONS),
        Signs.works_otherwise_than,
        BEFORE_EACH_CALL,
        "images = images.to(memory_format=torch.channels_last)",
        answers=("layout-conversions",),
    ),
    "cudnn-benchmark": Fix(
        "cudnn_benchmark",
        "Let cuDNN choose its fastest kernels",
        lambda signs: signs.has_gpu and signs.count(CONVOLUTIONS),
        Signs.works_otherwise_than,
        BEFORE_THE_CALL,
        "torch.backends.cudnn.benchmark = True",
    ),
    "tf32": Fix(
        "tf32",
        "Multiply float32 matrices in TF32",
        lambda signs: signs.is_ampere and signs.float32_products_share >= WORTH_TRYING,
        lambda before, after: after.flops_in("float32") < before.flops_in("float32"),
        "after the import of torch",
        'torch.set_float32_matmul_precision("high")',
        answers=("tensor-cores-unused",),
        precision="tf32",
    ),
    "bf16": Fix(
        "bf16",
        "Run the forward pass in bf16",
        lambda signs: (
            signs.precision in ("float32", "tf32")
            and (signs.is_ampere or (not signs.has_gpu and signs.share(causes.COMPUTE) > 0.5))
        ),
        lambda before, after: after.precision == "bfloat16" or after.works_otherwise_than(before),
        "around the model's call at {}",
        'with torch.autocast("{device}", torch.bfloat16):  # never around the optimizer\'s step\n'
        "    outputs = model(...)\n"
        "outputs = outputs.float()  # or each tensor in them",
        in_trainer="bf16=True",
        answers=("tensor-cores-unused", "memory-bound"),
        precision="bfloat16",
        adds_launches=True,
    ),
    "static-cache": Fix(
        "static_cache",
        "Generate with a static cache and CUDA graphs",
        lambda signs: signs.has_gpu and signs.has_frame("transformers/generation/"),
        lambda before, after: after.graph_share > before.graph_share,
        "in the call at {}",
        "cache = StaticCache(model.config, max_cache_len=LONGEST)  # once\n"
        "cache.reset()\n"
        "model.generate(..., past_key_values=cache)",
        answers=("launch-bound",),
        compiles=True,
    ),
    "compile": Fix(
        "compiled",
        "Compile the model",
        lambda signs: (
            _is_in_the_model(signs)
            and not (signs.count(COMPILED) or signs.has_frame("transformers/generation/"))
        ),
        _has_more(COMPILED),
        BEFORE_THE_CALL,
        "model.compile()",
        for_stock_model="model = torch.compile(model)  # take checkpoints of model._orig_mod",
        answers=("elementwise-chain", "memory-bound", "slow-operator", "unfused-attention"),
        helpers=("compiling",),
        compiles=True,
    ),
    "cuda-graphs": Fix(
        "cuda_graphs",
        "Compile the model, and replay it as CUDA graphs",
        lambda signs: (
            (
                signs.share(causes.LAUNCH) >= 0.1
                or (signs.has_short_kernels and _is_in_the_model(signs))
            )
            and signs.graph_share < 0.5
            and signs.has_room_twice  # graphs keep memory of their own
            and not signs.has_frame("transformers/generation/")
        ),
        lambda before, after: after.graph_share > before.graph_share,
        BEFORE_THE_CALL,
        'model.compile(mode="reduce-overhead")  # and clone any output that outlives its step',
        for_stock_model="# Take checkpoints of model._orig_mod, and clone outputs that you keep.\n"
        'model = torch.compile(model, mode="reduce-overhead")',
        answers=("launch-bound",),
        replaces=("compile",),
        helpers=("compiling",),
        compiles=True,
    ),
}
# A model's fixes wrap each other, and the first of these is innermost.
INNERMOST = ("compile", "cuda-graphs")


def parse(names: Iterable[str]) -> list[str]:
    found = [name for text in names for name in text.lower().replace(",", " ").split()]
    for name in found:
        if name not in FIXES:
            raise GpulabError(f"There is no fix named {name!r}.", suggest(name, FIXES))
    return list(dict.fromkeys(found))


def suggested(signs: Signs) -> list[str]:
    """List the fixes that apply. Those that lower precision come late, and slow trials last."""
    ranks = {finding["id"]: rank for rank, finding in enumerate(signs.summary["findings"])}

    def urgency(name: str) -> tuple[bool, bool, bool, int]:
        fix = FIXES[name]
        rank = min((ranks[each] for each in fix.answers if each in ranks), default=len(ranks))
        return fix.compiles, not fix.replaces, bool(fix.precision), rank

    return sorted((name for name, fix in FIXES.items() if fix.applies(signs)), key=urgency)


def compiles(names: Iterable[str]) -> bool:
    return any(FIXES[name].compiles for name in names)


def with_fix(names: Iterable[str], name: str) -> list[str]:
    return [*(other for other in names if other not in FIXES[name].replaces), name]
