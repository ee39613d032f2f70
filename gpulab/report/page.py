"""report.html: one file that opens offline."""

from gpulab.analysis import basis, flame, series, totals
from gpulab.analysis.basis import Basis
from gpulab.analysis.launchers import Launchers
from gpulab.analysis.measures import (
    CPU_TIME,
    GPU_TIME,
    IDLE_TIME,
    OPERATOR_TIME,
    measures_of,
    prefix,
)
from gpulab.analysis.model.memory import TITLES as MEMORY_TITLES
from gpulab.analysis.model.operators import operator_times
from gpulab.analysis.sources import Sources
from gpulab.analysis.timeline import timeline
from gpulab.report import budget_table, kernel_table, links, model_charts, model_wording, wording
from gpulab.report.document import render_page
from gpulab.report.passes import outcomes
from gpulab.report.repeat import command_to_repeat
from gpulab.report.verdict import verdict
from gpulab.session.roles import is_untraced
from gpulab.session.session import Session
from gpulab.session.summary_format import Summary
from gpulab.session.tables import Row

SCRIPTS = ["flame.js", "lanes.js", "painter.js", "timeline.js", "charts.js"]
MOST_OWNERS = 1000
FURTHER_FLAME_ROOM = 0.15


def render(session: Session, summary: Summary) -> str:
    counters, sources = summary["counters"], Sources(session)
    kernel_totals = totals.kernels(session)
    kernel_rows = kernel_table.with_counters(kernel_totals.rows if kernel_totals else [], counters)
    labels = {row["name"]: row["short_name"] for row in kernel_rows}
    on_host = {
        "ranges": totals.ranges(session),
        "operators": totals.operators(session),
        "cuda": totals.api_calls(session, "cuda"),
        "os": totals.api_calls(session, "os"),
    }
    bases = _bases(session, on_host)
    measures = {f"{prefix(measure)}flame": measure for measure in measures_of(session)}
    if wording.is_incomplete(summary):  # its gaps may be work that was not recorded
        measures.pop(f"{prefix(IDLE_TIME)}flame", None)
    stacks = {key: flame.folded(session, measure) for key, measure in measures.items()}
    bases |= {key: bases.get(measure.name, Basis()) for key, measure in measures.items()}
    graphs = {
        key: flame.graph(
            _means(stacks[key], bases[key]),
            unit=measure.unit,
            labels=labels,
            room=1 if key == "flame" else FURTHER_FLAME_ROOM,
        )
        for key, measure in measures.items()
    }
    telemetry = series.telemetry(session)
    data = {
        **graphs,
        "timeline": timeline(session, sources, labels, _slow_process(summary)),
        "is_incomplete": wording.is_incomplete(summary),
        "processes": _process_names(session),
        "back": links.to_sweep(session.folder),
        "roofline": kernel_table.roofline(counters),
        "operator_roofline": model_charts.roofline(session, summary),
        "throughput": kernel_table.throughput(counters),
        "charts": {
            "steps": series.step_times(session),
            "course": model_charts.memory_course(session),
            "allocator": series.allocator(session),
            "telemetry": telemetry["charts"] if telemetry else [],
        },
    }
    spans = [row["name"] or "" for each in on_host.values() if each for row in each.rows]
    return render_page(
        "report.html",
        SCRIPTS,
        ["report.css"],
        data,
        drawn=data,
        measures=measures,
        summary=summary,
        manifest=session.manifest,
        subtitle=wording.subtitle(summary),
        scope=wording.scope(summary),
        period=wording.period(summary),
        bases=bases,
        lacks_work=wording.is_incomplete(summary) or len(session.work.lost["process"]) > 0,
        verdict=verdict(summary),
        by_cause=budget_table.by_cause(summary),
        by_phase=budget_table.by_phase(summary),
        figures=model_wording.figures(summary),
        modules=model_wording.modules(summary),
        module_label=model_wording.module_label,
        model_basis=_model_basis(session, summary),
        memory_note=summary["memory"] and model_wording.memory_note(summary["memory"]),
        memory_titles=MEMORY_TITLES,
        cautions=wording.cautions(summary),
        passes=outcomes(session.manifest),
        unsafe_files=wording.unsafe_files(summary),
        mentions=links.mentions(summary, kernel_rows, spans),
        launchers=Launchers(session, sources, stacks.get("flame", {}), labels),
        excerpt=sources.excerpt,
        counters=counters,
        kernels=kernel_totals,
        kernel_rows=kernel_rows,
        percentages=kernel_table.known_percentages(counters),
        dimensions=kernel_table.dimensions,
        gpus=totals.gpus(session),
        on_host=on_host,
        copies=totals.copies(session),
        telemetry=telemetry,
        loads=_loads(session),
        repeat=command_to_repeat(session.manifest),
    )


def _bases(session: Session, on_host: dict[str, totals.Totals | None]) -> dict[str, Basis]:
    """Return what each table and measure was summed over. A tool's own totals know no steps."""
    bases = {GPU_TIME.name: basis.of_work(session)}
    bases[IDLE_TIME.name] = bases[GPU_TIME.name]._replace(gpus=1)
    if session.is_stored("samples"):
        bases[CPU_TIME.name] = basis.of_host(session, "samples", session.pass_for("samples"))
    for key, found in on_host.items():
        if found and key in ("ranges", "operators"):
            bases[key] = basis.of_host(session, key, found.source)
        elif found:
            is_tools = session.pass_with("api_totals", f"library = '{key}'")
            bases[key] = Basis() if is_tools else basis.of_host(session, "calls")
    return bases | {OPERATOR_TIME.name: bases.get("operators", Basis())}


def _model_basis(session: Session, summary: Summary) -> str:
    if not (times := operator_times(session)):
        return ""
    said = wording.on_gpu(times.basis, wording.scope(summary))
    return said if times.session is session else f"{said[:-1]} in the {times.session.profile} pass."


def _means(stacks: flame.Folded, over: Basis) -> flame.Folded:
    return {stack: over.mean(total) for stack, total in stacks.items()}


def _slow_process(summary: Summary) -> int | None:
    slow = (finding for finding in summary["findings"] if finding["id"] == "slow-rank")
    return next((finding.get("process") for finding in slow), None)


def _process_names(session: Session) -> dict[int, str]:
    rows = session.query(f"SELECT process, rank, pid FROM processes LIMIT {MOST_OWNERS}")
    return {row["process"]: wording.process_name(row) for row in rows}


def _loads(session: Session) -> list[Row]:
    passes = sorted(session.passes, key=lambda name: not is_untraced(name))
    return [row | {"pass": name} for name in passes for row in session.query(f"FROM {name}.load")]
