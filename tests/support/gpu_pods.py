"""A GKE lab that is the test bed, and stand-in images."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

from gpulab.kube import gpu_pod, training_job, waiting
from gpulab.lab.stack_outputs import GkeLab, Pool
from gpulab.session.manifest import Pod
from playbooks import submit
from tests.support.forking import workload_python
from tests.support.kube import GPU, NODES
from tests.support.sshd import free_port

# The least of torchrun: one rank, in this process.
TORCHRUN = """
import os, runpy, sys
sys.argv = sys.argv[next(i for i, word in enumerate(sys.argv) if i and word[0] != "-") :]
os.environ["RANK"] = "0"
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Makes a built-in workload compute on the CPU, and run a stand-in kernel for each of its steps.
# While the folder $HOLD exists, each rank notes its second step there, and awaits SIGTERM in it.
AS_IF_ON_A_GPU = """
import contextlib, itertools, os, pathlib, signal, sys, time
if sys.argv[0].endswith("/mnist.py"):
    import cuda, torch
    sys.argv.append("--device=cpu")
    cuda.init()
    steps, hold = itertools.count(1), pathlib.Path(os.environ.get("HOLD", "/nowhere"))

    @contextlib.contextmanager
    def marked(name):
        cuda.push(name)
        yield
        if name == "step":
            cuda.launch("gemm", 1_000_000)
            cuda.sync()
            if next(steps) == 2 and hold.exists():
                (hold / os.environ["RANK"]).touch()
                while not signal.getsignal(signal.SIGTERM).__self__.was_told_to_stop:
                    time.sleep(0.05)
        cuda.pop()

    torch.profiler.record_function = marked
"""


def lab_of(bed, **changes):
    """Its pools are the bed's nodes, and one that has none."""
    shapes = {name: gpus for name, (_, gpus, _) in NODES.items() if gpus} | {"empty": {GPU: 8}}
    special = {"a100-mig": {"mig_size": "1g.5gb"}, "l4-shared": {"time_sharing": 4}}
    usual = {"gpu": "l4", "gpu_count": 1, "machine_type": "g2-standard-8", "zone": "us-central1-a"}
    usual |= {"max_nodes": 2, "hourly_price_usd": 0.85}
    pools = [
        Pool(name=name, resources=gpus, spot="spot" in name, **usual, **special.get(name, {}))
        for name, gpus in shapes.items()
    ]
    about = {"project": "p", "zone": "us-central1-a", "cluster": "c", "idle_monthly_usd": 100}
    about |= {"kubeconfig": bed.kubeconfig, "namespace": bed.namespace, "run_limit_seconds": 7200}
    return "dev", GkeLab(pools=pools, **about | changes)


def provide_images(bed, build, folder, python=sys.executable):
    """The default one has the stand-in GPU."""
    tools = folder / "image"
    tools.mkdir(exist_ok=True)
    (tools / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"\n')
    (tools / "python3").chmod(0o755)
    variables = build.gpu_variables
    bed.kubelet.images[gpu_pod.DEFAULT_IMAGE] = variables | {"PATH": f"{tools}:{variables['PATH']}"}


def provide_torch(bed, build, folder):
    """The real one, in the default image."""
    provide_images(bed, build, folder, workload_python())
    _provide_module(bed, folder, "sitecustomize.py", AS_IF_ON_A_GPU)
    bed.kubelet.images[gpu_pod.DEFAULT_IMAGE]["OMP_NUM_THREADS"] = "1"


def provide_torchrun(bed, folder):
    _provide_module(bed, folder, "torch/distributed/run.py", TORCHRUN)


def _provide_module(bed, folder, path, source):
    (folder / "packages" / path).parent.mkdir(parents=True)
    (folder / "packages" / path).write_text(source)
    bed.kubelet.images[gpu_pod.DEFAULT_IMAGE]["PYTHONPATH"] += f":{folder}/packages"


def meanwhile(action):
    """Run in a thread. `.result()` waits for it, and raises its failure."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(action)
    pool.shutdown(wait=False)
    return future


def suit_jobs_to_the_bed(monkeypatch):
    """Its pods share this machine's ports and cores."""
    for port in ("METRICS_PORT", "RENDEZVOUS_PORT", "HEARTBEAT_PORT"):
        monkeypatch.setattr(training_job, port, free_port())
    monkeypatch.setattr(training_job, "WINDOWS", {"GPULAB_DURATION": "10m", "GPULAB_EVERY": "20m"})
    monkeypatch.setattr(waiting, "FIRST_POLL_SECONDS", 1)


def run_job(workload, nodes="1", dry_run=False, steps=None, **fields):
    return submit.submit(workload, Pod(**fields), steps, nodes, "job", None, dry_run, "out")


def left_in(bed):
    """What is there, and is not on its way out."""
    items = bed.cluster.items("pods,configmaps,secrets,services,jobs.batch,pvc")
    return {
        each["metadata"]["name"] for each in items if "deletionTimestamp" not in each["metadata"]
    }
