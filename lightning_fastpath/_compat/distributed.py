"""Whether this process talks to other ranks."""

import logging

import torch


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
