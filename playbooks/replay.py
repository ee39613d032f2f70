"""invoke replay: run a stored session again, say what did not match, and compare the two."""

import shlex
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from gpulab.comparison.environment import Difference
from gpulab.comparison.timings import finished_passes
from gpulab.errors import INVOKE, GpulabError
from gpulab.lab.catalogue import CATALOGUE, find_gpu
from gpulab.progress import plain
from gpulab.report.comparison import print_comparison, print_differences
from gpulab.session.folder import check_out_folder
from gpulab.session.manifest import Manifest, Workload
from gpulab.session.session import Session, open_session
from playbooks.compare import compare
from playbooks.flags import sync_folder
from playbooks.profile import profile
from playbooks.sessions import locate
from playbooks.targets.connect import connect
from playbooks.trials import rerun
from playbooks.trials.interruption import explaining_ctrl_c

LAB_SETTINGS = ("gpu", "gpu_count", "machine_type")
ABSENCES = {("gpu", "name"), ("gpu", "MIG slice")}


def replay(
    session: str,
    host: str | None = None,
    device: str | None = None,
    python: str | None = None,
    sync: str | None = None,
    out: str | None = None,
    yes: bool = False,
) -> dict[str, Any]:
    check_out_folder(out)
    recorded = open_session(locate(session))
    _check(recorded, sync)
    moved_to = sync_folder(sync) if sync else None
    rerun.check_runnable(recorded, yes)
    with connect(host, start=True, like=recorded.manifest) as target:
        again = rerun.fit(recorded.manifest, target, host, device, python)
    if moved_to:
        _move_code(again.workload, moved_to)

    replayed = profile(again.workload, again.plan, out)["session"]
    finish = shlex.join([INVOKE, "compare", str(recorded.folder), replayed])
    with explaining_ctrl_c(Path(replayed), f"The replay is whole. To compare it: {finish}"):
        comparison = compare(str(recorded.folder), replayed, rounds="0")
        unmatched = _unmatched(comparison["environment"], recorded, open_session(replayed))
    lacks_hardware = any(row["group"] in ("gpu", "lab") for row in unmatched)
    return comparison | {
        "session": replayed,
        "unmatched": unmatched,
        "matching_lab": matching_lab(recorded.manifest) if lacks_hardware else {},
    }


def print_replay(replayed: dict[str, Any]) -> None:
    if replayed["unmatched"]:
        print_differences("Could not be matched", replayed["unmatched"])
    else:
        print("\nAll that the session recorded was matched.")
    if replayed["matching_lab"]:
        print("\nFor a lab like the recorded one:")
        for name, value in replayed["matching_lab"].items():
            print(plain(f"  {shlex.join(['pulumi', 'config', 'set', name, value])}"))
    print_comparison(replayed, with_environment=False)
    print(plain(f"Session: {replayed['session']}"))


def matching_lab(manifest: Manifest) -> dict[str, str]:
    """Return a lab's settings for the recorded GPU, if Google rents it."""
    gpus = manifest.host.gpus if manifest.host else []
    lab = manifest.lab or {"gpu": find_gpu(gpus[0].name) if gpus else None, "gpu_count": len(gpus)}
    if not lab.get("gpu"):
        return {}
    driver = gpus[0].driver.partition(".")[0] if gpus else None
    settings = {to_camel(name): lab.get(name) for name in LAB_SETTINGS}
    settings |= {"driver": driver if driver in CATALOGUE.drivers else None, "mig": manifest.slice}
    return {name: str(value) for name, value in settings.items() if value}


def _check(recorded: Session, sync: str | None) -> None:
    if not finished_passes(recorded):
        raise GpulabError(
            f"{recorded.folder} has no finished pass to compare a replay with.",
            f"Finish it instead: {INVOKE} profile --resume {shlex.quote(str(recorded.folder))}",
        )
    if sync and not recorded.manifest.workload.code:
        raise GpulabError("This session sent no folder with --sync.", "Leave out --sync.")


def _move_code(workload: Workload, folder: Path) -> None:
    """Point the workload at its code's new folder, along with the data that lay inside it."""
    if code := workload.code:
        for index, path in enumerate(map(Path, workload.data)):
            if path.is_relative_to(code.folder):
                workload.data[index] = str(folder / path.relative_to(code.folder))
        code.folder = str(folder)


def _unmatched(
    differences: list[Difference], recorded: Session, replayed: Session
) -> list[Difference]:
    """List what the replay missed: what the session recorded, and its lack of a GPU or slice."""
    missed = [
        row
        for row in differences
        if row["before"] is not None or (row["group"], row["name"]) in ABSENCES
    ]
    return missed + [
        {"group": "passes", "name": name, "before": "finished", "after": None}
        for name in finished_passes(recorded)
        if name not in finished_passes(replayed)
    ]
