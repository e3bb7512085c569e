"""What the ``forward`` of a torchmetrics metric reads and leaves behind."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

RESULTS = ("_forward_cache", "_update_count")  # the attributes that it assigns, beside the states
_COUNT = "_update_count"
_FREE_OF_COUNTS = ("dim_zero_sum", "dim_zero_max", "dim_zero_min")


def is_additive(module: Any) -> bool:
    """Whether it is a metric whose ``forward`` merges a batch into tensors, whatever the number of batches so far."""
    library = sys.modules.get("torchmetrics.metric")
    if library is None or type(module).forward is not library.Metric.forward or module._modules or module._parameters:
        return False
    if module.full_state_update is not False or module.dist_sync_on_step or module._is_synced:
        return False
    merges = [getattr(library, name) for name in _FREE_OF_COUNTS]
    own = vars(module)
    return all(merge in merges and isinstance(own.get(name), Tensor) for name, merge in module._reductions.items())


def state_names(metric: Any) -> list[str]:
    return list(metric._reductions)


@contextmanager
def as_first_call(metric: Any) -> Iterator[None]:
    """Around the ``forward`` of an additive metric, which then finds the same Python state each time."""
    own = vars(metric)
    earlier = own[_COUNT]
    own.update(_update_count=0, _forward_cache=None, _computed=None)  # it begins with a reset, which does the same
    yield
    own[_COUNT] += earlier
