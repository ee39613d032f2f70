"""invoke sessions: what is in a folder of sessions, the unfinished and the damaged too."""

import json
import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from gpulab.errors import INVOKE, GpulabError
from gpulab.progress import new_console, plain
from gpulab.session.folder import SUMMARY, is_in_use
from gpulab.session.manifest import FILE, Manifest
from gpulab.session.tables import Row
from gpulab.units import format_time

SWEEP, TUNING, COMPARISON = "sweep.json", "tune.json", "comparison.json"
OF_TRIALS = {"sweep": SWEEP, "tuning": TUNING}
USUAL_FOLDER = "sessions"
FIELDS = ("workload", "host", "gpu", "basis", "step_ns", "top_finding", "resume")
UNREADABLE = (GpulabError, OSError, ValueError, LookupError, TypeError, AttributeError)
STYLES = {"complete": "", "running": "green", "damaged": "red"}


def sessions(folder: str) -> dict[str, Any]:
    root = Path(folder).expanduser().absolute()
    if not root.is_dir() and (root.exists() or folder != USUAL_FOLDER):
        raise GpulabError(f"{folder} is not a folder.", "Give one that holds sessions.")
    found = [root] if (root / FILE).exists() else [p for p in root.glob("[!.]*") if p.is_dir()]
    found = [path for path in found if not (path / COMPARISON).exists()]
    rows = sorted(map(_describe, found), key=lambda row: (row["created"], row["session"]))
    return {"folder": str(root), "sessions": rows[::-1]}


def locate(typed: str) -> str:
    """Return a session's folder, given that or just its name as the listing shows it."""
    listed = Path(USUAL_FOLDER, typed)
    return str(listed) if not Path(typed).exists() and listed.is_dir() else typed


def print_sessions(listing: dict[str, Any]) -> None:
    # A name that is folded to fit a narrow terminal cannot be copied, nor a row found with grep.
    console = new_console(width=10_000)
    if not listing["sessions"]:
        console.print(plain(f"{listing['folder']} holds no sessions."))
        console.print(f"Record one: {INVOKE} profile --model flan-t5")
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("Session", "Workload", "GPU", "Step", "Top finding", "State"):
        table.add_column(heading, justify="right" if heading == "Step" else "left")
    for row in listing["sessions"]:
        workload = Text(" ".join(plain(row["workload"] or "").split()))
        workload.truncate(32, overflow="ellipsis")
        time = format_time(row["step_ns"]) if row["step_ns"] else ""
        table.add_row(
            Text(plain(Path(row["session"]).name)),
            workload,
            Text(plain(row["gpu"] or "").removeprefix("NVIDIA ")),
            f"{time} in all" if time and row["basis"] != "step" else time,
            Text(plain(row["top_finding"] or "")),
            Text(row["state"], STYLES.get(row["state"], "yellow")),
        )
    console.print(table)
    if commands := [row["resume"] for row in listing["sessions"] if row["resume"]]:
        console.print(plain("\n  ".join(["\nTo finish a session:", *commands])))


def _describe(folder: Path) -> Row:
    changed = datetime.fromtimestamp(int(folder.stat().st_mtime), UTC)
    row: Row = {"session": str(folder), "kind": "session", "created": changed.isoformat()}
    row |= dict.fromkeys(FIELDS)
    try:
        # The lock is tried first: a session that ends meanwhile has by then stored its state.
        is_live = is_in_use(folder)
        kind = next((kind for kind, file in OF_TRIALS.items() if (folder / file).exists()), None)
        row |= _trials(folder, kind, is_live) if kind else _session(folder, is_live)
        return row | (_figures(folder) if (folder / SUMMARY).exists() else {})
    except UNREADABLE:
        return row | {"state": "damaged"}


def _session(folder: Path, is_live: bool) -> Row:
    manifest = Manifest.load(folder)
    workload, state = manifest.workload, _state(manifest.state, is_live)
    can_resume = manifest.plan and state not in ("complete", "running")
    return {
        "created": manifest.created.astimezone(UTC).isoformat(),
        "state": state,
        "workload": Path(workload.file).name if workload.file else workload.label,
        "host": manifest.host_name,
        "gpu": next((gpu.name for gpu in manifest.host.gpus), None) if manifest.host else None,
        "resume": f"{INVOKE} profile --resume {shlex.quote(str(folder))}" if can_resume else None,
    }


def _figures(folder: Path) -> Row:
    summary = json.loads((folder / SUMMARY).read_bytes())
    used = {"gpu": str(summary["devices"][0]["name"])} if summary["devices"] else {}
    return used | {
        "basis": summary["steps"]["basis"],
        "step_ns": int(summary["steps"]["mean_ns"] or 0) or None,
        "top_finding": next((str(finding["id"]) for finding in summary["findings"]), None),
    }


def _trials(folder: Path, kind: str, is_live: bool) -> Row:
    stored = json.loads((folder / OF_TRIALS[kind]).read_bytes())
    state = _state(str(stored["state"]), is_live)
    return {"kind": kind, "state": state, "workload": f"{kind} of {stored['workload']}"}


def _state(stored: str, is_live: bool) -> str:
    return "running" if is_live else "killed" if stored == "running" else stored
