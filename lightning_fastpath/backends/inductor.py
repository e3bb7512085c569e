"""Inductor, set to give eager's results."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from lightning_fastpath.errors import ConfigError, nearest

_DEFAULTS = {
    "fallback_random": True,  # dropout draws eager's masks
    "comprehensive_padding": False,  # a mask is drawn in memory order, which padded strides would shift
    "layout_optimization": False,  # the channels-last rewrite decides the layout
}


def create(options: Mapping[str, Any]) -> Callable[..., Any]:
    """``options`` are Inductor's own, and may hold a torch.compile ``mode``."""
    from torch._inductor import config, list_mode_options

    settings = dict(options)
    mode = settings.pop("mode", "default")
    modes = list_mode_options()
    if mode not in modes:
        raise ConfigError(f"`backend_options` has the unknown mode {mode!r}. {nearest(mode, modes)}")
    known = config.get_config_copy()
    for key in settings:
        if key not in known:
            raise ConfigError(f"`backend_options` has {key!r}, which Inductor does not know. {nearest(key, known)}")
    # Inductor's own CUDA graphs cannot run inside a region's.
    return partial(_compile, {**_DEFAULTS, **list_mode_options(mode), **settings, "triton.cudagraphs": False})


def _compile(settings: dict[str, Any], graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, example_inputs, config_patches=settings)
