"""invoke compare, given two git revisions and a command."""

import tempfile
from pathlib import Path
from typing import Any

from gpulab.comparison import result
from gpulab.errors import GpulabError
from gpulab.progress import say
from gpulab.session.folder import check_out_folder, create_folder
from gpulab.session.manifest import Code, Plan, Workload
from gpulab.sync import git
from playbooks import compare
from playbooks.profile import profile
from playbooks.targets.connect import connect
from playbooks.trials.rounds import SIDES
from playbooks.trials.versions import PROFILE_PASSES


def compare_revisions(
    revisions: tuple[str, str],
    workload: Workload,
    limits: compare.Limits,
    rounds: int | None,
    host: str | None,
    out: str | None,
) -> dict[str, Any]:
    """Profile each in a checkout of its own. The user's working tree is only read."""
    if not (workload.command and workload.code):
        raise GpulabError("Two revisions need --command.", 'Add --command "python train.py".')
    check_out_folder(out)
    project = Path(workload.code.folder)
    commits = [_commit(project, revision) for revision in revisions]
    if "HEAD" in revisions and git.has_changed_tracked_files(project):
        say("HEAD is compared as it was committed, without your later edits.", "yellow")
    with connect(host, start=True) as target:
        passes = PROFILE_PASSES[bool(target.facts.gpus)]
    folder = create_folder(out, f"compare {' '.join(revisions)}")
    with tempfile.TemporaryDirectory() as scratch:
        for side, commit in zip(SIDES, commits, strict=True):
            if not (code := git.check_out(project, commit, Path(scratch, side, project.name))):
                raise GpulabError(f"git could not check {commit} out.", "See `git fsck`.")
            say(f"\n{side.capitalize()}: {commit[:12]}", "bold")
            its_own = workload.model_copy(deep=True, update={"code": Code(folder=str(code))})
            its_own.data = [_brought(path, project, code) for path in workload.data]
            plan = Plan(host=host, passes=passes, optional=passes[1:])
            profile(its_own, plan, str(folder / side))
        sessions = result.open_sides(folder / SIDES[0], folder / SIDES[1])
        evidence = result.stored_evidence(*sessions)
        if rounds or (rounds is None and compare.is_open(evidence, limits)):
            return compare.by_rounds(sessions, rounds, host, limits, folder, yes=False)
        return compare.conclude(sessions, evidence, limits, folder)


def _commit(project: Path, revision: str) -> str:
    if not (commit := git.commit(project, revision)):
        raise GpulabError(
            f"git knows no revision {revision!r} in {project}.",
            "With --command, BEFORE and AFTER are revisions. In CI, fetch both: fetch-depth: 0.",
        )
    return commit


def _brought(data: str, project: Path, checkout: Path) -> str:
    """Give data that lies inside the project the same place in the checkout."""
    if not Path(data).is_relative_to(project):
        return data
    link = checkout / Path(data).relative_to(project)
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(data)
    return str(link)
