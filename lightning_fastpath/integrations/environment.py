"""``FASTPATH=1``, for a Trainer that a library builds."""

import os
from typing import Any

from lightning_fastpath.errors import ConfigError
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.plugin import FastPath
from lightning_fastpath.option_text import VARIABLE, has_assignments, parse_option_list, variable


class EnvironmentFastPath(FastPath):
    """It gives way to a FastPath that the script or the model has, and to the model's config."""

    def _is_enabled(self, trainer: Any) -> bool:
        is_alone = sum(isinstance(each, FastPath) for each in trainer.callbacks) == 1
        return super()._is_enabled(trainer) and is_alone and not internals.config_has_key(trainer.lightning_module)


def follow_variable(connector: Any) -> None:
    if (value := variable()) and not internals.has_plugin(connector):
        internals.add_callback(connector, _from_text(value) if isinstance(value, str) else EnvironmentFastPath())


def _from_text(text: str) -> FastPath:
    if not has_assignments(text) and not os.path.isfile(os.path.expanduser(text)):
        raise ConfigError(
            f"The environment variable {VARIABLE} is {text!r}, and there is no such file. "
            "Set it to 1, to 0, to options such as backend=eager,strict=true, or to the path of a YAML file."
        )
    try:
        if has_assignments(text):
            return EnvironmentFastPath(**parse_option_list(text, VARIABLE))
        return EnvironmentFastPath.from_config(os.path.expanduser(text))
    except ConfigError as error:
        raise ConfigError(f"In the environment variable {VARIABLE}: {error}") from None
