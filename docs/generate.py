"""Rewrites the lists in docs/reference from the code: .venv/bin/python docs/generate.py

A list stands between the comments `<!-- generated: NAME -->` and `<!-- end -->`.
With --check, it fails where it would have written.
"""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from invoke.collection import Collection
from pydantic import BaseModel

import tasks
from gpulab.analysis.findings import RULES
from gpulab.analysis.findings.stalls import STALLS
from gpulab.lab.pools import Use
from gpulab.lab.settings import Settings
from gpulab.session.result_tables import RESULTS
from gpulab.session.table_notes import NOTES
from gpulab.session.tables import COLUMNS
from gpulab.task_help import JOBS, about, usage
from playbooks.tuning.fixes import FIXES

LIST = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    lines = (f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells])
    return "\n".join(lines) + "\n"


def codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def commands() -> str:
    collection = Collection.from_module(tasks)
    contexts = {context.name: context for context in collection.to_contexts()}
    parts = []
    for job, names in JOBS.items():
        parts.append(f"## {job}\n")
        for name in names:
            what, _, example = "\n".join(about(collection[name])).partition("Example: ")
            example = example.replace("invoke ", "gpulab ")
            parts += [f"### {name}\n", f"{what.strip()}\n", f"```sh\n{example}\n```\n"]
            flags = [(f"`{usage(each)}`", each.help) for each in contexts[name].args.values()]
            parts += [table(["Flag", "Meaning"], flags)] if flags else []
    return "\n".join(parts)


def settings(model: type[BaseModel]) -> str:
    def rows() -> Iterator[list[str]]:
        (definition,) = ast.parse(inspect.getsource(model)).body
        assert isinstance(definition, ast.ClassDef)
        for field, text in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                known = model.model_fields[ast.unparse(field.target)]
                default = known.default[0] if known.default == ["0.0.0.0/0"] else known.default
                shown = f"`{str(default).lower()}`" if default or default is False else ""
                yield [f"`{known.alias}`", shown, ast.literal_eval(text.value)]

    return table(["Key", "Default", "Meaning"], rows())


def fixes_for(finding: str) -> str:
    return codes(name for name, fix in FIXES.items() if finding in fix.answers)


def stalls() -> str:
    rows = ([f"`{name}`", stall.doing, fixes_for(name)] for name, stall in STALLS.items())
    return table(["ID", "The step waits while", "`tune` tries"], rows)


def findings() -> str:
    def row(name: str) -> list[str]:
        when, _, saving = (inspect.getdoc(RULES[name].check) or "").partition("It saves: ")
        return [f"`{name}`", when, saving[:1].upper() + saving[1:], fixes_for(name)]

    names = sorted(RULES.keys() - STALLS.keys())
    return table(["ID", "It is reported when", "It saves at most", "`tune` tries"], map(row, names))


def switches() -> str:
    rows = ([f"`{name}`", codes(rule.tries)] for name, rule in sorted(RULES.items()) if rule.tries)
    return table(["Finding", "Switches"], rows)


LISTS: dict[str, Callable[[], str]] = {
    "commands": commands,
    "settings": lambda: settings(Settings),
    "pool settings": lambda: settings(Use),
    "stalls": stalls,
    "findings": findings,
    "switches": switches,
    "fixes": lambda: table(
        ["ID", "What it does", "Lowers precision to"],
        ([f"`{name}`", f"{fix.title}.", fix.precision or ""] for name, fix in FIXES.items()),
    ),
    "tables": lambda: table(
        ["Table", "What it holds", "Columns"],
        ([f"`{name}`", NOTES.get(name, ""), codes(columns)] for name, columns in COLUMNS.items()),
    ),
    "results": lambda: table(
        ["Table", "What it holds", "Columns"],
        ([f"`{name}`", each.about, codes(each.columns)] for name, each in RESULTS.items()),
    ),
}


def filled(page: str) -> str:
    return LIST.sub(lambda found: f"{found[1]}\n{LISTS[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("reference/*.md"):
        if (new := filled(old := path.read_text("utf-8"))) != old and "--check" in sys.argv:
            sys.exit(f"{path} is out of date. Run docs/generate.py.")
        if new != old:
            path.write_text(new, "utf-8")
