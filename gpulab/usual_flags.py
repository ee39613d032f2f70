"""A project's usual flags, by task, from Invoke's config files. Typed flags win."""

import contextlib
import difflib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpulab.errors import INVOKE, GpulabError, suggest
from gpulab.project import config_folder

SUFFIXES = ("yaml", "yml", "json")
# A file that came with a cloned repository must not answer questions on the user's behalf.
ONLY_TYPED = {"yes", "resume", "json", "remove", "live"}
# Typing one of these sets the configured values of the others aside.
RULES_OUT = {
    "model": {"command", "sync", "setup", "data", "ready", "load", "in_place", "share"},
    "sync": {"in_place"},
    "in_place": {"sync", "setup"},
    "command": {"model", "weights", "set"},
    "host": {
        *("context", "namespace", "image", "service_account", "pull_secret", "volume", "pool"),
        *("gpus", "sys_admin"),
    },
    "context": {"host"},
    "steps": {"duration"},
    "duration": {"steps"},
    "ready": {"duration"},
    "layout": {"file", "name"},
    "file": {"layout"},
}
MERGED_BY_NAME = {"env", "set", "secret", "goal"}
# Empty, as from an unset variable, these would mean the lab, which would start and bill.
PLACES = {"host", "context"}
# These can neither run a program, nor send or change a file, nor choose a machine.
HARMLESS = {
    *("model", "weights", "steps", "warmup", "duration", "device", "passes", "repeats"),
    *("timeout", "ncu_budget", "format", "fail_above", "rounds", "goal", "price", "gpu", "layout"),
    *("count", "name", "file", "seconds", "every", "max_disk", "over", "below", "once", "only"),
    *("dry_run", "folder", "port", "container", "undo", "out", "budget", "fix"),
    *("fail_memory_above", "samples_per_step", "tokens_per_step"),
}
# In these, --yes allows changes as root or a bill, so it cannot agree to a file as well.
OTHER_USE_OF_YES = {"setup", "up"}
EMPTY = ("", "~", "null")
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def complete(
    task: str, defaults: Mapping[str, Any], typed: dict[str, Any], named_file: str | None = None
) -> dict[str, Any]:
    """Return the typed flags together with the configured ones.

    `defaults` has each flag of the task, and shows its kind. `named_file` is Invoke's -f.
    """
    flags = dict(typed)
    if "resume" in typed:  # a session goes on as it began
        return flags
    empty = {name for name in PLACES & typed.keys() if not typed[name].strip()}
    named = Path(named_file).expanduser().resolve() if named_file else None
    harmless = HARMLESS if task == "up" else HARMLESS | {"set"}  # there, --set would open a lab
    for file in _files(named_file):
        ruled_out = {other for name in flags if flags[name] for other in RULES_OUT.get(name, ())}
        used, section = [], _section(file, task, defaults)
        for name, value in section.items():
            empty.discard(name)  # it turns the configured one off
            if name in MERGED_BY_NAME and name in flags:
                given = {each.partition("=")[0] for each in flags[name]}
                if more := [each for each in value if each.partition("=")[0] not in given]:
                    value = [*more, *flags.pop(name)]
            if name not in flags and name not in ruled_out:
                flags[name] = value
                used.append(name)
        if file.stem == "invoke" and file.parent == Path.cwd() and file.resolve() != named:
            risky = {name: section[name] for name in used if name not in harmless}
            _agree(file, task, risky, "yes" in typed)
        if used:
            from gpulab.progress import say

            say(f"From {file}: {', '.join(f'--{_dashed(name)}' for name in used)}")
    if empty:
        raise GpulabError(f"--{min(empty)} is empty.", "Give it a value, or leave it out.")
    return flags


def can_need_consent(flags: Iterable[str]) -> bool:
    return not set(flags) <= HARMLESS | ONLY_TYPED


