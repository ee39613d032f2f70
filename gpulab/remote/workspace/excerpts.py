"""A few lines of the Python files that a pass ran, without their secrets."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import TypedDict

from gpulab.common import secret_forms
from gpulab.common.redaction import MASK, redact_forms, secret_values

LARGEST_FILE_BYTES = 2 * 10**6
LONGEST_LINE = 200
# How Python gives a name a text: `name: str = "text"`, `["name"] = "text"` or `("name", "text")`.
NAMED_TEXT = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]+)(?:["']\]?\s*[=:,]|\s*(?::[^=\n"']{1,60})?=)\s*"""
    r"""(?:default\s*=\s*)?\(?\s*[rbfu]?(?P<quote>["'])(?:(?P=quote){2})?\s*"""
    r"""(?P<text>[^\n]+?)\s*(?P=quote))"""
)
# Nothing names the secret in login("..."), so any long text that could be one is masked.
UNNAMED_TEXT = re.compile(r"""(["'])(?P<text>[^\s"']{10,})\1""")
COULD_BE_RANDOM = re.compile(r"[0-9]|[a-z].*[A-Z]")
KEY_BLOCK = r"BEGIN [A-Z ]*PRIVATE KEY-----([\s\S]*?)-----END"


class Wanted(TypedDict):
    path: str
    lines: list[int]
    unchanged_since_ns: int | None  # for a file that its owner may have edited since it ran


def read(files: list[Wanted], secrets: dict[str, str]) -> list[list[tuple[int, str]]]:
    """Return the numbers and texts of each file's wanted lines, or none if it cannot be read."""
    return [lines_of(_text(wanted), wanted["lines"], secrets) for wanted in files]


def lines_of(text: str, numbers: list[int], secrets: dict[str, str]) -> list[tuple[int, str]]:
    known = [os.fsdecode(value) for value in secret_values({**os.environ, **secrets}, secrets)]
    lines = _without_secrets(text, known).split("\n")
    return [(n, _shown(lines[n - 1])) for n in numbers if 0 < n < len(lines)]


def _text(wanted: Wanted) -> str:
    """Return a Python file's text, with a newline after every line."""
    path, since_ns = Path(wanted["path"]), wanted["unchanged_since_ns"]
    with contextlib.suppress(OSError, ValueError):
        status = path.stat()
        is_python = path.resolve().suffix == ".py" and path.is_file()
        is_as_it_ran = since_ns is None or status.st_mtime_ns <= since_ns
        if is_python and is_as_it_ran and status.st_size <= LARGEST_FILE_BYTES:
            lines = path.read_bytes().splitlines()
            return "".join(f"{line.decode(errors='replace')}\n" for line in lines)
    return ""


def _without_secrets(text: str, known: list[str]) -> str:
    """Mask a whole file, since a secret may begin above the wanted lines. No line is lost."""
    forms = [KEY_BLOCK, *(f"({re.escape(value)})" for value in known)]
    spans = [(found.start, found.end) for found in secret_forms.find(text, forms)]
    spans += [
        match.span("text")
        for match in NAMED_TEXT.finditer(text)
        if secret_forms.is_secret(match["name"], match["text"])
    ]
    unnamed = UNNAMED_TEXT.finditer(text)
    spans += [
        match.span("text") for match in unnamed if COULD_BE_RANDOM.search(match["text"][:200])
    ]
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK.decode()]
        parts.append("\n" * text.count("\n", max(start, done), end))
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _shown(line: str) -> str:
    return redact_forms(line.encode()).decode(errors="replace").rstrip()[:LONGEST_LINE]
