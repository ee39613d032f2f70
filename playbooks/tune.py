"""invoke tune: try fixes on a program from outside, prove them, and hand over those that help."""

import statistics
import time
from pathlib import Path
from typing import Any

from gpulab.analysis.sources import Sources
from gpulab.common.cache import write_json
from gpulab.comparison.statistics import Estimate
from gpulab.errors import INVOKE, GpulabError
from gpulab.report import tune_page
from gpulab.session.folder import check_out_folder, create_folder, in_use
from gpulab.session.manifest import Plan, Workload
from gpulab.session.session import open_session
from gpulab.session.summary_format import Place
from gpulab.session.tables import Row
from gpulab.units import parse_duration
from playbooks.sessions import TUNING, locate
from playbooks.staging import secrets
from playbooks.targets.connect import connect
from playbooks.trials import rerun
from playbooks.trials.interruption import explaining_ctrl_c
from playbooks.trials.search import Search, Trial
from playbooks.trials.speed_ups import FinalRounds
from playbooks.trials.versions import Version, Versions
from playbooks.tuning import agreement, fix_file, instructions
from playbooks.tuning.fixes import FIXES
from playbooks.tuning.signs import Signs

FORMAT_VERSION = 1
OVERTIME = 0.25  # of the budget
NO_GAIN = Estimate(1, 1, 1)
FILE, EXACT_FILE = "tuned.py", "tuned_full_precision.py"


def tune(
    workload: Workload | None,
    session: str | None,
    plan: Plan,
    budget: str,
    out: str | None,
    yes: bool,
) -> dict[str, Any]:
    seconds = parse_duration(budget)
    deadline = time.monotonic() + seconds
    check_out_folder(out)
    if bool(workload) == bool(session):
        raise GpulabError(
            "Give either a program or --session.",
            f'For example: {INVOKE} tune --sync . --command "python train.py"',
        )
    if not workload:
        workload, plan = rerun.in_place_of(open_session(locate(str(session))), plan, None, yes)
    if workload.ready or not (workload.steps or workload.duration_seconds):
        raise GpulabError(
            "tune needs a program that it can stop after some steps.",
            "Leave out --steps all. For a server, try settings of your own with `sweep --vary`.",
        )
    secrets.take_out(workload, plan)
    with connect(plan.host, start=True, plan=plan.model_copy(deep=True)) as target:
        has_gpu = bool(target.facts.gpus)
    folder = create_folder(out, f"tune {workload.label}")
    plan.counts_calls = True
    versions = Versions(workload, plan, folder)
    head = {"format_version": FORMAT_VERSION, "folder": str(folder), "workload": workload.label}
    kept = f"Nothing was handed over. The runs so far are sessions in {folder}"
    with in_use(folder), explaining_ctrl_c(folder, kept):
        write_json(folder / TUNING, head | {"state": "running"})
        try:
            signs = Signs(versions.profile(versions.original, has_gpu))
            versions.learn_from(signs, deadline)
            versions.outlast_first_uses()
            search = Search(versions, signs, OVERTIME * seconds)
            search.run()
        except BaseException as error:
            state = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            write_json(folder / TUNING, head | {"state": state})
            raise
        result = head | {"state": "complete"} | _result(search, folder)
        write_json(folder / TUNING, result)
        (folder / tune_page.PAGE).write_text(tune_page.render(result), "utf-8", "replace")
    return result


def _result(search: Search, folder: Path) -> dict[str, Any]:
    original, best = search.versions.original, search.best
    is_tuned = best is not original
    rows = [_row(search, name, trial) for name, trial in search.trials.items()]
    lowers_precision = any(row["kept"] and row["lowers_precision"] for row in rows)
    usual_ns = statistics.median(run.mean_step_ns for run in original.runs)
    final = search.final or FinalRounds(NO_GAIN, usual_ns, usual_ns)
    exact, without = (search.exact, final.exact) if lowers_precision else (best, final)
    summary = search.signs.summary
    return {
        **_gain(final.gain),
        "at_full_precision": _gain(without.gain if without else None)
        | {"fixes": exact.fixes if exact else []},
        "agreement": best.agreement.verdict if is_tuned and best.agreement else None,
        "weights_by_norm_only": best.agreement.by_norm_only if is_tuned and best.agreement else 0,
        "ratio_of_calls": final.ratio_of_calls,
        "fixes": rows,
        "file": _write(folder / FILE, best if is_tuned else None),
        "full_precision_file": _write(folder / EXACT_FILE, search.exact),
        "before": _side(original, search.first_signs, final.before_ns),
        "after": _side(best, search.signs, final.after_ns),
        "steps_to_break_even": search.steps_to_break_even(),
        "remaining": summary["findings"],
        "gpu": next((gpu["name"] for gpu in summary["devices"]), None),
        "largest_batch_factor": _largest_batch_factor(search),
    }


def _largest_batch_factor(search: Search) -> float | None:
    """Take the lower of two. A static cache grows with the batch, yet outlives the steps."""
    memories = (signs.summary["memory"] for signs in (search.first_signs, search.signs))
    factors = [memory["largest_batch_factor"] if memory else None for memory in memories]
    return min(filter(None, factors)) if all(factors) else None


def _gain(estimate: Estimate | None) -> Row:
    gain, *interval = (estimate or NO_GAIN).speedup
    return {"gain": gain, "interval": interval}


def _row(search: Search, name: str, trial: Trial) -> Row:
    fix, is_kept = FIXES[name], name in search.best.fixes
    proved = trial.version.agreement or (search.best.agreement if is_kept else None)
    replaced_by = [other for other in search.best.fixes if name in FIXES[other].replaces]
    places = _places(name, trial.version)
    return {
        "id": name,
        "title": fix.title,
        "kept": is_kept,
        "is_clearly_faster": bool(trial.estimate and trial.estimate.verdict == "faster"),
        **(_gain(trial.estimate) if trial.estimate else {"gain": None, "interval": None}),
        "agreement": proved.verdict if proved else agreement.NOT_PROVED,
        "errors": proved.errors if proved else None,
        "reason": None if is_kept else trial.reason or f"{''.join(replaced_by)} takes its place.",
        "lowers_precision": bool(fix.precision),
        "answers": list(fix.answers),
        "source": next((place.source for place in places), None),
        **instructions.for_fix(fix, places, trial.version.chosen),
    }


def _places(name: str, version: Version) -> list[instructions.Applied]:
    if not (applied := version.applied.get(name)):
        return []
    shown = Sources(open_session(version.folders[-1])).shown
    return [
        instructions.Applied(
            Place(file=shown(at["file"]), line=at["line"], function=at["function"]), at["through"]
        )
        for at in applied
    ]


def _side(version: Version, signs: Signs, step_ns: float) -> Row:
    return {
        "step_ns": round(step_ns),
        "peak_memory_bytes": version.runs[-1].peak_memory_bytes,
        "session": str(signs.session.folder),
    }


def _write(path: Path, version: Version | None) -> str | None:
    if not version:
        return None
    path.write_text(fix_file.source(version.fixes))
    return str(path)
