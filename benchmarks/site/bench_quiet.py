"""Asks benchmarks/sharing.py to pause the other jobs."""

import os
import socket

_held: list[socket.socket] = []


def begin() -> None:
    if not _held:
        _held.append(server := socket.socket(socket.AF_UNIX))
        server.connect("\0" + os.environ["GPULAB_BENCH_SOCKET"])
        server.send(os.environ["GPULAB_BENCH_JOB"].encode())
        server.recv(2)


def end() -> None:
    if _held:
        with _held.pop() as server:
            server.shutdown(socket.SHUT_RDWR)  # a forked worker may have it open too


def lasts() -> bool:
    return bool(_held)
