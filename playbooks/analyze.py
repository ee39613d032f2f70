"""From tables to a summary and a report, for a session of ours or a file recorded elsewhere."""

import shutil
from pathlib import Path
from typing import Any

from gpulab.analysis.summary import summarise
from gpulab.errors import GpulabError
from gpulab.progress import stage
from gpulab.readers.detect import reader_for
from gpulab.remote.cache import write_json
from gpulab.report.page import render
from gpulab.session.folder import REPORT, SUMMARY, TABLES, create_folder, open_session
from gpulab.session.manifest import Manifest, Pass, Workload
from gpulab.session.tables import TableWriter


def analyze(file: str, out: str | None) -> dict[str, Any]:
    path = Path(file).expanduser()
    name, read = reader_for(path)
    manifest = Manifest(workload=Workload(file=file), passes={name: Pass(state="imported")})
    folder = create_folder(out, path.name)
    try:
        with manifest.tracking(folder):
            with stage(f"Reading {path.name}"), TableWriter(folder / name / TABLES) as tables:
                read(tables)
            _require_work(folder, file)
            return write_report(folder, manifest)
    except GpulabError:
        shutil.rmtree(folder)  # it holds nothing that the file does not
        raise


def write_report(folder: Path, manifest: Manifest) -> dict[str, Any]:
    with stage("Writing the report"):
        manifest.save(folder)
        summary = summarise(open_session(folder))
        write_json(folder / SUMMARY, summary)
        (folder / REPORT).write_text(render(summary, manifest), encoding="utf-8", errors="replace")
    return summary


def _require_work(folder: Path, file: str) -> None:
    session = open_session(folder)
    if not session.query("SELECT 1 FROM kernels UNION ALL SELECT 1 FROM operators LIMIT 1"):
        raise GpulabError(
            f"No GPU work was captured in {file}.",
            "Record again while the program runs kernels; docs/tracer.md has the variables.",
            "\n".join(row["message"] for row in session.query("FROM warnings")),
        )
