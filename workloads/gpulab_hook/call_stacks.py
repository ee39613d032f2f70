"""The program's frames, in the form in which the hook's files hold them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

Stack = list[tuple[str, str, int]]  # file, function and line, outermost first
NOT_THE_USERS = ("site-packages", "dist-packages", "/gpulab_hook/", "/gpulab/api/")
STANDARD_LIBRARY = os.__file__.rpartition(os.sep)[0]


def outwards(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def current() -> Stack:
    codes = ((frame.f_code, frame.f_lineno) for frame in outwards(sys._getframe(1)))
    return [(code.co_filename, name_of(code), line) for code, line in codes][::-1]


def name_of(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def is_users(file: str) -> bool:
    is_installed = any(part in file for part in NOT_THE_USERS)
    return not (is_installed or file.startswith((STANDARD_LIBRARY, "<frozen")))
