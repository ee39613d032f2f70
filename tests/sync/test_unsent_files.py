"""--sync leaves credentials and ignored data behind, and says so."""

import shutil
import stat

import pytest

from gpulab import GpulabError
from gpulab.common import cache
from playbooks import flags
from playbooks.profile import profile
from tests.support.projects import commit, files_of_a_pass, git, install, workload_of, write

KEY = "-----BEGIN PRIVATE KEY-----\nbWFkZSB1cA==\n"
CREDENTIALS = {
    **dict.fromkeys([".env", ".env.local", "deploy/id_ed25519", ".aws/config", ".netrc"], "x"),
    "sa-key.json": '{"type": "service_account", "private_key": "' + KEY.replace("\n", "\\n") + '"}',
    "server.pem": KEY,
    "token": "hf_" + "aB3" * 11,
}
HARMLESS = {
    ".env.example": "A=",
    "id_ed25519.pub": "",
    "config.json": "{}",
    "keys.py": f"'''{KEY}'''",
}
# As nanoGPT does it: without meta.pkl the model is another, and without train.bin it fails.
TRAINING = """
import os
print("small" if os.path.exists("data/char/meta.pkl") else "large", "vocabulary")
open(os.path.join("data", "char", "train.bin"))
"""


@pytest.fixture(autouse=True)
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULAB_HOME", str(tmp_path / "cache"))
    files = {
        "train.py": TRAINING,
        "data/char/prepare.py": "",
        ".gitignore": "*.bin\n*.pkl\n*cache*",
    }
    commit(write(tmp_path / "repo", files))
    monkeypatch.chdir(tmp_path / "repo")
    return tmp_path / "repo"


def test_credentials_stay_behind_and_are_named_unless_asked_for(repo, capsys):
    write(repo, CREDENTIALS | HARMLESS)

    sent = files_of_a_pass(install(workload_of(repo)))

    assert sent.keys() & (CREDENTIALS | HARMLESS).keys() == HARMLESS.keys()
    told = capsys.readouterr().err
    assert all(f"--data {name}" in told for name in CREDENTIALS)
    assert "ignored by git" not in told
    assert ".env" in files_of_a_pass(install(workload_of(repo, data=[str(repo / ".env")])))


def test_nobody_else_can_read_the_hosts_copies(repo):
    write(repo, {"train.bin": "data"})

    install(workload_of(repo, data=[str(repo / "train.bin")]))

    for kind in ("code", "data"):
        copies = [*(cache.home() / kind).glob("**/files/*"), *(cache.home() / kind).glob("**/*.py")]
        assert copies
        for path in (cache.home() / kind, *copies):
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


def test_ignored_data_is_named_before_the_run_in_its_failure_and_in_the_report(repo, capsys):
    write(repo, dict.fromkeys(["data/char/train.bin", "data/char/meta.pkl", ".mypy_cache/a"], ""))

    def run(*data):
        workload = flags.workload(None, "python3 train.py")
        flags.add_project(workload, ".", None, (), (), data)
        return profile(workload, flags.plan("local", None, "baseline"), None)

    with pytest.raises(GpulabError, match=r"You have data/char/train\.bin.*--data data/char/train"):
        run()
    assert "add --data data/char/meta.pkl --data data/char/train.bin\n" in capsys.readouterr().err
    (warning,) = run("data/char/train.bin")["warnings"]
    assert warning.endswith("would bring: data/char/meta.pkl")
    assert run("data/char")["warnings"] == []


@pytest.mark.parametrize("synced", [".", "data"])
def test_a_repository_that_git_refuses_sends_nothing(repo, synced, monkeypatch):
    write(repo, {".git/info/exclude": "private", "data/private": ""})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")

    with pytest.raises(GpulabError, match=f"safe.directory {repo}"):
        install(workload_of(repo / synced))

    git(repo, "config", "--file", str(repo.parent / "trust"), "safe.directory", str(repo))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(repo.parent / "trust"))
    assert "private" not in str(files_of_a_pass(install(workload_of(repo / synced))).keys())


def test_without_git_its_own_list_of_exclusions_still_holds(repo, tmp_path, monkeypatch):
    write(repo, {".git/info/exclude": "private", "private": ""})
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(shutil.which("python3"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    assert "private" not in files_of_a_pass(install(workload_of(repo)))
    with pytest.raises(GpulabError, match="git is not installed"):
        install(workload_of(repo / "data"))
