"""Public programs, fetched at a fixed commit, and copies of them with our edits.

Each is described by a file in programs/. An edit names the `lines` that it replaces, or the line
that it comes `after`, so that nothing of the program stands in this repository.
"""

import shutil
import tomllib
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpulab.common.cache import cached
from gpulab.errors import GpulabError
from gpulab.project import project_root

PROGRAMS = project_root() / "benchmarks/tuning/programs"
Edit = dict[str, Any]


@dataclass
class Program:
    name: str
    repository: str
    commit: str
    files: list[str]  # the script comes first
    arguments: str
    imports_end: int  # a line of the script
    stopwatch: Edit  # which also has the numbers of steps that are `skipped` and `timed`
    by_hand: list[Edit]
    steps: int = 20

    @property
    def script(self) -> str:
        return Path(self.files[0]).name

    def copy(self, folder: Path, edits: list[Edit]) -> Path:
        fetched = cached("programs/public", [self.repository, self.commit, self.files], self._fetch)
        shutil.copytree(fetched / Path(self.files[0]).parent, folder)
        (folder / self.script).write_text(edited((folder / self.script).read_text(), edits))
        return folder

    def _fetch(self, folder: Path) -> None:
        for file in self.files:
            url = f"https://raw.githubusercontent.com/{self.repository}/{self.commit}/{file}"
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                urllib.request.urlretrieve(url, folder / file)
            except OSError as error:
                problem = f"{url} could not be fetched: {error}."
                raise GpulabError(problem, "This benchmark needs to reach GitHub once.") from error


def programs() -> list[Program]:
    paths = sorted(PROGRAMS.glob("*.toml"))
    return [Program(path.stem, **tomllib.loads(path.read_text())) for path in paths]


def edited(text: str, edits: list[Edit]) -> str:
    lines = text.splitlines()
    spans = [(edit.get("lines") or [edit["after"] + 1, edit["after"]], edit) for edit in edits]
    for (first, last), edit in sorted(spans, key=lambda span: span[0], reverse=True):
        lines[first - 1 : last] = edit["text"].splitlines()
    return "\n".join([*lines, ""])
