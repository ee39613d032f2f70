"""The keys of summary.json. docs/sessions.md says what each one means."""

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


class Operators(Total):
    top: list[Hotspot]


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
    operators: Operators | None
    counters: Counters | None
    tracing: Tracing
    passes: dict[str, PassState]
    unsafe_to_share: list[str]
    warnings: list[str]
    findings: list[RankedFinding]
    measures: NotRequired[list[Measured]]  # those of extra passes
