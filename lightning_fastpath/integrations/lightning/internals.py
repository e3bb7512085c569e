"""Every private name of Lightning that the package uses, but the entry point's one. Checked against 2.4 to 2.6."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch
from torchmetrics import Metric

from lightning_fastpath._compat.fsdp import has_flat_parameters
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.integrations.lightning.discovery import ensure_entry_point
from lightning_fastpath.integrations.lightning.namespaces import NAMESPACES, SUPPORTED, sync_batchnorm_class

ensure_entry_point()

_NEEDED_DURING_A_FIT = (
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._on_before_fetch",
    "fit_loop.epoch_loop._results",
    "precision_plugin._clip_gradients",
    "_results",
)
_SIGNATURE_CHECK = "is_param_in_hook_signature"


class PluginStandIn:
    """Passes as a layer sync until the Trainer is built, and is then moved to its callbacks."""


class StrategyStandIn:
    """Passes as a strategy until the Trainer is built, and then becomes the one that Lightning would have chosen."""

    def __init__(self, fastpath: Any) -> None:
        self.fastpath = fastpath
        # On the instance, so that they are gone once it is a real strategy.
        self._accelerator = self._precision_plugin = self._checkpoint_io = None
        vars(self).update(launcher=None, _configure_launcher=lambda: None)


def adopt_trainer_under_construction() -> None:
    """Called from inside ``Trainer.__init__``, the only place that still knows the user's ``sync_batchnorm``."""
    frame = inspect.currentframe()
    # Not by the code of `Trainer.__init__`, which a library may have replaced with a wrapper.
    homes = {f"{namespace.__name__}.trainer.trainer": namespace for namespace in NAMESPACES}
    while frame is not None and not (frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") in homes):
        frame = frame.f_back
    if frame is None:
        return
    trainer, namespace = frame.f_locals["self"], homes[frame.f_globals["__name__"]]
    connector = trainer._accelerator_connector
    plugins = []
    if isinstance(connector._layer_sync, PluginStandIn):
        plugins.append(connector._layer_sync)
        connector._layer_sync = sync_batchnorm_class(namespace)() if frame.f_locals["sync_batchnorm"] else None
        if hasattr(connector.strategy, "_layer_sync"):
            connector.strategy._layer_sync = connector._layer_sync
    if isinstance(connector.strategy, StrategyStandIn):
        plugins.append(connector.strategy.fastpath)
        if not isinstance(connector.strategy, _real_strategies(namespace)):
            _become_default_strategy(connector)
    given = [callback for callback in trainer.callbacks if isinstance(callback, PluginStandIn)]
    if len(set(map(id, plugins + given))) > 1:
        raise ConfigError("This Trainer has two FastPaths. Keep one, in `plugins`, `callbacks` or `strategy`.")
    if plugins and not given:
        add_callback(trainer._callback_connector, plugins[0])


def _real_strategies(namespace: ModuleType) -> tuple[type, ...]:
    return namespace.strategies.SingleDeviceStrategy, namespace.strategies.ParallelStrategy


def _become_default_strategy(connector: Any) -> None:
    stand_in = connector.strategy
    connector._strategy_flag = connector._choose_strategy()
    connector._init_strategy()
    classes: list[type] = [type(connector.strategy), type(stand_in)]
    stand_in.__class__ = _combined(*classes)
    stand_in.__dict__ = {**vars(connector.strategy), "fastpath": stand_in.fastpath}
    connector.strategy = stand_in
    connector._lazy_init_strategy()


@cache
def _combined(strategy: type, shell: type) -> type:
    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new_combined, (strategy, shell), vars(self)

    return type(shell.__name__, (shell, strategy), {"__reduce_ex__": reduce, "__module__": shell.__module__})


def _new_combined(strategy: type, shell: type) -> Any:
    return object.__new__(_combined(strategy, shell))


def add_callback(connector: Any, callback: Any) -> None:
    """A factory's result would be appended to the user's own list, and leak into the next Trainer that gets it."""

    def reorder(callbacks: list[Any]) -> list[Any]:
        del connector._reorder_callbacks
        return connector._reorder_callbacks([*callbacks, callback])

    connector._reorder_callbacks = reorder


def has_plugin(connector: Any) -> bool:
    """Of a Trainer under construction, once ``adopt_trainer_under_construction`` has run."""
    is_adopted = "_reorder_callbacks" in vars(connector)
    return is_adopted or any(isinstance(each, PluginStandIn) for each in connector.trainer.callbacks)


def config_has_key(module: Any) -> bool:
    """As a NeMo model's has after ``++model.fastpath``."""
    return isinstance(config := getattr(module, "cfg", None), Mapping) and "fastpath" in config


def leave_fabric(fabric: Any, plugin: Any) -> None:
    """All but one hook. It is a new list, since Fabric is going through the old one."""
    only_setup = SimpleNamespace(on_after_setup=plugin.on_after_setup)
    fabric._callbacks = [only_setup if each is plugin else each for each in fabric._callbacks]


def first_missing(trainer: Any) -> str | None:
    for name in _NEEDED_DURING_A_FIT:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            return f"Trainer.{name}"
    return None


def unsupported_engine(trainer: Any) -> Reason | None:
    """Why the model's parameters cannot be handled, if they cannot."""
    strategy = trainer.strategy
    if getattr(trainer.lightning_module, "_compiler_ctx", None):
        return Code.MODULE_COMPILED()
    config = getattr(trainer.lightning_module, "cfg", None)
    if isinstance(config, Mapping) and isinstance(step := config.get("capture_cudagraph_iters"), int) and step >= 0:
        return Code.NEMO_CAPTURES()
    for kinds in (namespace.strategies for namespace in SUPPORTED):
        if isinstance(strategy, kinds.FSDPStrategy):
            return Code.FLAT_PARAMETERS() if has_flat_parameters(strategy.model) else None
        known = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy | kinds.ModelParallelStrategy)
        if known and not isinstance(strategy, kinds.DeepSpeedStrategy):
            return None
    return Code.UNSUPPORTED_STRATEGY(type(strategy).__name__)


