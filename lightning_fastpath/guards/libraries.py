"""Which code is trusted to keep no state that bears on a result."""

import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

_TRUSTED = frozenset({"torch", "numpy", "triton", "lightning_fastpath"})


def is_library(module_name: Any) -> bool:
    """A module of the user's may have a standard one's name, such as ``code`` or ``statistics``."""
    top = module_name.partition(".")[0] if isinstance(module_name, str) else ""
    if top in sys.stdlib_module_names:
        return _is_standard(getattr(sys.modules.get(top), "__file__", None))
    return top in _TRUSTED


@cache
def _is_standard(file: str | None) -> bool:
    if file is None:  # built in
        return True
    path = Path(file).resolve()
    homes = (
        Path(sysconfig.get_path("stdlib")).resolve(),
        Path(sysconfig.get_config_var("DESTSHARED") or sys.base_exec_prefix).resolve(),
    )
    return any(map(path.is_relative_to, homes)) and not {"site-packages", "dist-packages"} & set(path.parts)


def is_library_container(cls: type) -> bool:
    """Such as a UserDict, a ChainMap, a Queue or a value shared between processes."""
    bases = [base for base in cls.__mro__ if base.__module__ != "builtins" and is_library(base.__module__)]
    return any(name in vars(base) for base in bases for name in ("__getitem__", "get", "get_obj"))
