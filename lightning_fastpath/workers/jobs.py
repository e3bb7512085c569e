"""A traced graph with all that its compile depends on, in a form that another process can load."""

import hashlib
import io
import pickle
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_fastpath._compat import aot_cache, inductor
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.core.shapes import span


@dataclass(frozen=True)
class Job:
    key: str  # in the cache. The trainer has computed it, and will look the graph up by it
    name: str  # the same on all ranks. The key is not, since it covers the device's index
    device: torch.device
    content: bytes

    @classmethod
    def of(cls, miss: aot_cache.Miss, module: fx.GraphModule, options: Mapping[str, Any]) -> "Job":
        """Raises if no other process could compile it as this one would."""
        tensors = [each for each in miss.inputs if isinstance(each, Tensor)]
        if miss.key is None or not tensors or _may_overlap(tensors):
            raise NotImplementedError("the graph is not cacheable, or its inputs overlap")
        hints: dict[Any, int] = {}
        inputs = [_Input.of(each, hints) if isinstance(each, Tensor) else _size(each, hints) for each in miss.inputs]
        work = _Work(_Graph.of(module), inputs, hints, miss.static_inputs, dict(options), _Settings.current())
        _Pickler(content := io.BytesIO()).dump(work)
        form = re.sub(r"index=\d+", "", module.code) + repr([(each.shape, each.requires_grad) for each in tensors])
        device = max((each.device for each in tensors), key=lambda each: each.type != "cpu")
        return cls(miss.key, hashlib.sha256(form.encode()).hexdigest()[:32], device, content.getvalue())

    def compile(self) -> None:
        """It changes the process's settings for good."""
        work: _Work = pickle.loads(self.content)
        work.settings.apply()
        with aot_cache.caching_as(self.key, work.static_inputs) as mode:
            sizes = {symbol: aot_cache.new_size(mode, symbol, hint) for symbol, hint in work.hints.items()}
            with mode:
                inputs = [
                    each.build(sizes) if isinstance(each, _Input) else _value(each, sizes) for each in work.inputs
                ]
            inductor.compile_graph(work.graph.build(), inputs, work.options)


@dataclass(frozen=True)
class _Settings:
    compiler: Sequence[bytes]
    switches: Sequence[Any]
    precisions: tuple[str, str]
    deterministic: tuple[bool, bool]
    autocast: Mapping[str, tuple[bool, torch.dtype]]  # by device type. It is on after a graph break beneath it
    caches_casts: bool
    grad_enabled: bool
    default_dtype: torch.dtype
    threads: int

    @classmethod
    def current(cls) -> "_Settings":
        return cls(
            aot_cache.saved_settings(),
            aot_cache.kernel_switches(),
            (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
            {each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")},
            torch.is_autocast_cache_enabled(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
        )

    def apply(self) -> None:
        aot_cache.load_settings(self.compiler)
        aot_cache.set_kernel_switches(self.switches)
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = self.precisions  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        for device_type, (is_enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device_type, is_enabled)
            torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_cache_enabled(self.caches_casts)
        torch.set_grad_enabled(self.grad_enabled)
        torch.set_default_dtype(self.default_dtype)
        torch.set_num_threads(self.threads)


@dataclass(frozen=True)
class _Input:
    """A tensor. Its sizes are numbers, or expressions in the symbols of dynamic shapes."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor, hints: dict[Any, int]) -> "_Input":
        groups = tensor.shape, tensor.stride(), [tensor.storage_offset()]
        shape, strides, (offset,) = ([_size(each, hints) for each in group] for group in groups)
        return cls(shape, strides, offset, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf)

    def build(self, sizes: dict[Any, torch.SymInt]) -> Tensor:
        groups = self.shape, self.strides, [self.offset]
        shape, strides, (offset,) = ([_value(each, sizes) for each in group] for group in groups)
        tensor = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
        if self.offset != 0:
            tensor = tensor.new_empty(offset + span(tensor)).as_strided(shape, strides, offset).detach()
        if self.is_leaf:
            return tensor.requires_grad_(self.requires_grad)
        with torch.enable_grad():  # the graph may write to it
            return (
                tensor.copy_(tensor.new_empty(()).requires_grad_())
                if 0 not in self.strides
                else tensor.requires_grad_()
            )


@dataclass(frozen=True)
class _Reference:
    name: str  # of a node


@dataclass(frozen=True)
class _Graph:
    """Not by pickling the module, which would trace its code again."""

    nodes: Sequence[tuple[str, str, Any, Any, Any]]
    attributes: Mapping[str, Any]  # constants, and the graphs of higher-order operators

    @classmethod
    def of(cls, module: fx.GraphModule) -> "_Graph":
        nodes, attributes = [], {}
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), _referred)
            nodes.append((node.name, node.op, node.target, args, dict(kwargs)))
            if node.op in ("get_attr", "call_module"):
                value = attrgetter(node.target)(module)
                attributes[node.target] = cls.of(value) if isinstance(value, fx.GraphModule) else value
        if any(isinstance(each, Tensor | nn.Module) for each in attributes.values()) or aot_cache.has_checkpoint_policy(
            module
        ):
            raise NotImplementedError("the graph holds a tensor, a module or a function")
        return cls(nodes, attributes)

    def build(self) -> fx.GraphModule:
        graph, made = fx.Graph(), dict[str, fx.Node]()
        for name, op, target, *operands in self.nodes:
            args, kwargs = fx.node.map_aggregate(
                operands, lambda each: made[each.name] if isinstance(each, _Reference) else each
            )
            made[name] = graph.create_node(op, target, args, kwargs, name)
        built = {name: each.build() if isinstance(each, _Graph) else each for name, each in self.attributes.items()}
        return fx.GraphModule(built, graph)


@dataclass(frozen=True)
class _Work:
    graph: _Graph
    inputs: Sequence[Any]
    hints: Mapping[Any, int]  # each symbol's value in the traced call
    static_inputs: Sequence[int]
    options: dict[str, Any]
    settings: _Settings


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (name := aot_cache.operator_name(value)) is not None:
            return _operator, (name,)
        # Such as F.max_pool2d, a closure that pickle would look for by its qualified name.
        if isinstance(value, FunctionType) and _is_exported_closure(value):
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__name__}",)
        return NotImplemented


def _is_exported_closure(function: FunctionType) -> bool:
    exported = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return exported is function and "<locals>" in function.__qualname__


def _may_overlap(tensors: Sequence[Tensor]) -> bool:
    """A worker gives each its own memory. That makes no difference to weights that only lie in one buffer."""
    by_storage: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(storage_id(tensor), []).append(tensor)
    for sharing in (each for each in by_storage.values() if len(each) > 1):
        bounds = [(each.storage_offset() * each.itemsize, span(each) * each.itemsize) for each in sharing]
        if not all(type(number) is int for pair in bounds for number in pair):
            return True
        if any(start + size > later for (start, size), (later, _) in pairwise(sorted(bounds))):
            return True
    return False


def _referred(value: Any) -> Any:
    return _Reference(value.name) if isinstance(value, fx.Node) else value


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _size(value: Any, hints: dict[Any, int]) -> Any:
    if type(value) is int:
        return value
    if not isinstance(value, torch.SymInt):
        raise NotImplementedError(f"the graph takes a {type(value).__name__}")
    node: Any = value.node
    for symbol in node.expr.free_symbols:
        hints[symbol] = int(node.shape_env.size_hint(symbol))
    return node.expr if node.expr.free_symbols else int(node.expr)


def _value(size: Any, sizes: dict[Any, torch.SymInt]) -> Any:
    return size if type(size) is int else aot_cache.evaluate(size, sizes)
