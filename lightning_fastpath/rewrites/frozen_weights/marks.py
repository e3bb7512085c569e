"""Notices writes to CPU tensors by marking their memory copy-on-write.

With no second owner that costs no copy, and torch clears the mark whenever anyone asks for write access.
It is of no use on a GPU, where the foreach and fused kernels write without asking.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor

from lightning_fastpath._compat.tensors import is_copy_on_write, mark_copy_on_write
from lightning_fastpath.kernels.recast import Mirror

# One set for the process, because a mark belongs to the memory, whichever region set it.
_up_to_date: weakref.WeakSet[Mirror] = weakref.WeakSet()


def can_mark(tensor: Tensor) -> bool:
    """Not if NumPy, a mapped file or another process can reach the memory."""
    return tensor.untyped_storage().resizable() and not tensor.is_shared()


def recast_written(mirrors: Sequence[Mirror]) -> None:
    if all(mirror in _up_to_date and is_copy_on_write(mirror.source) for mirror in mirrors):
        return
    # All of them before any mark is set again, since sources may share memory.
    _up_to_date.difference_update([mirror for mirror in _up_to_date if not is_copy_on_write(mirror.source)])
    for mirror in mirrors:
        if mirror not in _up_to_date:
            mirror.cast.data.copy_(mirror.source)
            if can_mark(mirror.source):
                mark_copy_on_write(mirror.source)
                _up_to_date.add(mirror)
