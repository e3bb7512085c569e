"""CUDA graphs for a CPU, with their hazards: a replay runs no Python and writes into the same tensors.

Graphs in one pool share whatever memory was free at their capture. So a replay here poisons all of its pool that was
not in use when its capture ended: floats become NaN, and integers -1.

They record ATen calls, and each call of Inductor's code as a whole. They miss the kernels that Thunder generates.
"""

import ctypes
import weakref
from contextlib import contextmanager

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.cudagraphs.buffers import weak_ref_tensor

BLOCKS = weakref.WeakValueDictionary()  # of all pools, by their storage


class Block:
    """One allocation of a capture. It lasts as long as a graph that uses it."""

    def __init__(self, tensor):
        BLOCKS[storage_id(tensor)] = self
        self.storage = tensor.untyped_storage()
        self.address, self.size = self.storage.data_ptr(), self.storage.nbytes()

    @property
    def in_use(self):
        return torch._C._storage_Use_Count(self.storage._cdata) > 1


class Pool(weakref.WeakValueDictionary):
    """Blocks by their storage."""


class Graph(list):
    def __init__(self, pool):
        self.pool, self.blocks, self.spared = pool, set(), weakref.WeakSet()

    def end(self):
        self.spared.update(block for block in self.pool.values() if block.in_use)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, recorded in self:
                with torch.set_grad_enabled("rnn" in str(op)):  # only then does it fill its workspace
                    result = op(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        for block in set(self.pool.values()).difference(self.spared):
            ctypes.memset(block.address, 0xFF, block.size)


class Tape(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.graphs, self.overwritten = pool, [Graph(pool)], []

    def cut(self):
        self.finish()
        self.graphs.append(Graph(self.pool))

    def finish(self):
        self.graphs[-1].end()

    def run(self, graphs):
        """Recording has computed their values already."""

    def pooled_copy(self, tensor):
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        if copy.numel():
            self.graphs[-1].blocks.add(self.pool.setdefault(storage_id(copy), Block(copy)))
        return copy

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def reference(self, tensor):
        """An alias that keeps the present memory and shape, as a recorded address would. It holds no pool's block."""
        if (block := BLOCKS.get(storage_id(tensor))) is None:
            return tensor.data
        self.graphs[-1].blocks.add(block)
        return weak_ref_tensor(tensor)

    def keep_values(self, tensors):
        self.overwritten += [(each.data, each.clone()) for each in tensors if storage_id(each) not in self.pool]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Dynamo passes a changing Python float as a float64 on the host. A capture reads it and keeps the value.
        if op is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.float64:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if op._schema.is_mutable or "batch_norm" in str(op):
            self.keep_values(tensors_in((args, kwargs)))
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or op is torch.ops.aten._unsafe_view.default
        return self.record(op, args, kwargs, is_view)

    def record(self, op, args, kwargs, is_view=False):
        operands = tensors_in((args, kwargs))
        before = tree_map_only(torch.Tensor, self.reference, (args, kwargs))
        result = op(*args, **kwargs)
        known = set(map(storage_id, operands))
        for tensor in tensors_in(result):
            if (key := storage_id(tensor)) not in known and key not in self.pool and tensor.is_cpu and tensor.numel():
                self.graphs[-1].blocks.add(self.pool.setdefault(key, Block(tensor)))
        if not is_view:
            self.graphs[-1].append((op, *before, tree_map_only(torch.Tensor, self.reference, result)))
        return result


@contextmanager
def recording(device, pool):
    tape, random_state = Tape(Pool() if pool is None else pool), torch.get_rng_state()
    try:
        with tape:
            yield tape
        tape.graphs[-1].end()
    finally:  # a capture computes nothing
        torch.set_rng_state(random_state)
        for tensor, value in reversed(tape.overwritten):
            if not torch.equal(tensor, value):
                tensor.copy_(value)
        tape.overwritten.clear()


def run_or_record(compiled, inputs, run=CompiledFxGraph.__call__):
    tapes = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Tape)]
    if not tapes:
        return run(compiled, inputs)
    arguments = tuple(inputs)
    inputs.clear()  # as the real code does, so that they can be freed
    with _disable_current_modes():
        tapes[-1].keep_values(tensors_in(arguments))
        return tapes[-1].record(lambda *given: run(compiled, list(given)), arguments, {})


def install(monkeypatch):
    monkeypatch.setattr(CompiledFxGraph, "__call__", run_or_record)
    monkeypatch.setattr(graphs, "why_no_graphs", lambda device_type: None)
    monkeypatch.setattr(capture, "recording", recording)
    monkeypatch.setattr(capture, "make_space", lambda device: 0)
    monkeypatch.setattr(capture, "usable_bytes", lambda device: 0)
    monkeypatch.setattr(capture, "new_pool", Pool)
