"""What each kind of pass contributes to a session. playbooks/passes says how each one is run."""

from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    """A session's profile is its pass of the earliest role here."""

    PROFILE = auto()  # a timeline of the work
    COUNTERS = auto()  # a few launches, replayed, so that no clock outside them means anything
    TIMING = auto()  # no profiler, and so the only true latency
    EXTRA = auto()  # tables of its own, which add to the profile


class Source(NamedTuple):
    role: Role
    tool: str = ""
    # The tables that it is run for. Any pass may also fill those that go with them, such as frames.
    tables: tuple[str, ...] = ()
    is_our_tracer: bool = False  # whose clock is the time of day, as that of the telemetry is
    extra_tables: tuple[str, ...] = ()  # what it adds to a profile that another pass gives

    def adds(self, table: str) -> bool:
        return table in (self.tables if self.role is Role.EXTRA else self.extra_tables)


# Of two with one role, the earlier is preferred. A name is lower-case letters: SQL takes it too.
SOURCES = {
    "baseline": Source(Role.TIMING, is_our_tracer=True),
    "trace": Source(Role.PROFILE, "gpulab's tracer", ("kernels",), is_our_tracer=True),
    "nsys": Source(Role.PROFILE, "Nsight Systems", ("kernels", "api_totals")),
    "torch": Source(
        Role.PROFILE,
        "torch.profiler",
        ("kernels", "operators", "memory"),
        extra_tables=("allocations",),
    ),
    "sample": Source(Role.EXTRA, "gpulab's sampler", ("samples", "events"), is_our_tracer=True),
    "proof": Source(Role.EXTRA, "gpulab's record of its results"),
    "ncu": Source(Role.COUNTERS, "Nsight Compute", ("kernels", "counters", "rules")),
}


def kind_name(pass_name: str) -> str:
    """Drop the number of a repeat, as in baseline2."""
    return pass_name.rstrip("0123456789")


def source_of(pass_name: str) -> Source:
    return SOURCES.get(kind_name(pass_name), Source(Role.EXTRA, pass_name))


def is_untraced(pass_name: str) -> bool:
    return source_of(pass_name).role is Role.TIMING


def best_first(pass_names: list[str]) -> list[str]:
    places = {name: place for place, name in enumerate(SOURCES)}
    return sorted(pass_names, key=lambda n: (source_of(n).role.value, places.get(kind_name(n), 0)))
