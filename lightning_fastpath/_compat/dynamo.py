"""Dynamo and AOTAutograd. They are imported on first use, which takes seconds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import FrameSummary
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx._lazy_graph_module import _LazyGraphModule

ENTER_AUTOCAST, EXIT_AUTOCAST = _enter_autocast, _exit_autocast  # the targets of their nodes in a traced graph
SET_GRAD_ENABLED = torch._C._set_grad_enabled  # the same for `no_grad` and its like
GRAPH_BREAK_LOGGER = "torch._dynamo.exc"  # it warns, with a traceback, where a backend asks for a break
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"

generate_forward = _LazyGraphModule.force_recompile  # until then, a traced graph's `forward` follows its later edits
detect_fake_mode = torch._guards.detect_fake_mode


def patches(dynamo: dict[str, Any], aot_autograd: dict[str, Any]) -> list[AbstractContextManager[Any]]:
    """Making them is slow, and they can be entered again and again."""
    import torch._functorch.config

    return [
        torch._dynamo.config.patch(**dynamo),
        torch._functorch.config.patch(**aot_autograd),
        # Torch 2.11 cannot put `ignore_logging_functions` into its compile metrics, and logs a traceback for each try.
        patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None, create=True),
    ]


def logging_while_tracing(methods: set[Callable[..., Any]]) -> AbstractContextManager[Any]:
    """A call of one of these logger methods with constant arguments is made at each trace, and is no graph break."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    usual = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tracer: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        method: Any = getattr(logger.value, name, None)
        is_constant = all(each.is_python_constant() for each in (*args, *kwargs.values()))
        if not is_constant or getattr(method, "__func__", None) not in methods:
            return usual(logger, tracer, name, args, kwargs)
        keywords = {key: each.as_python_constant() for key, each in kwargs.items()}
        method(*(each.as_python_constant() for each in args), **keywords)
        return ConstantVariable.create(None)

    return patch.object(LoggingLoggerVariable, "call_method", call_method)


def without_timing_guards() -> AbstractContextManager[Any]:
    """For its own metrics Dynamo flushes the processor's caches after each trace, which is a tenth of a block's."""
    from torch._dynamo import guards

    return patch.object(guards, "profile_guard_manager", lambda *_: 0.0, create=True)


def retaining_once() -> AbstractContextManager[Any]:
    """Compiled code refuses ``retain_graph``, since it overwrites what it has saved. That harms only a second pass."""
    import torch._functorch.config

    return torch._functorch.config.patch(donated_buffer=False)


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """``torch.compile``, whose first use would stop all distributions in the process from checking their arguments."""
    validates = distributions_validate()
    try:
        return torch.compile(function, **options)
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def ignored_logging_functions() -> set[Callable[..., Any]]:
    return torch._dynamo.config.ignore_logging_functions


def stop_specializing_floats() -> None:
    """Until the patch that sets ``specialize_float`` is left."""
    torch._dynamo.config.specialize_float = False


def lookup_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def is_signal(error: Exception) -> bool:
    """Some exceptions of a backend only ask Dynamo to trace again, or to break the graph."""
    known = torch._dynamo.exc
    return isinstance(error, (known.RestartAnalysis, known.SkipFrame, *known.exceptions_allowed_to_be_fallback))


def graph_break(graph: fx.GraphModule) -> FrameSummary | None:
    """The line that Dynamo could not trace, if this graph ends at one. A disabled function does not count."""
    reason: Any = getattr(graph, "compile_subgraph_reason", None)
    is_break = reason is not None and reason.graph_break and "disable" not in reason.reason
    return reason.user_stack[-1] if is_break and reason.user_stack else None