def has_stock_precision(trainer: Any) -> bool:
    stock = (kind for each in SUPPORTED for kind in (each.plugins.Precision, each.plugins.MixedPrecision))
    return type(trainer.precision_plugin) in stock


def clipping_interceptor(precision_plugin: Any, handler: Callable[..., None]) -> Interceptor:
    """For the last thing before every update: (module, optimizer, limit, gradient_clip_algorithm)."""
    return Interceptor(precision_plugin, "_clip_gradients", handler)


def logging_step(trainer: Any) -> int:
    """The step under which Lightning logs this batch. ``global_step`` is ahead, and doubles with two optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def training_results(trainer: Any) -> Mapping[str, Any]:
    """What ``self.log`` keeps for each name."""
    return cast("Mapping[str, Any]", trainer.fit_loop.epoch_loop._results)


def active_results(trainer: Any) -> Mapping[str, Any]:
    """Those of the loop that runs now."""
    return cast("Mapping[str, Any]", trainer._results or {})


def is_result_on(result: Any, device: object) -> bool:
    """Whether a move to that device would leave it as it is."""
    if not _is_state_on(result, device):
        return False
    if result.is_tensor:
        return True
    metric = vars(result).get("value")
    is_plain = isinstance(metric, Metric) and type(metric)._apply is Metric._apply and type(metric).to is Metric.to
    if not is_plain or metric._modules or metric._parameters or metric._buffers:
        return False
    dtype = torch.get_default_dtype()  # which a move records, in the releases that keep one
    return metric.device == device and getattr(metric, "_dtype", dtype) == dtype and _is_state_on(metric, device)


def _is_state_on(metric: Any, device: object) -> bool:
    """A move puts a new list in the place of one, so only tensors count."""
    cached = (each for each in (metric._forward_cache, metric._computed) if each is not None)
    held = (*cached, *metric._defaults.values(), *map(vars(metric).get, metric._defaults))
    return all(isinstance(each, torch.Tensor) and each.device == device for each in held)


def signature_checks() -> list[tuple[dict[str, Any], str]]:
    """The globals through which ``self.log`` and the loops inspect a step's signature in each batch."""
    paths = ("core.module", "loops.training_epoch_loop", "loops.evaluation_loop")
    modules = (sys.modules.get(f"{namespace.__name__}.{path}") for namespace in SUPPORTED for path in paths)
    return [(vars(module), _SIGNATURE_CHECK) for module in modules if hasattr(module, _SIGNATURE_CHECK)]


def prefixed(logger: Any, scalars: dict[str, float]) -> dict[str, float]:
    """Under the names that the logger's ``log_metrics`` would give them."""
    prefix = logger._prefix
    return {f"{prefix}{logger.LOGGER_JOIN_CHAR}{name}": value for name, value in scalars.items()} if prefix else scalars


def step_is_complete(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def data_parallel_size(trainer: Any) -> int:
    """The ranks that get batches of their own. Under tensor parallelism several share one."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("num_replicas") or trainer.world_size)


def calling_before_fetch(trainer: Any, notify: Callable[[], None]) -> AbstractContextManager[None]:
    """No hook lies before the data loader. The loop hands this method to its fetcher at the start of each epoch."""
    loop = trainer.fit_loop.epoch_loop
    original = loop._on_before_fetch

    def before_fetch() -> None:
        notify()
        original()

    return swapped([(vars(loop), "_on_before_fetch", before_fetch)])
