"""The program's frames, in the form in which the hook's files hold them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType

Stack = list[tuple[str, str, int]]  # file, function and line, outermost first
NOT_THE_USERS = ("site-packages", "dist-packages", os.sep + "gpulab_hook" + os.sep)
STANDARD_LIBRARY = os.__file__.rpartition(os.sep)[0]


def outwards(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def current() -> Stack:
    codes = ((frame.f_code, frame.f_lineno) for frame in outwards(sys._getframe(1)))
    named = [(c.co_filename, getattr(c, "co_qualname", c.co_name), line) for c, line in codes]
    return named[::-1]


def is_users(file: str) -> bool:
    is_installed = any(part in file for part in NOT_THE_USERS)
    return not (is_installed or file.startswith((STANDARD_LIBRARY, "<frozen")))
