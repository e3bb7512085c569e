"""Imports the session and all beneath it, if this torch allows. Without them, the public classes do nothing."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import torch

from lightning_fastpath import config
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.versions import torch_obstacle
from lightning_fastpath.errors import summarize


def _load() -> Reason | None:
    if reason := torch_obstacle():
        return reason
    try:
        import_module("lightning_fastpath.session")
        import_module("lightning_fastpath.metrics.flops")
    except Exception as error:  # a name that is gone, or a signature that has changed
        log_swallowed("the package cannot be imported", error)
        return Code.MISSING_FEATURE("torch", torch.__version__, f"something that it needs ({summarize(error)})")
    return None


_AT_IMPORT = _load()


def obstacle() -> Reason | None:
    """Why nothing can be done with this torch, if nothing can."""
    return _AT_IMPORT or torch_obstacle()


def parse_options(values: Mapping[str, Any], also_valid: Iterable[str]) -> config.Options:
    if obstacle():
        return config.parse_general_options(values)
    from lightning_fastpath.runtime import options

    return options.parse_options(values, also_valid)
