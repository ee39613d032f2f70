"""Store the agent, which arrives on standard input, and print its path. Run with `python3 -c`."""

import os
import sys
import tempfile
import zipimport
from pathlib import Path

with tempfile.NamedTemporaryFile() as received:
    agent = sys.stdin.buffer.read()
    received.write(agent)
    received.flush()
    # The agent knows where things are kept, so it is asked where it belongs.
    cache = {}  # type: ignore[var-annotated]
    exec(zipimport.zipimporter(received.name + "/gpulab/remote").get_code("cache"), cache)

path: Path = cache["entry"]("agents/agent", agent.hex()).with_suffix(".pyz")
if not path.exists():
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(agent)
    partial.replace(path)
print(f"\n{path}")
