"""Where the names in a page's sentences lead, and how one page leads to another."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, urlencode

from gpulab.analysis.names import short_name
from gpulab.analysis.sources import own_line
from gpulab.analysis.subjects import Link, line_link, subject
from gpulab.session.folder import REPORT
from gpulab.session.summary_format import Summary
from gpulab.session.tables import Row

SWEEP_PAGE = "sweep.html"
CUT_SHORT = ("...", "\N{HORIZONTAL ELLIPSIS}")


def kernel_subjects(name: str) -> list[str]:
    """Return a kernel's subject, and the one that it shares with those of the same short name."""
    return [subject("kernel", name), subject("kernels", short_name(name))]


def mentions(summary: Summary, kernels: list[Row], spans: Iterable[str]) -> list[Link]:
    """List what a verdict or a finding may name in backticks. Of equal labels, the first counts."""
    places = [finding["source"] for finding in summary["findings"] if finding["source"]]
    places += [cost["source"] for cost in summary["budget"] if cost["source"]]
    places += summary["top_lines"]
    libraries = [line["library"] for line in places if "library" in line]
    return [
        *map(line_link, [*places, *map(own_line, places), *libraries]),
        *(Link(row["short_name"], subject("kernel", row["name"])) for row in kernels),
        *(Link(short_name(row["name"]), kernel_subjects(row["name"])[1]) for row in kernels),
        *(Link(name, subject("range", name)) for name in spans),
    ]


def mentioned(text: str, links: Iterable[Link]) -> str | None:
    """Return the subject that a name stands for, though it may have been cut short."""
    start = next((text.removesuffix(end) for end in CUT_SHORT if text.endswith(end)), None)
    found = (s for label, s in links if label == text or (start and label.startswith(start)))
    return next(found, None)


def to_report(session: Path, page: Path) -> str | None:
    """Return the address of a session's report, if it has one, with the way back to this page."""
    if not (session / REPORT).exists():
        return None
    back = urlencode({"from": _relative(page, session)})
    return f"{_relative(session / REPORT, page.parent)}?{back}"


def to_sweep(session: Path) -> str | None:
    """Return the address of the sweep that a session is a variant of."""
    return f"../{SWEEP_PAGE}" if (session.parent / SWEEP_PAGE).exists() else None


def _relative(path: Path, folder: Path) -> str:
    return quote(os.fsencode(os.path.relpath(path, folder)))
