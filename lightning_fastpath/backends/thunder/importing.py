"""Imports Thunder on releases of torch that are newer than it is."""

import importlib
import importlib.util
import warnings
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from unittest import mock

import torch

from lightning_fastpath._compat.autograd import native_apply
from lightning_fastpath.errors import ConfigError, summarize

WORKS_WITH = "lightning-thunder 0.2.6 on torch 2.11 to 2.16"
_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")  # gone since torch 2.13


@cache
def import_thunder() -> None:
    """What Thunder lists in its tables is there for the length of the import only."""
    if importlib.util.find_spec("thunder") is None:
        raise ConfigError('`backend="thunder"` needs Thunder. Run `pip install lightning-thunder`.')
    try:
        with ExitStack() as patches, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about executors that are not installed
            for name in _NAMED_TENSOR_METHODS:
                if not hasattr(torch.Tensor, name):
                    patches.enter_context(mock.patch.object(torch.Tensor, name, _placeholder(name), create=True))
            if not hasattr(torch.autograd.Function.apply, "__func__"):
                patches.enter_context(mock.patch.object(torch.autograd.Function, "apply", classmethod(_apply)))
            for module in ("thunder", "thunder.dynamo.utils"):
                importlib.import_module(module)
            importlib.import_module("thunder").get_all_executors()
    except Exception as error:
        version = next((each.version for each in metadata.distributions(name="lightning-thunder")), "(unknown)")
        raise ConfigError(
            f"Thunder {version} cannot be imported on torch {torch.__version__} ({summarize(error)}). "
            f'`backend="thunder"` works with {WORKS_WITH}. Install those, or use `backend="inductor"`.'
        ) from error


def _placeholder(name: str) -> object:
    def method(*_: object) -> None:
        raise AttributeError(f"This torch has no Tensor.{name}.")

    method.__name__ = name
    return method


def _apply(cls: type, *args: object, **kwargs: object) -> object:
    return native_apply(cls)(*args, **kwargs)
