"""Open a profiling session and query its tables. See docs/sessions.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpulab.errors import GpulabError

if TYPE_CHECKING:
    from gpulab.session.folder import Session, open_session

__all__ = ["GpulabError", "Session", "open_session"]


def __getattr__(name: str) -> Any:
    # Deferred so that `--help` and the Pulumi program do not pay for DuckDB and Arrow.
    if name not in __all__:
        raise AttributeError(f"module 'gpulab' has no attribute {name!r}")
    from gpulab.session import folder

    return getattr(folder, name)
