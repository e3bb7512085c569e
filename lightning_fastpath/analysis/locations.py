"""The user's file and line behind an obstacle."""

import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from lightning_fastpath.guards.libraries import is_library

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def calling_line() -> str | None:
    """The innermost that is not torch's, Python's or ours."""
    return next(_callers(), None)


def own_line() -> str | None:
    """The innermost outside installed packages, such as the call of a metric. Failing that, one inside them."""
    return next((line for line in _callers() if not _INSTALLED.search(line)), None) or calling_line()


def _callers() -> Iterator[str]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_library(frame.f_globals.get("__name__")):
            yield f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_code.co_name == "training_step":  # further out, a line of the user's only starts the fit
            return
        frame = frame.f_back


def assigning_line(label: str, codes: Iterable[CodeType]) -> str | None:
    """The first that assigns the last name of a dotted ``label``."""
    name = label.rpartition(".")[2]
    for code in (each for each in codes if name in each.co_names):
        lines = dict(dis.findlinestarts(code))
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL") and instruction.argval == name:
                return f"{code.co_filename}:{lines[max(start for start in lines if start <= instruction.offset)]}"
    return None


def definition_of(function: Any) -> str | None:
    """None for one of torch's own."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    is_users = code is not None and not is_library(getattr(function, "__module__", None))
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else None
