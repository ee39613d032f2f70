# no-gc-collect: a line that calls gc.collect() again and again mostly collects young objects only.
import functools
import gc

from gpulab_hook.fixes.base import seldom

gc.collect = seldom("no-gc-collect", gc.collect, instead=functools.partial(gc.collect, 0))
