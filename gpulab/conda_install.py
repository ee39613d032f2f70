"""Installs conda packages: python -m gpulab.conda_install CHANNEL PREFIX CACHE PACKAGE...

This is a process of its own, which ends without Python's clean-up. rattler's threads can call into
Python after their work is done, and crash it if it is shutting down.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(channel: str, prefix: str, cache: str, *packages: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], packages, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=Path(cache), show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
