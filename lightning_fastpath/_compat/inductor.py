"""Inductor. It is imported on first use, which takes seconds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import fx


def modes() -> dict[str, dict[str, Any]]:
    """The options that each ``mode`` of torch.compile sets."""
    from torch._inductor import list_mode_options

    return list_mode_options()


def option_names() -> list[str]:
    from torch._inductor import config

    return list(config.get_config_copy())


def compile_graph(graph: fx.GraphModule, example_inputs: list[Any], options: dict[str, Any]) -> Any:
    from torch._dynamo.exc import SkipFrame
    from torch._inductor.compile_fx import compile_fx

    try:
        return compile_fx(graph, example_inputs, config_patches=options)
    except SkipFrame as error:  # as for bf16 before Ampere. Dynamo would go on in eager, and keep the reason to itself
        raise NotImplementedError(f"Inductor declines it on this device: {error}") from error


def has_no_lowering(op: Any) -> bool:
    from torch._inductor.lowering import fallbacks

    return op in fallbacks


def cache_folder() -> str:
    from torch._inductor.runtime.runtime_utils import cache_dir

    return cache_dir()


def triton_folders(device_index: int) -> list[str]:
    """The one that this process uses, and the one that a process would use without a setting."""
    from torch._inductor.runtime.runtime_utils import triton_cache_dir

    return [triton_cache_dir(device_index), os.path.join(cache_folder(), "triton", str(device_index))]


@contextmanager
def caching_in(folder: str) -> Iterator[None]:
    """Without what this process has kept in memory."""
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    with patch.dict(os.environ, TRITON_CACHE_DIR=os.path.join(folder, "triton", "all")), temporary_cache_dir(folder):
        yield
