"""A stored session can make gpulab run anything, so one from elsewhere is agreed to first.

Nothing inside a session can prove whose it is. What this user has run is noted outside it.
"""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from gpulab.common.cache import home, write_file
from gpulab.comparison.environment import working_folder
from gpulab.progress import confirm, say
from gpulab.session.manifest import Manifest, Plan, Workload
from playbooks.staging import builtin
from playbooks.targets import prepare

INSTALL, BUILT_IN = (Workload.option(name).consent for name in ("packages", "model"))
EXTENT = "measure"
DOWNLOAD = "fetch from the Hub, with this shell's HF_TOKEN if that is asked for"
# Stored notes are named for the actions in this order. Those of other fields follow by themselves.
ORDER = (
    *("packages", "model", "weights", "command", "cwd", "in_place", "shared", "code", "setup"),
    *("ready", "load", "python", "data", "secrets", "nsys_args", "ncu_args", "image", "namespace"),
    *("service_account", "pull_secrets", "volumes", "is_admin", "options", "env"),
)


def remember(manifest: Manifest) -> None:
    with contextlib.suppress(OSError):  # at worst, the user is asked
        write_file(_note(manifest), json.dumps(_place(manifest)))


def is_own(manifest: Manifest) -> bool:
    """Say whether this user recorded the session, as it is, on the host that it names."""
    note = _note(manifest)
    return note.exists() and note.read_text() == json.dumps(_place(manifest))


def agree_to_run(folder: Path, manifest: Manifest, yes: bool) -> None:
    """Ask for consent to run a session on a host of the user's choosing, unless it is their own."""
    _agree(folder, manifest, _actions(manifest), _note(manifest).exists(), yes)


def agree_to_resume(folder: Path, manifest: Manifest, yes: bool) -> None:
    """Ask for consent to resume a session on the host that it names, unless it is their own."""
    if not is_own(manifest):
        _agree(folder, manifest, _actions(manifest) | _place(manifest), False, yes)


def _agree(folder: Path, manifest: Manifest, actions: dict[str, str], own: bool, yes: bool) -> None:
    say(f"{folder} will:")
    for action, detail in actions.items():
        if not (own and action == INSTALL):
            say(f"  {action}: {_visible(detail)}")
    is_ours = manifest.workload.model in builtin.NAMES
    if not (own or (is_ours and actions.keys() <= {BUILT_IN, DOWNLOAD, EXTENT})):
        confirm(
            f"{folder} was not recorded by you on this machine, or has been edited. "
            "It will do the above with your rights and this shell's variables.",
            "Run it?",
            yes,
        )


def _note(manifest: Manifest) -> Path:
    """Name the note by a hash of actions, not of fields, so that it outlives a change of format."""
    plan, code = manifest.plan, manifest.workload.code
    identity = [plan.id if plan else None, code.content_hash if code else None, _actions(manifest)]
    return home() / "own-sessions" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _actions(manifest: Manifest) -> dict[str, str]:
    """Return what a session does on any host, each with its details."""
    workload = manifest.workload.model_copy(update={"packages": _packages(manifest.workload)})
    plan = (manifest.plan or Plan()).model_copy(update={"cwd": working_folder(manifest)})
    found = workload.consents(is_replayed=True) | plan.consents(is_replayed=True)
    found["weights"] = DOWNLOAD, _download(workload) or ""
    if plan.pod and plan.pod.context:
        found.pop("namespace", None)  # it goes with the context
    actions = [found[name] for name in dict.fromkeys([*ORDER, *found]) if name in found]
    return {action: detail for action, detail in [*actions, (EXTENT, _extent(manifest))] if detail}


def _place(manifest: Manifest) -> dict[str, str]:
    """Return the actions that only resuming takes."""
    plan = manifest.plan or Plan()
    found = plan.consents(is_replayed=False)
    if "context" in found:
        found["namespace"] = plan.consents(is_replayed=True).get("namespace", ("", ""))
    if plan.host == "local":
        del found["host"]
    return {action: detail for action, detail in found.values() if detail}


def _download(workload: Workload) -> str | None:
    entry = builtin.entry_of(workload.model) if workload.model else None
    if not (entry and entry.has_weights) or (entry.sizes and workload.weights == "random"):
        return None
    return f"{workload.model} at {workload.details.get('revision') or 'its newest revision'}"


def _extent(manifest: Manifest) -> str:
    workload, repeats = manifest.workload, manifest.plan.repeats if manifest.plan else 1
    counts = {
        "warm-up steps": workload.warmup,
        "steps": workload.steps,
        "seconds": workload.duration_seconds,
        "repeats": repeats if repeats > 1 else None,
    }
    return ", ".join(f"{count:,} {unit}" for unit, count in counts.items() if count)


def _packages(workload: Workload) -> list[str]:
    """List the pins that gpulab would not install anyway. Every environment has some pip."""
    pins = [*prepare.workload_pins(on_gpu=True), *prepare.workload_pins(on_gpu=False)]
    ours = {pin.partition(";")[0].strip() for pin in pins}
    return [p for p in workload.packages if p not in ours and not re.fullmatch(r"pip==[\d.]+", p)]


def _visible(text: str) -> str:
    """Escape control characters and line breaks, which could hide a part of a command."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
