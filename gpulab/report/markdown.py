"""A comparison as Markdown, for a pull request."""

import re

from gpulab.report import comparison as words
from gpulab.report.comparison import Comparison
from gpulab.units import format_time

ROWS = 5


def of_comparison(comparison: Comparison) -> str:
    lines = [f"### {words.headline(comparison)}", ""]
    said = [*words.gates(comparison), words.method(comparison), *comparison["notes"]]
    lines += [f"{_plain(sentence)}\n" for sentence in said if sentence]
    changes = comparison["changes"] or {}
    for key, title in words.SECTIONS.items():
        if rows := [row for row in changes.get(key, [])[:ROWS] if row["change_ns"]]:
            lines += [f"| {title}, {words.basis(changes, key)} | Before | After | Change |"]
            lines += ["|---|--:|--:|--:|"]
            for row in rows:
                times = (format_time(row[side]) for side in ("before_ns", "after_ns"))
                cells = [_code(row.get("short_name") or row["name"]), *times]
                lines.append(f"| {' | '.join(cells)} | {words.signed_time(row['change_ns'])} |")
            lines.append("")
    return "\n".join(lines)


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#@&~])", r"\\\1", " ".join(text.split()))


def _code(name: str) -> str:
    """Quote a name, which then can neither end its cell nor mention anybody."""
    return "`{}`".format(
        " ".join(name[:100].split()).replace("`", "'").replace("|", "\N{BROKEN BAR}")
    )
