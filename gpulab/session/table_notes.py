"""What each table holds, for the manual. Their columns are in tables.py."""

NOTES = {
    "kernels": "Every kernel that ran. Its `stack` is set only where the stack of its launch does "
    "not tell, as in a CUDA graph.",
    "copies": "Every copy. `direction` is `HtoD`, `DtoH` and so on, and `host_memory` is `pinned` "
    "or `pageable`.",
    "memsets": "Every memset.",
    "calls": "The CUDA calls. `kind` is `launch`, `copy`, `memset`, `sync`, `memory`, `load`, or "
    "`capture` at either end of a graph's capture.",
    "ranges": "NVTX ranges and other annotations. One that never ended has no duration.",
    "step_marks": "The steps that were chosen for a file, with their `source` in words.",
    "gpu_steps": "Each measured step's `time_ns` by CUDA events, beside its start and duration on "
    "the CPU. `is_found` is false if the program marked the step itself.",
    "operators": "PyTorch's operators. `self_ns` is exclusive time, and `inputs` has the shapes "
    "and types.",
    "collectives": "Each call of a collective.",
    "usage": "Each process's peak memory, and the share of its time on a CPU or waiting for one.",
    "batches": "The samples and tokens of each process's step.",
    "samples": "What each thread was doing. `state` is `running`, `core` (waiting for one), `gil`, "
    "`sleep`, `io` or `blocked`. Without a GPU, the stacks are in `sample.frames`.",
    "events": "Garbage collections, compiles, graph breaks and anomaly mode.",
    "frames": "The frames of all stacks. A `stack` in another table is its innermost frame. The "
    "frame of an operator or a range has an empty `file`.",
    "source_lines": "A few lines of your code around each costly line.",
    "threads": "The names of the threads.",
    "processes": "The processes, with their ranks and how they were traced.",
    "devices": "The GPUs.",
    "kernel_totals": "Kernel time by name, from a file that has no single launches.",
    "api_totals": "Time in CUDA calls and in OS calls, as Nsight Systems adds it up.",
    "overheads": "The spans of a profiler's own work.",
    "memory": "PyTorch's allocator over time. Device -1 is the CPU.",
    "allocations": "Each block of memory. It has no duration if it was never freed, and "
    "`is_older` if it was made before the recording. The stacks are in `torch.frames`.",
    "later_memory": "The bytes in use after each step that followed the recorded ones.",
    "allocators": "The most memory that PyTorch could have had on each device.",
    "counters": "Nsight Compute's counters for each launch that it measured. Its own `kernels` "
    "have no start.",
    "rules": "Nsight Compute's advice. `speedup_kind` is `global` or `local`.",
    "telemetry": "Samples of each GPU's sensors.",
    "cpu_load": "Samples of the load on the host's CPUs.",
    "load": "The measured load of a server.",
    "losses": "How many records were lost, and why.",
    "warnings": "What else is missing or doubtful.",
}
