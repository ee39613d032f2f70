"""What explains a change: the time of each cause, kernel, range, line and operator.

These figures come from one profiled process a side, so they describe and do not prove.
"""

from collections import defaultdict
from dataclasses import dataclass

from gpulab.analysis import basis, flame
from gpulab.analysis.busy import busy_ns
from gpulab.analysis.measures import own_measure
from gpulab.analysis.model.modules import gpu_modules, own_times
from gpulab.analysis.model.operators import OperatorTimes, operator_times, with_shapes
from gpulab.analysis.names import short_names
from gpulab.analysis.scope import while_measuring
from gpulab.analysis.span_paths import RANGE_NAME
from gpulab.analysis.steps import step_figures
from gpulab.comparison.budgets import cause_changes
from gpulab.comparison.lines import line_changes
from gpulab.session.roles import Role, source_of
from gpulab.session.session import Session
from gpulab.session.step_names import ANY_MARK
from gpulab.session.tables import Row

MOST_ROWS = 50

WORK = "SELECT {name} AS name, sum(count) AS count, sum(total_ns) AS ns FROM measured_totals"
KERNELS = WORK.format(name="name") + " WHERE kind = 'kernel' GROUP BY 1"
COPIES = WORK.format(name="concat_ws(' ', kind, name)") + " WHERE kind <> 'kernel' GROUP BY 1"
RANGES = f"""
SELECT {RANGE_NAME} AS name, count(*) AS count, sum(duration_ns) AS ns
FROM {while_measuring("ranges")}
WHERE duration_ns > 0 AND NOT regexp_full_match(name, '{ANY_MARK}') GROUP BY 1
"""
OPERATORS = f"""
SELECT name, count(*) AS count, sum(self_ns) AS ns
FROM {while_measuring("operators")} GROUP BY name
"""
SHAPES = """
SELECT name, list_sort(list(DISTINCT [grid_x, grid_y, grid_z, block_x, block_y, block_z])) AS shapes
FROM measured_kernels WHERE grid_x IS NOT NULL GROUP BY name
"""
# With several ranks, the figures are for one step of one rank.
STEPS = """
SELECT count(*) AS count FROM steps
WHERE NOT is_warmup AND NOT EXISTS (FROM measured WHERE step = 0)
  AND (process IN (SELECT process FROM measured_totals) OR NOT EXISTS (FROM measured_totals))
"""
REQUESTS = "SELECT max(per_second * duration_ns / 1e9) AS count FROM load"


@dataclass(frozen=True)
class Side:
    session: Session
    per: str  # step, request or run
    count: float
    gpus: float  # that the work of each was spread over

    def totals(self, sql: str, shared_by: float = 1) -> dict[str, Row]:
        count = self.count * shared_by
        return {
            row["name"] or "?": {key: (row[key] or 0) / count for key in ("count", "ns")}
            for row in self.session.query(sql)
        }

    def work(self, sql: str) -> dict[str, Row]:
        """Return totals of GPU work, as the mean of the GPUs."""
        return self.totals(sql, self.gpus)

    def operators(self) -> dict[str, Row]:
        """Return GPU time by operator and shapes, from whichever pass has operators."""
        if not (times := operator_times(self.session)) or not self._is_like(times):
            return {}
        totals: dict[str, Row] = defaultdict(lambda: {"count": 0, "ns": 0})
        for row in times.rows:
            totals[with_shapes(row)]["count"] += times.basis.mean(row["count"])
            totals[with_shapes(row)]["ns"] += times.basis.mean(row["gpu_ns"])
        return totals

    def modules(self) -> dict[str, Row]:
        """Return each module's GPU time without that of the modules that it calls."""
        if not (times := operator_times(self.session)) or not self._is_like(times):
            return {}
        tree = own_times(gpu_modules(times, times.basis.mean(1)))
        return {module["name"]: {"count": None, "ns": ns} for module, ns in tree}

    def _is_like(self, times: OperatorTimes) -> bool:
        return self.per == ("step" if times.basis.steps else "run")

    def stacks(self) -> flame.Folded:
        stacks = flame.folded(self.session, own_measure(self.session))
        return {stack: ns / self.count / self.gpus for stack, ns in stacks.items()}


