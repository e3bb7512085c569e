"""The callbacks factory that every Trainer calls. It imports nothing unless FastPath is in use."""

import inspect
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any


def callbacks() -> list[Any]:
    if internals := sys.modules.get("lightning_fastpath.integrations.lightning.internals"):
        internals.adopt_trainer_under_construction()
    is_asked = os.environ.get("FASTPATH", "").strip() not in ("", "0")
    has_configs = "omegaconf" in sys.modules  # without it there is no NeMo config
    if (is_asked or has_configs) and (connector := _callback_connector()):
        if is_asked:
            from lightning_fastpath.integrations import environment

            environment.follow_variable(connector)
        if has_configs:  # no model is known yet. Lightning asks each for its callbacks later, and then it is read
            vars(connector)["_attach_model_callbacks"] = partial(_attach_callbacks, connector)
    return []


def _callback_connector() -> Any:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    connector = frame and frame.f_locals.get("self")
    return connector if hasattr(connector, "_attach_model_callbacks") else None


def _attach_callbacks(connector: Any) -> None:
    type(connector)._attach_model_callbacks(connector)
    config = getattr(connector.trainer.lightning_module, "cfg", None)
    if (isinstance(config, Mapping) and "fastpath" in config) or f"{__package__}.nemo" in sys.modules:
        from lightning_fastpath.integrations import nemo

        nemo.follow_override(connector.trainer)
