"""The most memory that tensors took on one GPU or, without a GPU, that the process took."""

import resource
import sys

from gpulab_hook.gpu_clock import gpus_in_use, torch_cuda
from gpulab_hook.probes import BaseProbe, Results


class Probe(BaseProbe):
    def stop(self) -> Results:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        on_cpu = resident if sys.platform == "darwin" else resident << 10
        on_gpus = (torch_cuda().max_memory_allocated(gpu) for gpu in gpus_in_use())
        return {"peak_memory_bytes": max(on_gpus, default=on_cpu)}
