"""What a profile shows that bears on a fix."""

import math
import re
from functools import cached_property

from gpulab.analysis import causes
from gpulab.analysis.summary import current_summary
from gpulab.comparison.timings import timings
from gpulab.session.session import Session

AMPERE = 8
# With kernels shorter than this, launching them limits a step once the GPU's work is sped up.
SHORT_KERNEL_NS = 80_000
NAMES = """
SELECT name::VARCHAR AS name, sum(count) AS count FROM measured_kernels GROUP BY ALL
UNION ALL SELECT name, count(*) FROM {}.operators GROUP BY ALL
"""


class Signs:
    def __init__(self, session: Session) -> None:
        self.session, self.summary = session, current_summary(session)
        self.step_ns = max(1, self.summary["steps"]["mean_ns"])
        self.has_gpu = self.summary["kind"] == "gpu"
        capabilities = [float(gpu["capability"] or 0) for gpu in self.summary["devices"]]
        self.is_ampere = min(capabilities, default=0) >= AMPERE
        flops = self.summary["flops"]
        self.precision = flops["dtype"] if flops else None

    @property
    def lowest_precision(self) -> str:
        """Return the coarsest in which the program computes. On a GPU, convolutions use TF32."""
        dtypes = {row["dtype"] for row in self.summary["gpu_by_operator"] if row["flops"]}
        dtypes |= {self.precision}
        return next((p for p in ("bfloat16", "float16", "tf32") if p in dtypes), "float32")

    def cost_ns(self, cause: str) -> int:
        return sum(cost["ns"] for cost in self.summary["budget"] if cost["cause"] == cause)

    def share(self, cause: str) -> float:
        return self.cost_ns(cause) / self.step_ns

    def phase_share(self, phase: str) -> float:
        costs = self.summary["budget_by_phase"]
        return sum(cost["ns"] for cost in costs if cost["phase"] == phase) / self.step_ns

    def flops_in(self, dtype: str) -> int:
        rows = self.summary["gpu_by_operator"]
        return sum(row["flops"] or 0 for row in rows if row["dtype"] == dtype)

    @property
    def float32_products_share(self) -> float:
        """Return the share of the GPU's time that float32 matrix products take."""
        rows = self.summary["gpu_by_operator"]
        products = (r for r in rows if r["dtype"] == "float32" and "conv" not in r["name"])
        total_ns = sum(row["gpu_ns"] for row in rows)
        return sum(row["gpu_ns"] for row in products if row["flops"]) / max(1, total_ns)

    @property
    def has_short_kernels(self) -> bool:
        steps = self.summary["steps"]
        return (steps["gpu_busy_ns"] or 0) < SHORT_KERNEL_NS * (steps["kernels"] or 0)

    @property
    def has_room_twice(self) -> bool:
        sizes = [gpu["memory_bytes"] for gpu in self.summary["devices"] if gpu["memory_bytes"]]
        peak = timings(self.session).peak_memory_bytes or 0
        return 2.5 * peak <= min(sizes, default=math.inf)

    def cpu_share_in(self, pattern: str) -> float:
        """Return the share of a step that the GPU waits for CPU work in a matching function."""
        costs = (c for c in self.summary["budget"] if c["cause"] == causes.CPU and c["source"])
        return sum(c["ns"] for c in costs if re.search(pattern, str(c["source"]))) / self.step_ns

    @cached_property
    def work(self) -> dict[str, int]:
        """How often each kernel and operator ran."""
        rows = self.session.query(NAMES.format(self.session.pass_with("operators") or "main"))
        return {row["name"] or "": row["count"] for row in rows}

    def works_otherwise_than(self, other: "Signs") -> bool:
        """A profile that lacks the operators differs from one that has them, and shows nothing."""
        lacking = (not each.session.pass_with("operators") for each in (self, other))
        return len(set(lacking)) == 1 and self.work != other.work

    def count(self, pattern: str) -> int:
        return sum(count for name, count in self.work.items() if re.search(pattern, name))

    def has_frame(self, pattern: str) -> bool:
        """Say whether any stack has a frame whose "FILE FUNCTION" matches."""
        matches = f"regexp_matches(file || ' ' || function, '{pattern}')"
        return bool(self.session.pass_with("frames", matches))

    @property
    def pageable_ns(self) -> float:
        return self._share_of_work("name = 'HtoD' AND host_memory = 'pageable'", "total_ns") * (
            self.summary["steps"]["gpu_busy_ns"] or 0
        )

    @property
    def graph_share(self) -> float:
        return self._share_of_work("in_graph", "count")

    def _share_of_work(self, condition: str, amount: str) -> float:
        sql = f"SELECT sum({amount}) FILTER ({condition}) / sum({amount}) AS share"
        return float(self.session.query(f"{sql} FROM measured_totals")[0]["share"] or 0)
