"""Parses the options with those that the rewrites declare, and checks them against a device and a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_fastpath import config, rewrites
from lightning_fastpath._compat.apex import require_apex
from lightning_fastpath.backends import create_compiler
from lightning_fastpath.config import Options
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.partition.paths import Paths


def parse_options(values: Mapping[str, Any], also_valid: Iterable[str] = ()) -> Options:
    return config.parse_options(values, also_valid, rewrites.declared_options())


def check_options(options: Options, device_type: str | None) -> None:
    """Raise if the options ask for what cannot exist, on that kind of device if it is known."""
    if options.optimizer == "apex":
        require_apex("optimizer", device_type)
    for each in options.region_options:
        create_compiler(each.backend, each.backend_options)
        if device_type and each.cuda_graphs is True and (reason := graphs.why_no_graphs(device_type)):
            raise ConfigError(f'`cuda_graphs=True` cannot be honoured: {reason}. Use `cuda_graphs="auto"`.')
        for rewrite in rewrites.REWRITES:
            rewrite().check(each, device_type)


def check_model(root: nn.Module, options: Options, device: torch.device) -> None:
    Paths(root).check(options)
    check_options(options, device.type)
