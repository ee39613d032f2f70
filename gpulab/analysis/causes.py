"""The causes and phases that a step's time is shared among. See docs/reference/budget.md."""

from typing import NamedTuple

COMPUTE, COMMUNICATION, COPIES = "compute", "communication", "copies"
LAUNCH, SYNC, LATENCY = "launch", "sync", "latency"
DATA, CPU, LOGGING, CHECKPOINT, ANOMALY = "data", "cpu", "logging", "checkpoint", "anomaly"
GC, COMPILE, ALLOCATION, LOADING = "gc", "compile", "allocation", "loading"
SLEEP, IO, WAITING, GIL, CORES = "sleep", "io", "waiting", "gil", "cores"
PROFILER, START_UP, UNEXPLAINED = "profiler", "start-up", "unexplained"
ON_GPU = (COMPUTE, COMMUNICATION, COPIES)
SIDE_JOBS = (LOGGING, CHECKPOINT)  # whose launches, waits and GPU work are theirs too
TITLES = {
    COMPUTE: "Computing",
    COMMUNICATION: "Communicating",
    COPIES: "Copying",
    LAUNCH: "Launching kernels",
    SYNC: "Catching up after a wait for the GPU",
    LATENCY: "Gaps between queued kernels",
    DATA: "Loading data",
    CPU: "Other work on the CPU",
    LOGGING: "Logging and metrics",
    CHECKPOINT: "Saving checkpoints",
    ANOMALY: "Anomaly detection",
    GC: "Collecting garbage",
    COMPILE: "Compiling",
    ALLOCATION: "Allocating, freeing and pinning memory",
    LOADING: "Loading kernels and building graphs",
    SLEEP: "Sleeping",
    IO: "Waiting for a file, a pipe or the network",
    WAITING: "Waiting for a lock or another thread",
    GIL: "Waiting for the GIL",
    CORES: "Waiting for a core",
    PROFILER: "The profiler's own work",
    START_UP: "Starting up and exiting",
    UNEXPLAINED: "Unexplained",
}

FORWARD, BACKWARD, OPTIMIZER, OTHER = "forward", "backward", "optimizer", "other"
PREFILL, DECODE = "prefill", "decode"
GENERATION = "generation"  # where the stacks do not tell those two apart
PHASES = [DATA, FORWARD, BACKWARD, OPTIMIZER, PREFILL, DECODE, GENERATION, OTHER, UNEXPLAINED]


class Charge(NamedTuple):
    """What some time went to."""

    cause: str
    stack: int | None = None
    phase: str = OTHER
    occasion: int | None = None  # the step or, without steps, the gap; if a sample or event says
    detail: str = ""  # an event's, the name of a call, or the state of a thread