def explain(before: Session, after: Session) -> tuple[Row | None, flame.Graph | None]:
    """Return the changes, largest first, and the differential flame graph's data."""
    sides = _side(before), _side(after)
    if sides[0].per != sides[1].per or _is_one_a_survey(before, after):
        return None, None
    kernels = [side.work(KERNELS) for side in sides]
    changes: Row = {
        "per": sides[0].per,
        "gpus": [len(side.session.work.lanes) for side in sides],
        "causes": _largest(cause_changes(before, after)) if sides[0].per == "step" else [],
        "gpu": _gpu_time(*sides) if all(kernels) else [],
        "kernels": _shortened(_changes(*kernels)) if all(kernels) else [],
        "copies": _changes(*(side.work(COPIES) for side in sides)) if all(kernels) else [],
        "lines": [],
        "ranges": [],
        "operators": [],
    }
    for key, totals in (("gpu_operators", Side.operators), ("modules", Side.modules)):
        both = [totals(side) for side in sides]
        changes[key] = _changes(*both) if all(both) else []
    if before.profile == after.profile:  # each profiler stretches the CPU's time differently
        changes["ranges"] = _changes(*(side.totals(RANGES) for side in sides))
        changes["operators"] = _changes(*(side.totals(OPERATORS) for side in sides))
    if any(kernels) != all(kernels):
        return changes, None

    old, new = (side.stacks() for side in sides)
    if all(side.session.query("FROM frames LIMIT 1") for side in sides):
        changes["lines"] = _largest(line_changes(old, new))
    labels = {row["name"]: row["short_name"] for row in changes["kernels"]}
    return changes, flame.graph(new, old, labels=labels) if old and new else None


def kernel_match(before: Session, after: Session) -> Row | None:
    """Say whether the same kernels ran, as often and in the same shapes, if both sides ran any."""
    sides = _side(before), _side(after)
    old, new = (side.work(KERNELS) for side in sides)
    if not (old and new) or _is_one_a_survey(before, after):
        return None
    old_shapes, new_shapes = (
        {row["name"]: row["shapes"] for row in session.query(SHAPES)} for session in (before, after)
    )
    both = sorted(old.keys() & new.keys())
    is_counted = sides[0].per == sides[1].per
    unlike = {
        "only_before": sorted(old.keys() - new.keys()),
        "only_after": sorted(new.keys() - old.keys()),
        "other_counts": [
            n for n in both if is_counted and abs(new[n]["count"] / old[n]["count"] - 1) > 0.01
        ],
        "other_shapes": [
            n
            for n in both
            if n in old_shapes and n in new_shapes and old_shapes[n] != new_shapes[n]
        ],
    }
    return {"same": not any(unlike.values()), "shared": len(both), **unlike}


def _is_one_a_survey(before: Session, after: Session) -> bool:
    """Say whether just one side is ncu's, which has few launches, and its own names for them."""
    return sum(source_of(side.profile).role is Role.COUNTERS for side in (before, after)) == 1


def _side(session: Session) -> Side:
    gpus = basis.of_work(session).gpus
    for per, sql in (("request", REQUESTS), ("step", STEPS)):
        if count := session.query(sql)[0]["count"]:
            return Side(session, per, count, gpus)
    return Side(session, "run", 1, gpus)


def _gpu_time(*sides: Side) -> list[Row]:
    times = []
    for side in sides:
        steps = step_figures(side.session)
        if not (steps["gpu_busy_share"] and steps["gpu_busy_ns"]):
            return []
        # The summary's busy time is that of the busiest GPU, and all else here is a mean.
        lanes = side.session.work.lanes
        mean_ns = sum(busy_ns(lane.measured) for lane in lanes) / side.count / side.gpus
        whole_ns = steps["gpu_busy_ns"] / steps["gpu_busy_share"]
        whole_ns /= side.count if side.per == "request" else 1
        parts = {"GPU busy": mean_ns, "GPU idle": max(0, whole_ns - mean_ns)}
        times.append({name: {"count": None, "ns": ns} for name, ns in parts.items()})
    return _changes(*times)


def _changes(before: dict[str, Row], after: dict[str, Row]) -> list[Row]:
    def columns(side: str, totals: Row | None) -> Row:
        totals = totals or {"count": 0, "ns": 0}
        return {f"{side}_ns": round(totals["ns"]), f"{side}_count": totals["count"]}

    return _largest(
        [
            {
                "name": name,
                **columns("before", before.get(name)),
                **columns("after", after.get(name)),
            }
            for name in before | after
        ]
    )


def _shortened(kernels: list[Row]) -> list[Row]:
    shown = short_names(row["name"] for row in kernels)
    return [{"short_name": shown[row["name"]], **row} for row in kernels]


def _largest(rows: list[Row]) -> list[Row]:
    rows = [row | {"change_ns": row["after_ns"] - row["before_ns"]} for row in rows]
    return sorted(rows, key=lambda row: (-abs(row["change_ns"]), row["name"]))[:MOST_ROWS]
