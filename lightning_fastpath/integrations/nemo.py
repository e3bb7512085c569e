"""``++model.fastpath=true``."""

from typing import Any

from lightning_fastpath.config import is_switched_off
from lightning_fastpath.config_file import read_config
from lightning_fastpath.integrations.environment import EnvironmentFastPath
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.plugin import FastPath


class ConfiguredFastPath(FastPath):
    """One that the model's config has asked for."""


def follow_override(trainer: Any) -> None:
    """A FastPath that the script has given the Trainer itself wins, since a restored model brings its old key along."""
    if trainer.state.fn != "fit":
        return
    callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, ConfiguredFastPath)]
    is_given = any(isinstance(each, FastPath) and not isinstance(each, EnvironmentFastPath) for each in callbacks)
    if internals.config_has_key(trainer.lightning_module) and not is_given:
        config = trainer.lightning_module.cfg
        if config["fastpath"] is None:
            read_config({"model": config})  # off, unless its options only lack their indent
        elif not is_switched_off(config["fastpath"]):
            callbacks.insert(0, ConfiguredFastPath.from_config({"model": config}))  # checkpoints must stay last
    if callbacks != trainer.callbacks:
        trainer.callbacks = callbacks
