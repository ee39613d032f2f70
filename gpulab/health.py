"""One line of `invoke doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "failed", "unknown"]
    detail: str
    fix: str = ""
