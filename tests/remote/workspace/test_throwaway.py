"""A pass changes none of the user's files, and still finds all of them."""

import os
import shlex
import venv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab import GpulabError, open_session
from gpulab.analysis.sources import Sources
from gpulab.remote.shell_text import prefixed
from gpulab.remote.workspace import throwaway
from gpulab.remote.workspace.leases import Leases
from gpulab.remote.workspace.venvs import site_packages
from playbooks import flags
from playbooks.profile import profile
from tests.support.projects import commit, contents, git, write

FILES = {"ckpt.pt": "weights", "metrics.csv": "loss", ".gitignore": "data\n", "data/x": "ignored"}
LARGE = b"x" * throwaway.LARGE_BYTES


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """All of the user's files. The project is a repository among them, and the current folder."""
    project = write(tmp_path / "mine/project", FILES)
    commit(project)
    monkeypatch.chdir(project)
    return tmp_path / "mine"


@pytest.fixture
def run(mine, tmp_path):
    def run(command, sync=None, in_place=False, share=(), env=(), python=None):
        """What the command prints. Unless it may, it must have changed nothing."""
        workload, before = flags.workload(None, command, python), contents(mine)
        flags.add_project(workload, sync, None, env, (), ())
        flags.add_originals(workload, in_place, share)
        profile(workload, flags.plan("local", None, "baseline"), str(tmp_path / "out"))
        assert in_place or share or contents(mine) == before
        return (tmp_path / "out/baseline/output.log").read_text()

    return run


def test_a_command_reads_ignored_data_and_changes_nothing(run):
    printed = run(
        "cat data/x; echo new > ckpt.pt; : > metrics.csv; rm -r data; touch more; git ls-files"
    )

    assert printed.split() == ["ignored.gitignore", "ckpt.pt", "metrics.csv"]


def test_in_place_is_what_one_asks_for(run):
    run("echo new > ckpt.pt", in_place=True)

    assert Path("ckpt.pt").read_text() == "new\n"


@pytest.mark.parametrize("sync", [None, "."])
def test_links_out_of_the_folder_lead_to_copies(run, mine, sync):
    write(mine, {"store/best.pt": "best", "elsewhere/deep": "deep"})
    for name, target in {
        "runs": "../store",
        "best": mine / "store/best.pt",
        "new": "../no",
    }.items():
        Path(name).symlink_to(target)
    (mine / "store/onward").symlink_to(mine / "elsewhere")

    printed = run(
        "cat best runs/onward/deep; echo 2 | tee best new runs/onward/deep; cat runs/b*", sync
    )

    assert printed == "bestdeep2\n2\n"


@pytest.mark.parametrize("sync", [None, "."])
def test_the_folders_own_path_in_the_command_leads_to_the_copy(run, mine, sync, monkeypatch):
    monkeypatch.setenv("HOME", str(mine))
    command = f'cat {mine}/project/data/x; echo 1 | tee ~/project/ckpt.pt "$METRICS"'

    assert run(command, sync, env=[f"METRICS={mine}/project/metrics.csv"]) == "ignored1\n"


def test_a_leading_cd_chooses_the_folder_and_a_repository_is_copied_whole(run, mine, monkeypatch):
    monkeypatch.chdir("/")

    assert run(f"cd {mine}/project/data && cat $(dirname $PWD)/ckpt.pt && rm x") == "weights"


def test_what_the_code_names_beside_the_folder_is_copied_too(run, mine):
    write(
        mine, {"sets/mnist/x": "digits", "project/train.sh": "cat ../sets/mnist/x; rm -r ../sets"}
    )

    assert run("sh train.sh") == "digits"


def test_a_file_outside_that_the_pass_lacks_is_named_and_share_brings_it(run, mine, tmp_path):
    write(mine, {"sets/x": "digits"})
    command = """python3 -c 'import os; print(open(os.path.join(os.pardir, "sets", "x")).read())'"""

    with pytest.raises(GpulabError, match=f"You have {mine}/sets/x.*--share"):
        run(command)
    (tmp_path / "out").rename(tmp_path / "failed")
    assert run(command, share=[".."]) == "digits\n"


@pytest.mark.linux
def test_a_large_file_is_shared_and_one_that_is_written_is_copied_first(run, mine):
    write(mine, {"project/data/train.bin": LARGE, "project/big.pt": LARGE})
    inode = Path("data/train.bin").stat().st_ino

    printed = run("stat -c %i data/train.bin && echo new > big.pt && cat big.pt")

    assert printed.splitlines() == [
        str(inode),
        f"gpulab: starting again with a copy of {mine}/project/big.pt, which the program writes",
        str(inode),
        "new",
    ]


def test_too_much_to_copy_is_refused_with_the_folder_to_share(mine, tmp_path, monkeypatch):
    write(mine, {f"project/data/images/{number}": "" for number in range(200)})
    monkeypatch.setattr(throwaway, "MOST_FILES", 150)
    project = str(mine / "project")

    def copy(*shared):
        originals = {"folders": [project], "working_folders": [project], "shared": shared}
        return throwaway.copy(tmp_path / "root", tmp_path / "none", Leases(), originals)

    with pytest.raises(GpulabError, match=f"--share {project}/data/images\n"):
        copy()
    assert not (tmp_path / "root").exists()
    assert (copy("data/images") / "data/images").resolve() == mine / "project/data/images"


