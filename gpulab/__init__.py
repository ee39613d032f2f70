"""Profile a program, read a trace, and query or compare the sessions that come of it.

See docs/reference/python.md.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gpulab.errors import GpulabError

if TYPE_CHECKING:
    from gpulab.api.calls import analyze, profile
    from gpulab.api.opened import Session, open_session
    from gpulab.api.recording import record
    from gpulab.comparison.result import compare

__all__ = ["GpulabError", "Session", "analyze", "compare", "open_session", "profile", "record"]
_MODULES = {
    "Session": "api.opened",
    "analyze": "api.calls",
    "compare": "comparison.result",
    "open_session": "api.opened",
    "profile": "api.calls",
    "record": "api.recording",
}


def __getattr__(name: str) -> Any:
    # Deferred so that `--help` and the Pulumi program do not pay for DuckDB and Arrow.
    if name not in _MODULES:
        raise AttributeError(f"module 'gpulab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpulab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
