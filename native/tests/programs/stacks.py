"""Launches from many kinds of frame, and prints what `traceback` sees at each launch."""

import asyncio
import json
import sys
import threading
import traceback

import cuda

expected = {}
addresses = set()


def stack(frame):
    return [
        [f.f_code.co_filename, getattr(f.f_code, "co_qualname", f.f_code.co_name), line]
        for f, line in traceback.walk_stack(frame)
    ]


def launch(name):
    expected[name] = (stack(sys._getframe()), cuda.raw_launch(name.encode(), 1))[0]


def generator():
    launch("generator before")
    yield
    launch("generator after")


def delegating():
    yield from generator()


async def coroutine():
    await asyncio.sleep(0)
    launch("coroutine")


class Model:
    def __init__(self, name):
        launch(name)

    @property
    def value(self):
        return launch("property")

    def __getitem__(self, index):
        launch(f"subscript {index}")


def recurse(depth):
    return recurse(depth - 1) if depth else launch("recursion")


def größe():
    launch("accents")


def in_thread(number):
    for turn in range(20):
        launch(f"thread {number} {turn}")


class FileName(str):
    pass


def short_lived(number, file, blank_lines):
    """Code of the same size, made and freed again and again, so that addresses repeat."""
    scope = {"launch": launch}
    source = "def made(name):\n" + "\n" * blank_lines + "    launch(name)\n"
    exec(compile(source, file, "exec"), scope)
    made = scope.pop("made")
    addresses.add(id(made.__code__))
    made(f"short-lived {number}")


cuda.init()
launch("module")
launch("same function, next line")
list(delegating())
asyncio.run(coroutine())
for repeat in range(100):  # often enough for the interpreter to specialise these
    model = Model(f"constructor {repeat}")
    model[repeat]
assert model.value is None
[launch(f"comprehension {i}") for i in range(2)]
sorted([1], key=lambda _: launch("called from C"))
recurse(100)
größe()
for number, file in enumerate(["naïve.py", "模型.py", "🙂.py", FileName("subclass.py")]):
    short_lived(-1 - number, file, 0)
for number in range(200):
    short_lived(number, f"file{number % 3}.py", number % 7)
threads = [threading.Thread(target=in_thread, args=(n,)) for n in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
cuda.sync()
print(json.dumps({"stacks": expected, "distinct_addresses": len(addresses)}))
