"""The keys of summary.json. docs/reference/sessions.md says what each one means."""

from typing import Literal, NotRequired, TypedDict

from gpulab.session.tables import Row

Unit = Literal["nanoseconds", "bytes"]


class Total(TypedDict):
    count: int
    total_ns: int
    bytes: NotRequired[int]


class Place(TypedDict):
    file: str | None
    line: int | None
    function: str | None
    thread: NotRequired[str | None]  # for work without a stack
    library: NotRequired["Place"]  # the line inside an installed package that this one led to


class Hotspot(Total, total=False):
    share: float
    name: str
    short_name: str


class Line(Place, total=False):
    count: int
    total_ns: int
    total_bytes: int  # instead, for a measure in bytes
    share: float


class Cost(TypedDict):
    cause: str
    ns: int
    source: Place | None


class PhaseCost(TypedDict):
    phase: str
    ns: int


class ModuleTime(TypedDict):
    name: str
    kind: str  # its class
    depth: int
    instances: int
    forward_ns: int
    backward_ns: int


class Operators(Total):
    top: list[Hotspot]
    by_module: NotRequired[list[ModuleTime]]


class OperatorTime(TypedDict):
    name: str
    shapes: str | None
    dtype: str | None
    count: int
    gpu_ns: int  # of its kernels
    copy_ns: int  # of its copies and memsets
    share: float
    flops: int | None
    bytes: int | None
    flops_per_second: float | None
    flops_of_peak: float | None
    bytes_per_second: float | None
    bytes_of_peak: float | None
    kernels: list[str]
    source: Place | None


class Flops(TypedDict):
    per_step: int
    mfu: float | None
    coverage: float
    is_whole: bool  # or else much matrix work has no count
    dtype: str


class Throughput(TypedDict):
    samples_per_step: float | None
    tokens_per_step: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    read_from: str


class Collective(TypedDict):
    kind: str
    count: float
    ns: int
    exposed_ns: int | None
    bytes: int | None
    bytes_per_second: float | None


MemoryUse = TypedDict(
    "MemoryUse",
    {
        "pass": str,
        "process": int,
        "device": int | None,
        "peak_bytes": int,
        "steps": int,
        "run_peak_bytes": int | None,
        "reserved_bytes": int | None,
        "limit_bytes": int | None,
        "has_run_out": bool,
        "by_category": dict[str, int],
        "by_line": list[Line],
        "batch": int | None,
        "largest_batch_factor": float | None,
        "largest_batch": int | None,
    },
)


class Measured(TypedDict):
    name: str
    title: str
    unit: Unit
    total: int
    top_lines: list[Line]


class Spread(TypedDict):
    count: int
    time_ns: int
    mean_ns: int
    median_ns: int
    min_ns: int
    max_ns: int


class GpuFigures(TypedDict):
    kernels: int | None
    gpu_busy_ns: int | None
    short_gaps_ns: int | None


class Steps(Spread, GpuFigures):
    basis: str
    taken_from: str | None  # where the steps are not the file's own marks
    found_by: str | None  # what the hook took for them
    timed_by: str
    on_gpu: bool
    profiled_time_ns: int | None
    profiled_mean_ns: int | None
    gpu_busy_share: float | None


class Counters(TypedDict):
    coverage: float | None
    launches: int
    kernels: list[Row]


Tracing = TypedDict(
    "Tracing",
    {
        "pass": str,
        "slowdown": float | None,
        "sampled": bool,
        "captured_share": float | None,
        "lost_records": int,
        "losses": list[Row],
    },
)


class RankedFinding(TypedDict):
    id: str
    title: str
    evidence: str
    advice: str
    most_saved_ns: int
    between_steps_ns: NotRequired[int]  # of that time
    most_saved_bytes: NotRequired[int]
    source: Place | None
    process: NotRequired[int]  # the one that it is about


class PassState(TypedDict):
    state: str
    problem: str | None


class Summary(TypedDict):
    format_version: int
    session: str
    kind: Literal["gpu", "cpu", "timing"]
    workload: str
    host: str | None
    devices: list[Row]
    kernels: Total
    copies: Total
    memsets: Total
    steps: Steps
    budget: list[Cost]  # each of the two adds up to steps.mean_ns
    budget_by_phase: list[PhaseCost]
    load: Row | None  # the columns of the table `load`, and `timed_by`
    top_kernels: list[Hotspot]
    top_lines: list[Line]
    gpu_by_operator: list[OperatorTime]
    gpu_by_module: list[ModuleTime]
    flops: Flops | None
    throughput: Throughput | None
    memory: MemoryUse | None
    collectives: list[Collective]
    operators: Operators | None
    counters: Counters | None
    tracing: Tracing
    passes: dict[str, PassState]
    unsafe_to_share: list[str]
    warnings: list[str]
    findings: list[RankedFinding]
    measures: NotRequired[list[Measured]]  # those of extra passes
