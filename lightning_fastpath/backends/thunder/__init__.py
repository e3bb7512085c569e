"""Thunder, behind Dynamo. It gets graphs in which autocast's casts are written out."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from lightning_fastpath.backends.thunder.importing import import_thunder
from lightning_fastpath.core.precision import autocast_dtype
from lightning_fastpath.errors import ConfigError, nearest


def create(options: Mapping[str, Any]) -> Callable[..., Any]:
    """``options`` are ``thunder.jit``'s. Our executor goes before the ``executors`` that they name."""
    import_thunder()
    from lightning_fastpath.backends.thunder.executor import EXECUTOR

    settings = dict(options)
    chosen = _executors(settings.pop("executors", None))
    return partial(_compile, {**settings, "executors": [EXECUTOR, *chosen]})


def _executors(named: Any) -> list[Any]:
    import thunder
    from thunder.executors.torch_compile import torch_compile_ex

    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    if named is None:
        return [known.get("nvfuser", torch_compile_ex)]
    names = [name.strip() for name in named.split(",")] if isinstance(named, str) else named
    for name in names:
        if isinstance(name, str) and name not in known:
            raise ConfigError(
                f"`backend_options` has the executor {name!r}, which Thunder lacks. {nearest(name, known)}"
            )
    return [known[name] if isinstance(name, str) else name for name in names]


def _compile(settings: dict[str, Any], graph: fx.GraphModule, example_inputs: list[Any]) -> Any:
    import thunder

    from lightning_fastpath.backends.thunder.casts import UnderAutocast, write_out_casts
    from lightning_fastpath.backends.thunder.pieces import in_pieces

    # After a graph break, autocast is already on where the graph is called.
    around = {device_type: dtype for device_type in ("cpu", "cuda") if (dtype := autocast_dtype(device_type))}
    off = dict.fromkeys(around)
    explicit = UnderAutocast(write_out_casts, off)(graph, around)
    compiled = UnderAutocast(in_pieces, off)(explicit, partial(thunder.jit, **settings))
    return replace(compiled, run=UnderAutocast(compiled.run, off))
