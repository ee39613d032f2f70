"""Unix time that never jumps, as the tracer keeps it."""

import time

_BOOT_NS = time.time_ns() - time.monotonic_ns()


def now_ns() -> int:
    return _BOOT_NS + time.monotonic_ns()
