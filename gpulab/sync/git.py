"""What git knows of a folder. Nothing here writes to the user's repository."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from gpulab.errors import GpulabError

SUBMODULE = "160000"


def files(folder: Path) -> dict[str, bool] | None:
    """Return whether each unignored path is tracked, or None if git does not manage the folder."""
    is_root = (folder / ".git").exists()
    if not is_root and _git(folder, "check-ignore", "--quiet", ".") is not None:
        return None
    listed = _git(folder, "ls-files", "-zt", "--cached", "--others", "--exclude-standard")
    if listed is None:
        _refuse_guessing(folder)
        return None
    return {line[2:].rstrip("/"): line[0] != "?" for line in listed.split("\0") if line}


def _refuse_guessing(folder: Path) -> None:
    """Fail inside a repository: only git knows its ignore rules, which may hide private files."""
    top = next((each for each in (folder, *folder.parents) if _is_repository(each)), None)
    if top and shutil.which("git"):
        raise GpulabError(
            f"git cannot read the repository at {top}, so gpulab cannot tell what it ignores.",
            "If it has another owner and you trust it: "
            f"git config --global --add safe.directory {shlex.quote(str(top))}\n"
            "Otherwise `git status` there says what is wrong.",
        )
    if top and top != folder:
        raise GpulabError(
            f"{folder} is a part of the repository at {top}, and git is not installed.",
            "Install git, so that gpulab can tell which files it ignores.",
        )


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.exists(folder / ".git/HEAD")  # noqa: PTH110, PTH113


def commit(folder: Path, revision: str = "HEAD") -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return (found or "").strip() or None


def has_changed_tracked_files(folder: Path) -> bool:
    return _git(folder, "status", "--porcelain", "--untracked-files=no", ".") != ""


def check_out(folder: Path, revision: str, scratch: Path) -> Path | None:
    """Check a commit out inside `scratch`, and return the folder's path there."""
    top = (_git(folder, "rev-parse", "--show-toplevel") or "").removesuffix("\n")
    if (
        not (top and revision.isalnum())
        or _git(folder, "clone", "--shared", "--no-checkout", top, str(scratch)) is None
        or _git(scratch, "checkout", "--detach", f"{revision}^{{commit}}") is None
    ):
        return None
    for line in (_git(scratch, "ls-files", "-z", "--stage") or "").split("\0"):
        about, _, name = line.partition("\t")
        if about.startswith(SUBMODULE) and Path(top, name, ".git").exists():
            check_out(Path(top, name), about.split()[1], scratch / name)
    return scratch / folder.relative_to(top)


def _git(folder: Path, *arguments: str) -> str | None:
    """Run git and return its output, or None if it fails or is not installed."""
    settings = ["-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}"]
    # Inside a git hook these would name the hook's repository, whatever the folder.
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in elsewhere}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *settings, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
