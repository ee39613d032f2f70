"""Has the Python stacks of this process and of its workers sampled, once it is nearly warm."""

from gpulab_hook import sampler
from gpulab_hook.probes import BaseProbe


class Probe(BaseProbe):
    def prepare(self) -> None:
        sampler.start(sampler.STEPPING_INTERVAL_US)
        sampler.open_gate()
