"""invoke mig-plan: solve a MIG layout without a GPU."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpulab.errors import GpulabError
from gpulab.lab import mig
from gpulab.lab.catalogue import gpu_name
from gpulab.lab.mig_profiles import MODELS


def mig_plan(
    gpu: str | None, layout: str | None, file: str | None, name: str | None, count: str | None
) -> dict[str, Any]:
    if not gpu:
        raise GpulabError("Name the GPU with --gpu.", f"These have MIG: {', '.join(MODELS)}.")
    if count and count.strip() not in map(str, range(1, mig.MOST_GPUS + 1)):
        raise GpulabError(
            f"--count cannot be {count!r}.", f"Give a whole number from 1 to {mig.MOST_GPUS}."
        )
    model = gpu_name(gpu)
    path = Path(file).expanduser() if file else None
    gpus = int(count) if count else mig.gpus_named(model, path, name) if path else 1
    placements = mig.plan(model, gpus, layout, path, name)
    return {"gpu": model, "count": gpus, "placements": [asdict(each) for each in placements]}
