"""This machine."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO

from gpulab.hosts.base import OnLine


class LocalHost:
    name = "this machine"
    python = sys.executable

    def run(self, argv: Sequence[str], stdin: bytes, stdout: IO[bytes], on_line: OnLine) -> int:
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            with subprocess.Popen(
                argv, stdin=source, stdout=stdout, stderr=subprocess.PIPE
            ) as child:
                try:
                    for line in child.stderr or ():
                        on_line(line.decode(errors="replace").rstrip("\n"))
                except KeyboardInterrupt:
                    child.terminate()
                    raise
        return child.returncode

    def close(self) -> None:
        pass
