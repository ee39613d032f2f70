import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import native, sessions


@dataclass
class Traced:
    folder: Path
    status: int
    stdout: str
    stderr: str

    @functools.cached_property
    def session(self):
        return sessions.read(self.folder)

    def column(self, sql, *parameters):
        return sessions.column(self.session, sql, *parameters)

    def count(self, table):
        return sessions.count(self.session, table)


@pytest.fixture
def trace(plain_build, tmp_path):
    """Runs a program, or Python source, with the tracer injected and these variables set."""

    def run(program, build=plain_build, status=0, **variables):
        argv = native.python_program(program) if isinstance(program, str) else program
        env = build.traced_env(tmp_path / "trace", **variables)
        done = subprocess.run(
            argv, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == status, done.stderr
        return Traced(tmp_path / "trace", done.returncode, done.stdout, done.stderr)

    return run
