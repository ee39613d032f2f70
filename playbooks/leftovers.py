"""Sessions that a lost connection left on a host."""

from pathlib import Path

from gpulab.errors import GpulabError
from gpulab.session.folder import create_folder
from gpulab.session.manifest import Manifest, Plan
from playbooks.analyze import write_report
from playbooks.connect import Target
from playbooks.run_pass import Run, read_pass, stop_and_fetch


def fetch_leftovers(target: Target) -> list[Path]:
    """Passes that still run are stopped. Those that finished get their report."""
    folders = []
    for stored in target.agent.call("leftovers"):
        manifest = Manifest.model_validate(stored)
        if not manifest.plan:
            continue
        plan = manifest.plan
        if own := _own_copy(plan):
            manifest = own
        else:
            plan.folder = str(create_folder(None, manifest.workload.label))
            manifest.passes.clear()  # those that were fetched went to another machine
        _complete(Run(target, manifest, plan))
        target.agent.call("remove", session=plan.id)
        folders.append(Path(plan.folder))
    return folders


def _own_copy(plan: Plan) -> Manifest | None:
    try:
        manifest = Manifest.load(Path(plan.folder))
    except GpulabError:
        return None
    return manifest if manifest.plan and manifest.plan.id == plan.id else None


def _complete(run: Run) -> None:
    for name in run.plan.passes:
        if not run.is_fetched(name):
            stop_and_fetch(run, name)
    finished = [name for name in run.plan.passes if run.is_fetched(name)]
    for name in finished:
        read_pass(run, name)
    run.manifest.state = "complete" if finished == run.plan.passes else "interrupted"
    run.manifest.save(Path(run.plan.folder))
    if finished:
        write_report(Path(run.plan.folder), run.manifest)