def _agree(file: Path, task: str, flags: dict[str, Any], yes: bool) -> None:
    """Ask once about each flag of the folder's file, which may have come with a clone."""
    notes = {
        name: config_folder() / "usual-flags" / _digest([str(file.resolve()), task, name, value])
        for name, value in flags.items()
    }
    if new := [name for name in flags if not notes[name].exists()]:
        from gpulab.progress import confirm, say

        say(f"{file} gives `{task}` these flags:")
        for name in new:
            say(f"  --{_dashed(name)} {flags[name]!r}")
        confirm(
            f"You have not agreed to these flags of {file} before. They can run programs and "
            "send files, with your rights and this shell's variables.",
            "Use them?",
            yes and task not in OTHER_USE_OF_YES,
            f"name the file: {INVOKE} -f {file.name} {task}" if task in OTHER_USE_OF_YES else None,
        )
        with contextlib.suppress(OSError):  # at worst, the user is asked again
            for name in new:
                notes[name].parent.mkdir(parents=True, exist_ok=True)
                notes[name].touch()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _files(named: str | None) -> Iterator[Path]:
    """Yield the config files, the one that counts most first."""
    if named and Path(named).suffix[1:] in SUFFIXES:
        yield Path(named).expanduser()
    for stem in (Path.cwd() / "invoke", Path.home() / ".invoke"):
        spellings = (stem.with_name(f"{stem.name}.{suffix}") for suffix in SUFFIXES)
        if found := next(filter(Path.is_file, spellings), None):
            yield found


def _section(file: Path, task: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    sections = {_dashed(str(key)).lower(): value for key, value in _load(file).items()}
    if task not in sections:
        for nearest in difflib.get_close_matches(task, sections, n=1, cutoff=0.8):
            from gpulab.progress import warn

            warn(f"{file} has a section named {nearest}, which is not used. Did you mean {task}?")
    section = sections.get(task, "")
    if section in EMPTY:
        return {}
    if not isinstance(section, dict):
        raise GpulabError(f"{file}: {task} must hold flags.", f"Write: {task}: {{host: local}}")
    flags = {}
    for key, value in section.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name in ONLY_TYPED:
            raise GpulabError(f"{file}: {key} cannot be configured.", f"Type --{name} instead.")
        if name not in defaults:
            known = [_dashed(each) for each in defaults if each not in ONLY_TYPED]
            raise GpulabError(f"{file}: {task} has no flag {key}.", suggest(str(key), known))
        if value not in EMPTY:
            flags[name] = _as_typed(f"{file}: {key}", name, value, defaults[name])
    return flags


def _load(file: Path) -> dict[Any, Any]:
    from ruamel.yaml.error import YAMLError

    from gpulab import yaml_files

    try:
        # Every value stays text, as on the command line: 1.10 is not 1.1, and 010 is not 8.
        document, *others = yaml_files.load_all(file.read_bytes(), "base") or [{}]
    except YAMLError as error:
        raise GpulabError(f"{file} is not valid YAML.", "Mend it.", str(error)) from error
    if any(others) or not isinstance(document := document or {}, dict):
        raise GpulabError(f"{file} must hold tasks' names.", "Write: profile: {host: local}")
    return document


def _as_typed(where: str, name: str, value: Any, default: Any) -> Any:
    if default == ():
        if isinstance(value, dict):
            value = [f"{key}={v}" if isinstance(v, str) else v for key, v in value.items()]
        value = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in value):
            raise GpulabError(f"{where} must be a list of texts.", "Put each one in quotes.")
        return value
    if isinstance(default, bool):
        if str(value).lower() not in SWITCHES:
            raise GpulabError(f"{where} cannot be {value!r}.", "Write true or false.")
        return SWITCHES[value.lower()]
    if name in ("passes", "format", "only") and isinstance(value, list):
        return ",".join(map(str, value))
    if not isinstance(value, str):
        raise GpulabError(f"{where} must be one text.", f"Write it as after --{_dashed(name)}.")
    return value.strip()


def _dashed(name: str) -> str:
    return name.replace("_", "-")
