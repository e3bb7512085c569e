"""Replays the ``forward`` of torchmetrics' metrics, which is dozens of tiny kernels and as many assignments.

Each is a region of eager's own kernels, whose states are inputs and outputs. One that does not gain is left to eager.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat import torchmetrics
from lightning_fastpath.backends import NO_COMPILER
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.patching import Interceptor, is_direct_call, swapped
from lightning_fastpath.core.stores import Attribute
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.partition.paths import Paths, parents
from lightning_fastpath.partition.regions import RegionSpec
from lightning_fastpath.records import RewriteRecord
from lightning_fastpath.runtime import policy, reporting
from lightning_fastpath.runtime.context import PLAIN_GRAPHS, Context
from lightning_fastpath.runtime.region import Region
from lightning_fastpath.runtime.tuning import TuningPolicy


def find_metrics(model: nn.Module, options: Options, device: torch.device) -> dict[str, nn.Module]:
    """By their paths. A user who names the regions gets no others."""
    if options.regions is not None or options.defaults.cuda_graphs is False or graphs.why_no_graphs(device.type):
        return {}
    paths = Paths(model)
    excluded = {call.module_path for pattern in options.exclude for call in paths.resolve(pattern, "exclude")}
    found = (path for path in paths.first_path.values() if torchmetrics.is_additive(paths.modules[path]))
    return {path: paths.modules[path] for path in found if excluded.isdisjoint((path, *parents(path)))}


class MetricGraphs:
    """They share no memory with training's graphs, so preparing one evicts none of those."""

    def __init__(self, model: nn.Module, metrics: dict[str, nn.Module], device: torch.device) -> None:
        self._context = Context(device, TuningPolicy(), PLAIN_GRAPHS, rewrites=())
        # The same interceptors in each step, since a guard of the region around a metric may see them.
        self._interceptors: dict[Region, Interceptor] = {}
        for path, metric in metrics.items():
            spec = RegionSpec(Call(path), RegionOptions(backend=NO_COMPILER))
            region = Region(self._context, model, spec, _method(path, metric), None)
            self._interceptors[region] = Interceptor(metric, "forward", partial(self._call, region))
        self._steps, self._thread = 0, threading.get_ident()

    @property
    def has_regions(self) -> bool:
        return bool(self._interceptors)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._steps, self._thread = self._steps + 1, threading.get_ident()
        if policy.reviews_plain_graphs(self._steps):
            for region in [each for each in self._interceptors if not _gains(each)]:
                logger.debug("%s: the metric is left to eager", region.path)
                self._interceptors.pop(region).retire()
        self._context.memory.step_begins()
        self._context.audits.step_begins(self._steps, is_training=True)
        unpatched = (each for region, each in self._interceptors.items() if "forward" not in vars(region.method.module))
        with swapped([each.placed() for each in unpatched]):
            yield

    def rewrites(self) -> list[RewriteRecord]:
        count = sum(region.log.graph_replays > 0 for region in self._interceptors)
        return [RewriteRecord("metric_graphs", count)] if count else []

    def close(self) -> None:
        while self._interceptors:
            self._interceptors.popitem()[1].retire()
        self._context.memory.destroy()

    def _call(self, region: Region, /, *args: Any, **kwargs: Any) -> Any:
        metric = region.method.module
        if not self._takes(region, *args, *kwargs.values()):
            return type(metric).forward(metric, *args, **kwargs)
        with swapped([self._interceptors[region].lifted()]), torchmetrics.as_first_call(metric):
            return region.call(self._steps, args, kwargs)

    def _takes(self, region: Region, *arguments: object) -> bool:
        if not is_direct_call(self._thread):
            return False
        elements = sum(each.numel() for each in arguments if isinstance(each, Tensor))
        if elements > policy.MAX_METRIC_ELEMENTS or not torchmetrics.is_additive(region.method.module):
            return False
        # A value that could be differentiated would hold its graph's memory until the next call.
        return not any(any(each.spec.differentiable_outputs) for each in region.cache.entries) and region.accepts_call()


def _method(path: str, metric: nn.Module) -> Method:
    is_read = dict.fromkeys(torchmetrics.state_names(metric), True) | dict.fromkeys(torchmetrics.RESULTS, False)
    stores = (Attribute(f"{path}.{name}", flag, (vars(metric), name)) for name, flag in is_read.items())
    return Method(metric, "forward", stores=tuple(stores))


def _gains(region: Region) -> bool:
    """Also one that is never called, or whose sizes vary, gains nothing."""
    entry, log = reporting.main_entry(region), region.log
    if entry is None or entry.forecast is None or not log.graph_replays or region.has_dynamic_entry:
        return False
    is_faster = policy.graph_gains(entry.forecast.eager.total_ms, entry.forecast.graph_ms)
    return is_faster and policy.is_mostly_replayed(log.fast_calls, log.graph_replays)