def test_the_projects_own_python_serves_and_imports_the_copy_of_an_editable_install(run, mine):
    venv.create(".venv", symlinks=True)
    (site_packages(Path(".venv")) / "mine.pth").write_text(f"{mine}/project/src\n")
    write(mine, {"project/src/model.py": "open(__file__ + '.out', 'w'); print('imported')"})

    assert run(".venv/bin/python -B -c 'import model'") == "imported\n"


def test_a_copys_files_are_shown_by_their_originals_names(run, mine, tmp_path):
    copy = run("pwd").strip()

    shown = Sources(open_session(tmp_path / "out")).shown(f"{copy}/train.py")

    assert copy != str(Path.cwd()) and shown == f"{mine}/project/train.py"


@given(st.text(" '\"$a\\", min_size=1), st.sampled_from(["{}/x", "'{}/x'", '"{}/x"', "--to={}/x"]))
def test_a_path_is_redirected_whatever_the_copys_is_like_and_however_it_is_quoted(odd, spelling):
    command = "train /mine2 /not/mine " + spelling.format("/mine")

    words = shlex.split(prefixed(command, ["/mine"], f"/{odd}"))

    assert words[:3] == ["train", "/mine2", "/not/mine"]
    assert words[3:] in ([f"/{odd}/mine/x"], [f"--to=/{odd}/mine/x"])


def test_text_that_the_shell_would_not_take_for_the_home_stays(monkeypatch):
    monkeypatch.setenv("HOME", "/me")
    command = """fit 'y ~ x' '$HOME/a' "$HOME/b" ~/c"""

    redirected = prefixed(command, ["/me"], "/copy")

    assert redirected == """fit 'y ~ x' '$HOME/a' "/copy$HOME/b" /copy/me/c"""


@pytest.mark.parametrize("sync", [None, "."])
@pytest.mark.parametrize(
    "path",
    [
        "{0}/a\\ link/ckpt.pt",
        '"$HOME"/project/ckpt.pt',
        "$EXPORTED/ckpt.pt",
        "file://{0}/project/ckpt.pt",
    ],
)
def test_so_does_any_other_way_to_spell_it(run, mine, monkeypatch, path, sync):
    (mine / "a link").symlink_to("project")
    monkeypatch.setenv("HOME", str(mine))
    monkeypatch.setenv("EXPORTED", str(mine / "project"))

    assert (
        run(f'P={path.format(mine)}; cat "${{P#file://}}"; rm "${{P#file://}}"', sync) == "weights"
    )


@pytest.mark.parametrize(
    "start", ["export A=1 && cd {} &&", "cd {} || exit 1;", "ls > /dev/null; cd {}\n"]
)
def test_a_folder_that_the_command_enters_is_copied(run, mine, monkeypatch, start):
    monkeypatch.chdir(write(mine / "elsewhere", {"a": ""}))

    assert run(f"{start.format(mine / 'project')} cat ckpt.pt; rm ckpt.pt") == "weights"


def test_the_folders_own_path_in_its_scripts_leads_to_the_copy(run, mine):
    write(mine, {"project/run.sh": f"cd {mine}/project; cat ckpt.pt; rm ckpt.pt"})

    assert run("sh run.sh") == "weights"


def test_a_working_folder_that_is_also_an_environment_and_data_in_a_bin_are_copied(
    run, mine, monkeypatch
):
    write(mine, {"project/data/pyvenv.cfg": "", "bin/best.pt": "best"})
    monkeypatch.chdir("data")
    Path("best").symlink_to(mine / "bin/best.pt")

    assert run("cat x best; echo | tee x > best") == "ignoredbest"


def test_without_git_code_that_uses_the_folder_above_gets_that(run, mine, monkeypatch):
    script = "import sys; sys.path.append('..'); import common"
    write(mine, {"plain/common.py": "print('found')", "plain/scripts/train.py": script})
    monkeypatch.chdir(mine / "plain/scripts")

    assert run("python3 train.py") == "found\n"


def test_git_works_in_a_submodule(run, mine, monkeypatch):
    revision = commit(write(mine / "library", {"a": ""}))
    git(".", "submodule", "add", str(mine / "library"), "library")
    monkeypatch.chdir("library")

    assert run("git rev-parse HEAD") == f"{revision}\n"


def test_poetry_keeps_the_environment_that_it_has_for_the_original(run, mine, monkeypatch):
    poetry = '#!/bin/sh\nif [ $1 = env ]; then echo "/envs$PWD"; else echo "$VIRTUAL_ENV"; fi'
    write(mine, {"tools/poetry": poetry}).joinpath("tools/poetry").chmod(0o755)
    monkeypatch.setenv("PATH", f"{mine}/tools:{os.environ['PATH']}")

    assert run("poetry run python train.py") == f"/envs{mine}/project\n"


@pytest.mark.linux
def test_a_large_file_is_not_shared_with_what_a_container_would_start(run, mine):
    write(mine, {"project/big.pt": LARGE, "project/run.sh": "stat -c %i big.pt # docker run"})

    assert int(run("sh run.sh")) != Path("big.pt").stat().st_ino


def test_sharing_what_does_not_exist_is_refused(run):
    with pytest.raises(GpulabError, match=r"there is no .*/outputs"):
        run("true", share=["outputs"])
