"""The callbacks factory that every Trainer calls. It imports nothing unless FastPath is in use."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any


def callbacks() -> list[Any]:
    if internals := sys.modules.get("lightning_fastpath.integrations.lightning.internals"):
        internals.adopt_trainer_under_construction()
    if "omegaconf" in sys.modules:  # without it there is no NeMo config
        _look_for_override()
    return []


def _look_for_override() -> None:
    """No model is known yet. Lightning asks each for its callbacks later, and that is the moment to read its config."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    if frame is not None and hasattr(connector := frame.f_locals.get("self"), "_attach_model_callbacks"):
        vars(connector)["_attach_model_callbacks"] = partial(_attach_callbacks, connector)


def _attach_callbacks(connector: Any) -> None:
    type(connector)._attach_model_callbacks(connector)
    config = getattr(connector.trainer.lightning_module, "cfg", None)
    if (isinstance(config, Mapping) and "fastpath" in config) or f"{__package__}.nemo" in sys.modules:
        from lightning_fastpath.integrations import nemo

        nemo.follow_override(connector.trainer)
