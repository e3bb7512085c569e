"""CUDA graphs for a CPU, with their hazards: a replay runs no Python and writes into the same tensors.

They record ATen calls alone, so they miss the kernels that Inductor or Thunder generates. Use ``aot_eager`` with them.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.cudagraphs import capture, graphs


def pinned(tree):
    """Aliases that keep the present memory and shape, as a recorded address would."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


class Graph(list):
    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, recorded in self:
                for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graphs, self.overwritten, self.scratch = [Graph()], [], set()

    def cut(self):
        self.graphs.append(Graph())

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Dynamo passes a changing Python float as a float64 on the host. A capture reads it and keeps the value.
        if op is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.float64:
            raise RuntimeError("called a synchronizing CUDA operation")
        if op._schema.is_mutable or "batch_norm" in str(op):
            tensors = [each for each in tensors_in((args, kwargs)) if storage_id(each) not in self.scratch]
            self.overwritten += [(tensor.data, tensor.clone()) for tensor in tensors]
        before = pinned((args, kwargs))
        result = op(*args, **kwargs)
        if "empty" in op.name():  # put back, its garbage would be read as indices by the backward pass's recording
            self.scratch.add(storage_id(result))
        if not op.is_view and torch.Tag.inplace_view not in op.tags and op is not torch.ops.aten._unsafe_view.default:
            self.graphs[-1].append((op, *before, pinned(result)))
        return result


@contextmanager
def recording(device, pool):
    tape, random_state = Tape(), torch.get_rng_state()
    try:
        with tape:
            yield tape
    finally:  # a capture computes nothing
        torch.set_rng_state(random_state)
        for tensor, value in reversed(tape.overwritten):
            if not torch.equal(tensor, value):
                tensor.copy_(value)
        tape.overwritten.clear()


def install(monkeypatch):
    monkeypatch.setattr(graphs, "why_no_graphs", lambda device_type: None)
    monkeypatch.setattr(capture, "recording", recording)
    monkeypatch.setattr(capture, "make_space", lambda device: 0)
    monkeypatch.setattr(capture, "usable_bytes", lambda device: 0)
    monkeypatch.setattr(capture, "new_pool", object)
