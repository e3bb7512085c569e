"""The modules that a function imports when it runs, which no global leads to."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

_BY_STRING = frozenset({"import_module", "modules", "__import__"})
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def imported_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Each name is tried as absolute and as relative, so there may be too many."""
    names = []
    if _IMPORT_NAME in code.co_code[::2]:
        names += [each.argval for each in dis.get_instructions(code) if each.opcode == _IMPORT_NAME]
    if not _BY_STRING.isdisjoint(code.co_names):
        names += [each.lstrip(".") for each in code.co_consts if isinstance(each, str)]
    package = str(namespace.get("__package__") or "").split(".")
    for name in names:
        candidates = {".".join(filter(None, (*package[:depth], name))) for depth in range(len(package) + 1)}
        for candidate in {*candidates, name.partition(".")[0]}:
            if isinstance(module := sys.modules.get(candidate), ModuleType):
                yield module
