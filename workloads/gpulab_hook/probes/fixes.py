"""Which fixes changed something in the program, and where."""

from gpulab_hook import tuned
from gpulab_hook.probes import BaseProbe, Results


class Probe(BaseProbe):
    def stop(self) -> Results:
        return {"fixes": tuned.applied(), "withdrawn": tuned.withdrawn(), "chosen": tuned.chosen()}
