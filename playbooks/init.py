"""invoke init: a copy of the whole project, for a user to own and change."""

import shlex
import tomllib
from pathlib import Path
from typing import Any

from gpulab import project_copies
from gpulab.errors import INVOKE, GpulabError
from gpulab.project import PACKAGE, project_root

LEFT_OUT = {"__pycache__", "_project", "tests"}
KEPT_IF_THERE = {"README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", ".gitignore"}


def init(folder: str) -> dict[str, Any]:
    target = Path(folder).expanduser().absolute()
    files = {} if project_copies.is_copy(target) else _missing_files(target)
    # Until the last of these is there, an interrupted copy is finished by running this again.
    for name in sorted(files, key=lambda name: name in project_copies.MARKS):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        contents = files[name].read_bytes()
        (target / name).write_bytes(contents)
        if contents.startswith(b"#!"):
            (target / name).chmod(0o755)
    project_copies.adopt(target)
    return {"project": str(target), "files": len(files)}


def _missing_files(target: Path) -> dict[str, Path]:
    files = _project_files()
    present = [name for name in files if (target / name).exists()]
    compared = [name for name in present if name not in KEPT_IF_THERE]
    if different := [name for name in compared if not _is_same(target / name, files[name])]:
        raise GpulabError(
            f"{target} already has {', '.join(different[:5])}, so nothing was written.",
            f"Give a new folder: {INVOKE} init --folder lab",
        )
    return {name: source for name, source in files.items() if name not in present}


def _project_files() -> dict[str, Path]:
    """List what a wheel holds, the library too: playbooks use its insides, which releases move."""
    root = project_root()
    build = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["hatch"]
    wheel = build["build"]["targets"]["wheel"]
    files = {name: root / name for name in wheel["force-include"]}
    for name in wheel["only-include"]:
        source = PACKAGE if name == "gpulab" else root / name
        for path in source.rglob("*"):
            inside = path.relative_to(source)
            if path.is_file() and LEFT_OUT.isdisjoint(inside.parts):
                files[f"{name}/{inside.as_posix()}"] = path
    return files


def _is_same(theirs: Path, ours: Path) -> bool:
    return theirs.is_file() and theirs.read_bytes() == ours.read_bytes()


def print_project(made: dict[str, Any]) -> None:
    done = f"Copied {made['files']} files to" if made["files"] else "Adopted the project in"
    print(f"{done} {made['project']}. It has stacks of its own. For plain pulumi and invoke:")
    print(f'  cd {shlex.quote(made["project"])} && eval "$(./run env)"')
