"""Sessions with chosen times, for what compares and lists them."""

from gpulab.session.manifest import Gpu, HostFacts, Manifest, Pass, Plan, Workload
from gpulab.session.tables import TableWriter

MS = 1_000_000


def stored(folder, workload=None, wall_ms=1000, manifest=None, **fillers):
    """Each filler is a finished pass of that name, as a function of its tables."""
    for name, fill in fillers.items():
        with TableWriter(folder / name / "tables") as tables:
            fill(tables)
    fields = {
        "state": "complete",
        "workload": Workload(**workload or {"command": "train"}),
        "plan": Plan(timeout_seconds=60),
        "passes": dict.fromkeys(fillers, Pass(state="finished", exit_code=0, wall_ns=wall_ms * MS)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    Manifest(**fields | (manifest or {})).save(folder)
    return str(folder)


def host_with(name, driver="580.65.06"):
    gpu = Gpu(uuid="GPU-1", name=name, driver=driver, memory_bytes=None)
    texts = dict.fromkeys(["hostname", "system", "release", "machine", "python", "home"], "x")
    unknown = dict.fromkeys(["gpu_problem", "counters_restricted"])
    return HostFacts(**texts, **unknown, cpus=1, gpus=[gpu], has_compiler=True, has_venv=True)


def steps(*milliseconds, ranks=1):
    """After a warm-up, one step begins each second."""

    def fill(tables):
        for process in range(ranks):
            for second, ms in enumerate([900, *milliseconds]):
                times = {"start_ns": second * 1000 * MS, "duration_ns": round(ms * MS)}
                name = "step" if second else "warmup"
                tables.add("ranges", process=process, thread=1, domain="", name=name, **times)

    return fill


def using(*milliseconds, **usage):
    """Steps, with the `cpu_share` or `peak_memory_bytes` of their process."""

    def fill(tables):
        steps(*milliseconds)(tables)
        tables.add("usage", **usage)

    return fill


def traced(count, launches):
    """`count` steps, each with these launches: (file, line, kernel, ms, and perhaps a grid)."""

    def fill(tables):
        steps(*[900] * count)(tables)
        for frame, (file, line, kernel, ms, *grid) in enumerate(launches, 1):
            tables.add("frames", frame=frame, file=file, function="forward", line=line)
            shape = dict.fromkeys(["grid_y", "grid_z", "block_x", "block_y", "block_z"], 1)
            shape["grid_x"] = grid[0] if grid else 1
            for step in range(1, count + 1):
                at = {"process": 0, "start_ns": (step * 1000 + frame * 100) * MS}
                call = at | {"correlation": step * 100 + frame, "duration_ns": ms * MS}
                tables.add("calls", **call, thread=1, kind="launch", api="launch", stack=frame)
                tables.add("kernels", **call, **shape, device=0, stream=7, name=kernel)
                tables.add("ranges", **at, duration_ns=ms * MS, thread=1, name=f"in {kernel}")

    return fill


def load(seconds, **figures):
    return lambda tables: tables.add("load", start_ns=0, duration_ns=seconds * 1000 * MS, **figures)


def unmarked(tables):
    pass
