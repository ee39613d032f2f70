"""Installing programs with the real rattler, from a channel in a folder."""

import hashlib
import json
import sys
import tarfile

import pytest

from gpulab import programs
from gpulab.errors import GpulabError

PACKAGE = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}


@pytest.fixture(autouse=True)
def channel(tmp_path, monkeypatch):
    files = {"bin/tool": "works", "info/files": "bin/tool", "info/index.json": json.dumps(PACKAGE)}
    (noarch := tmp_path / "channel/noarch").mkdir(parents=True)
    with tarfile.open(packed := noarch / "tool-1-0.tar.bz2", "w:bz2") as archive:
        for name, text in files.items():
            (tmp_path / "file").write_text(text)
            archive.add(tmp_path / "file", name)
    record = PACKAGE | {"depends": [], "sha256": hashlib.sha256(packed.read_bytes()).hexdigest()}
    (noarch / "repodata.json").write_text(json.dumps({"packages": {packed.name: record}}))
    monkeypatch.setattr(programs, "CHANNEL", noarch.parent.as_uri())
    monkeypatch.setenv("GPULAB_HOME", str(tmp_path / "home"))


def test_a_program_is_installed_with_none_of_rattlers_threads_in_our_process():
    prefix = programs.install("tool", ["tool=1"])

    assert (prefix / "bin/tool").read_text() == "works"
    assert programs.installed("tool", ["tool=1"]) == prefix
    assert "rattler" not in sys.modules


def test_a_failure_gives_rattlers_reason_and_leaves_nothing_installed():
    with pytest.raises(GpulabError, match="Could not install tool=2") as failure:
        programs.install("tool", ["tool=2"])

    assert "No candidates" in failure.value.evidence
    assert programs.installed("tool", ["tool=2"]) is None
