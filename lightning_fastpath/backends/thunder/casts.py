"""Writes autocast's casts into a graph, because Thunder's own rules for them are not torch's.

Each call is run on fake tensors with autocast. Casts of its inputs are accepted only if, without autocast, they make
it run the same operators with results of the same dtypes.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from lightning_fastpath._compat import dynamo
from lightning_fastpath._compat.dispatch import TO_COPY, HigherOrderOperator
from lightning_fastpath._compat.tensors import version
from lightning_fastpath.backends.traced import activation_checkpoint, runnable
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.observer import ObserverMode, tensors_in
from lightning_fastpath.core.precision import autocast

VALUE = "example_value"
OPERATORS = "operators"  # the ATen operators that a node runs
WRITES = "writes"  # the tensors that it changes in place
Autocasts = dict[str, torch.dtype | None]  # by device type


class UnderAutocast:
    """In a graph, it stands for a call that casts somewhere inside itself, as an activation checkpoint does."""

    def __init__(self, function: Callable[..., Any], autocasts: Autocasts) -> None:
        self.__name__ = getattr(function, "__name__", str(function))
        self._function = function
        for device_type, dtype in autocasts.items():
            self._function = autocast(device_type, dtype)(self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _Recorder(ObserverMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[torch.dtype]]] = []

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if dtypes := [each.dtype for each in tensors_in(result)]:
            self.calls.append((op, dtypes))

    @property
    def without_casts(self) -> list[tuple[Any, list[torch.dtype]]]:
        return [call for call in self.calls if call[0] is not TO_COPY]


def function_of(node: fx.Node) -> Callable[..., Any]:
    if isinstance(name := node.target, str):

        def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(owner, name)(*args, **kwargs)

        method.__name__ = name
        return method
    return name


def write_out_casts(module: fx.GraphModule, autocasts: Autocasts) -> fx.GraphModule:
    """A copy that computes with autocast off what it did under ``autocasts``. Its calls are annotated."""
    module = runnable(module)
    graph = module.graph
    inputs = [node.meta.get(VALUE) for node in graph.find_nodes(op="placeholder")]
    if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in inputs):
        raise NotImplementedError("Thunder would compile again for each size, and this call's sizes keep changing")
    outer: dict[Any, Autocasts] = {}
    fakes: list[Any] = tensors_in(inputs)
    fake_mode: Any = fakes[0].fake_mode if fakes else dynamo.detect_fake_mode()
    with fake_mode, torch.set_grad_enabled(torch.is_grad_enabled()), _without_error_logs():
        for node in list(graph.nodes):
            if node.target is dynamo.ENTER_AUTOCAST:
                outer[node], autocasts = autocasts, {**autocasts, **_entered(*node.args, **node.kwargs)}
            elif node.target is dynamo.EXIT_AUTOCAST:
                autocasts = outer[node.args[0]]
            elif node.op in ("call_function", "call_method"):
                _write_out(node, {device: dtype for device, dtype in autocasts.items() if dtype})
    for target in (dynamo.EXIT_AUTOCAST, dynamo.ENTER_AUTOCAST):
        for node in graph.find_nodes(op="call_function", target=target):
            graph.erase_node(node)
    module.recompile()
    return module


@contextmanager
def _without_error_logs() -> Iterator[None]:
    """Fake tensors log a traceback for each call that is refused, and some here are expected to be."""
    logger = logging.getLogger(dynamo.FAKE_TENSOR_LOGGER)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _entered(device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> Autocasts:
    return {device_type: (dtype or torch.get_autocast_dtype(device_type)) if enabled else None}


def _write_out(node: fx.Node, autocasts: Autocasts) -> None:
    function = function_of(node)
    as_in_eager = UnderAutocast(function, autocasts)
    if isinstance(function, HigherOrderOperator) or function is activation_checkpoint:
        node.target = as_in_eager
        node.meta.update({OPERATORS: [], WRITES: []})
        return
    operands = tensors_in([each.meta.get(VALUE) for each in node.all_input_nodes])
    versions = list(map(version, operands))
    node.meta[VALUE], expected = _run(as_in_eager, node, {})
    node.meta[OPERATORS] = [op for op, _ in expected.calls]
    node.meta[WRITES] = [each for each, before in zip(operands, versions, strict=True) if version(each) != before]
    if not autocasts or _runs(function, node, {}, lambda run: run.calls == expected.calls):
        return
    for dtype in (*autocasts.values(), torch.float32):
        casts = {each: each.meta[VALUE].to(dtype) for each in node.all_input_nodes if _is_cast(each, autocasts, dtype)}
        if _runs(function, node, casts, lambda run: run.without_casts == expected.without_casts):
            for source, value in casts.items():
                with node.graph.inserting_before(node):
                    cast = node.graph.call_method("to", (source, dtype))
                cast.meta.update({VALUE: value, OPERATORS: [], WRITES: []})
                node.replace_input_with(source, cast)
            return
    node.op, node.target = "call_function", as_in_eager


def _is_cast(node: fx.Node, autocasts: Autocasts, dtype: torch.dtype | None) -> bool:
    value: Any = node.meta.get(VALUE)
    eligible = isinstance(value, Tensor) and value.is_floating_point() and value.device.type in autocasts
    return eligible and value.dtype not in (dtype, torch.float64)


def _run(function: Callable[..., Any], node: fx.Node, casts: dict[fx.Node, Tensor]) -> tuple[Any, _Recorder]:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: casts.get(each, each.meta.get(VALUE)))
    with _Recorder() as recorder:
        return function(*args, **kwargs), recorder


def _runs(function: Any, node: fx.Node, casts: dict[fx.Node, Tensor], is_right: Callable[[_Recorder], bool]) -> bool:
    with swallowing((RuntimeError, AssertionError), "a guess at the casts of autocast has mixed dtypes"):
        return is_right(_run(function, node, casts)[1])
    return False
