"""Scenes for the sampler, for any Python: `sampled.py SCENE`."""

import json
import os
import signal
import sys
import threading
import time
import traceback
import warnings

from gpulab_hook import sampler


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def sleep(seconds):
    time.sleep(seconds)


def stacks():
    seen = []

    def look():
        for act in (lambda: seen.append(traceback.extract_stack()[-2::-1]), None):
            act() if act else time.sleep(0.2)

    class Ünïcode:
        def __init__(self):
            sorted([1], key=lambda _: look())

    def generator():
        yield look()

    far = "def far():\n" + "    x = 1\n" * 300 + "\n" * 300 + "    for _ in [1]:\n        look()"
    scope = {"look": look}
    exec(compile(far, "далеко.py", "exec"), scope)
    Ünïcode()
    list(generator())
    scope["far"]()
    print(json.dumps([[[f.filename, f.name, f.lineno] for f in stack] for stack in seen]))


def states():
    def read():
        os.read(os.pipe()[0], 1)

    def lock():
        held = threading.Lock()
        held.acquire()
        held.acquire()

    def want_the_gil():
        while True:
            os.stat("/")  # noqa: PTH116 (it lets go of the GIL)

    def hold_the_gil():
        for _ in range(10):
            sum(range(3_000_000))

    for target in (lambda: sleep(60), read, lock, want_the_gil):
        threading.Thread(target=target, daemon=True).start()
    hold_the_gil()


def shares():
    def hold_the_gil(_):
        sum(range(1_000_000))

    took = dict.fromkeys([spin, hold_the_gil, sleep], 0)
    for function in list(took) * 30:
        began = time.monotonic()
        function(0.015)
        took[function] += time.monotonic() - began
    print(json.dumps({f.__name__: seconds for f, seconds in took.items()}))


def crowded():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for _ in range(4):
        if not os.fork():
            end = time.monotonic() + 1
            while time.monotonic() < end:
                pass
            os._exit(0)
    spin(1)


def forked():
    if not (worker := os.fork()):
        spin(60)
    time.sleep(0.5)
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    print(worker)


def churn():
    def work(number):
        scope = {}
        exec(f"def made(n): return made(n - 1) if n else sum(range({20_000 + number}))", scope)
        scope["made"](number % 400)

    for number in range(1500):
        threading.Thread(target=work, args=[number]).start()


warnings.simplefilter("ignore", DeprecationWarning)
sampler.start(sampler.STEPPING_INTERVAL_US)
globals()[sys.argv[1]]()
