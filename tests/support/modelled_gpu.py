"""FLAN-T5 on a GPU, played without torch, straight into a session."""

import json
import os
from pathlib import Path

import pytest

from gpulab.errors import GpulabError
from gpulab.remote.runner.control import LOG
from tests.support.timed_sessions import MS, host_with, stored, using

H100 = "NVIDIA H100 80GB HBM3"


def modelled_result(switches, count):
    batch, is_fused = int(switches.get("batch", 1)), switches.get("attention") == "sdpa"
    units = int(switches.get("units", 7))  # of a MIG slice
    if batch > 14 * units:
        raise SystemExit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
    if switches.get("dtype") == "fp16":
        raise SystemExit("The model's outputs are not finite, so its speed would mean nothing.")
    ns = (100 if switches.get("graphs") == "on" else 400) * (2 if batch > 1 else 1) * 10**6
    ns //= 2 if is_fused else 1
    ns += (7 - units) * 100 * 10**6
    return {
        "details": {"items_per_step": 20 * batch, "item": "token"},
        "peak_memory_bytes": batch * 10**9,
        "outputs": {"inputs": {}, "tokens": [5 + is_fused], "values": [1.0], "finite": True},
        "ranges": [
            {"name": "step" if index else "warmup", "start_ns": index * ns, "duration_ns": ns}
            for index in range(count + 1)
        ],
    }


@pytest.fixture
def modelled_sessions(tmp_path, monkeypatch):
    """A sweep's variants become the model's results, as stored sessions."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("playbooks.trials.variants.profile", store_modelled)


@pytest.fixture
def sliced_gpu(tmp_path, monkeypatch):
    """A host whose H100 is cut into MIG slices, each with its profile in its UUID."""
    profiles = ["3g.40gb", "1g.10gb", "1g.10gb", "2g.20gb"]
    listing = [f"GPU 0: {H100} (UUID: GPU-1)"]
    listing += [f"  MIG {p} Device {n}: (UUID: MIG-{p}-{n})" for n, p in enumerate(profiles)]
    (tmp_path / "listing").write_text("\n".join(listing))
    (tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\n[ "$1" = -L ] && cat {tmp_path}/listing || echo GPU-1, 580.1, 81559, {H100}\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


def store_modelled(workload, plan, out):
    """In place of `profile`. The host named local has no GPU, and a device is a MIG slice."""
    baseline = Path(out, "baseline")
    baseline.mkdir(parents=True)
    try:
        units = {"units": plan.device[0]} if plan.device else {}
        result = modelled_result(workload.options | units, workload.steps)
    except SystemExit as ending:
        (baseline / LOG).write_text(str(ending))
        raise GpulabError("The baseline pass failed.", "") from None
    (baseline / "result.json").write_text(json.dumps(result))
    gpu = {"local": None, "own": "NVIDIA H100 NVL"}.get(plan.host, H100)
    details = result["details"] | {"gpu": gpu}
    milliseconds = (timed["duration_ns"] / MS for timed in result["ranges"][1:])
    times = using(*milliseconds, cpu_share=0.0, peak_memory_bytes=result["peak_memory_bytes"])
    described = workload.model_dump() | {"details": details}
    facts = {"plan": plan, "slice": plan.device, "host": gpu and host_with(gpu)}
    stored(Path(out), described, manifest=facts, baseline=times)
