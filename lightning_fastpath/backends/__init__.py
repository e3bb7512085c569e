"""Compilers. A backend is a function from the user's ``backend_options`` to a torch.compile backend."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_fastpath._compat.dynamo import lookup_backend
from lightning_fastpath.backends import inductor, registered, thunder
from lightning_fastpath.config import Backend
from lightning_fastpath.errors import ConfigError, nearest

GraphCompiler = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

NO_COMPILER = "eager"
BACKENDS: dict[str, Callable[[Mapping[str, Any]], GraphCompiler]] = {
    "inductor": inductor.create,
    "thunder": thunder.create,
}


def backend_name(backend: Backend) -> str:
    if isinstance(backend, str):
        return "inductor" if backend == "auto" else backend
    return getattr(backend, "__name__", type(backend).__name__)


def create_compiler(backend: Backend, options: Mapping[str, Any]) -> GraphCompiler | None:
    if not isinstance(backend, str):
        return registered.create(backend, options)
    name = backend_name(backend)
    if name == NO_COMPILER:
        if options:
            raise ConfigError('`backend="eager"` means no compiler, so it takes no `backend_options`.')
        return None
    if name in BACKENDS:
        return BACKENDS[name](options)
    known = torch.compiler.list_backends(exclude_tags=())
    if name not in known:
        raise ConfigError(f"`backend` cannot be {name!r}. {nearest(name, dict.fromkeys(['auto', *BACKENDS, *known]))}")
    return registered.create(lookup_backend(name), options)
