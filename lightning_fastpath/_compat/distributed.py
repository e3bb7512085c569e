"""Whether this process talks to other ranks, and the inside of DDP."""

import logging

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def collectives_so_far() -> int:
    total = 0
    for group in torch.distributed.distributed_c10d._world.pg_map if is_distributed() else ():
        try:
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:  # only gloo, NCCL and their like keep count
            logging.getLogger("lightning_fastpath").debug("a process group counts no collectives", exc_info=True)
    return total


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is running."""
    return DistributedDataParallel._get_active_ddp_module()


def starts_delayed_all_reduce(parameter: Tensor) -> bool:
    """Whether it is a DDP's ``param_to_hook_all_reduce``."""
    hooks = (parameter._backward_hooks or {}).values()
    return any(isinstance(getattr(hook, "__self__", None), DistributedDataParallel) for hook in hooks)
