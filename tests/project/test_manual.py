"""The README and docs/: links lead somewhere, commands parse, and generated lists are current."""

import re
import shlex
import subprocess
import sys

import pytest
from invoke import Collection
from invoke.parser import Parser
from markdown_it import MarkdownIt

import tasks
from gpulab.command import _for_invoke
from gpulab.project import project_root
from gpulab.session.table_notes import NOTES
from gpulab.session.tables import COLUMNS
from gpulab.task_help import JOBS
from tests.support.sessions import invoke

PAGES = [*project_root().glob("*.md"), *sorted(project_root().glob("docs/**/*.md"))]
MARKDOWN = MarkdownIt().enable("table")
CALL = re.compile(r"(?:^|[ (])(invoke|gpulab|\./run) (?=[a-z])")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MARKDOWN.parse(page.read_text(encoding="utf-8"))


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    targets = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[i + 1].content for i, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands(page):
    """Each one's words, up to a comment, a pipe or the like."""
    for token in tokens(page):
        if token.type == "code_block" or token.info in ("sh", "console"):
            for line in token.content.replace("\\\n", " ").splitlines():
                line = line.partition(" #")[0]
                if token.info == "console" and not line.startswith("$ "):
                    continue
                for call in CALL.finditer(line):
                    words = []
                    lexer = shlex.shlex(
                        re.sub(r"\)\"$", "", line[call.end() :]), posix=True, punctuation_chars=True
                    )
                    lexer.whitespace_split = True
                    for word in lexer:
                        if word[:1] in tuple("|&;<>)"):
                            break
                        words.append(word)
                    yield words if call[1] == "invoke" else _for_invoke(words)


@each_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_commands_parse():
    contexts = {each.name: each for each in Collection.from_module(tasks).to_contexts()}
    found = [words for page in PAGES for words in commands(page)]

    for words in found:
        assert len(Parser([contexts[words[0]]]).parse_argv(words)) == 1, words
    assert ["init", "--folder", "lab"] in found and ["env"] in found


def test_the_generated_lists_are_current_and_whole():
    argv = [sys.executable, project_root() / "docs/generate.py", "--check"]
    done = subprocess.run(argv, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert NOTES.keys() == COLUMNS.keys()


def test_the_list_of_tasks_has_each_under_its_job_and_begins_with_profile():
    listed = re.findall(r"^  (\S+)", invoke("--list").stdout, re.MULTILINE)

    assert listed == [name for names in JOBS.values() for name in names]
    assert listed[0] == "profile"
