"""`compare` as CI runs it: two git revisions and a command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sessions import failure_of, invoke

FLAGS = ["--host=local", f"--python={sys.executable}", "--command=python job.py"]


@pytest.fixture
def repository(tmp_path):
    """The job of its second commit sleeps for longer, and an edit after that would fail."""
    (folder := tmp_path / "repository").mkdir()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], cwd=folder, check=True)
    for seconds in (0.05, 3):
        (folder / "job.py").write_text(f"import time; time.sleep({seconds})")
        for words in (["add", "."], ["commit", "--quiet", "--message=sleep"]):
            subprocess.run([*git, *words], cwd=folder, check=True)
    (folder / "job.py").write_text("raise SystemExit(1)")
    return folder


def test_a_slower_commit_fails_the_gate_and_the_working_tree_is_left_alone(repository):
    gate = ["--fail-above=5%", "--out=../out", "--json"]
    done = invoke("compare", "HEAD~1", "HEAD", *FLAGS, *gate, cwd=repository)

    result = json.loads(done.stdout)
    assert (done.returncode, result["gate"]["state"]) == (1, "failed"), done.stderr
    assert Path(result["markdown"]).read_text().startswith("### Slower")
    assert (repository / "job.py").read_text() == "raise SystemExit(1)"


def test_a_revision_that_was_not_fetched_is_named(repository):
    done = invoke("compare", "origin/main", "HEAD", *FLAGS, cwd=repository)

    assert "no revision 'origin/main'" in failure_of(done)
