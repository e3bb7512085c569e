"""Validation, test or prediction from graphs of eager's own kernels, which share no memory with training's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from lightning_fastpath._compat.fsdp import is_sharded
from lightning_fastpath.backends import NO_COMPILER
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.records import RegionRecord
from lightning_fastpath.report import Report
from lightning_fastpath.rewrites.batched_casts import BatchedCasts
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.context import Context, Schedule
from lightning_fastpath.runtime.ddp import StaticGraph
from lightning_fastpath.runtime.engine import Engine
from lightning_fastpath.runtime.tuning import TuningPolicy


def can_have_graphs(model: nn.Module, options: Options, device: torch.device) -> bool:
    is_wanted = any(each.cuda_graphs is not False for each in options.region_options)
    return is_wanted and not (graphs.why_no_graphs(device.type) or is_sharded(model))


class Evaluation:
    """All passes of one phase. The report has its fallbacks, and no warning: they cost nothing against eager."""

    def __init__(
        self, phase: str, model: nn.Module, options: Options, device: torch.device, static_graph: StaticGraph
    ) -> None:
        self._context = Context(device, TuningPolicy(), Schedule.of_plain_graphs(), rewrites=[BatchedCasts()])
        self._context.static_graph = static_graph
        rules = options.regions and tuple(replace(rule, options=_plain(rule.options)) for rule in options.regions)
        self._engine = Engine(model, replace(options, defaults=_plain(options.defaults), regions=rules), self._context)
        self._phase, self._is_demanded = phase, any(each.cuda_graphs is True for each in options.region_options)
        self._steps = self._fast_steps = 0
        self._why_eager: Reason | None = None

    def begin(self, batches: float, has_room: bool) -> None:
        is_repaid = self._is_demanded or policy.evaluation_repays(self._steps, batches)
        self._why_eager = None if is_repaid else Code.FEW_BATCHES(self._steps + batches, batches)
        self._why_eager = self._why_eager if has_room else Code.NO_ROOM_TO_EVALUATE()
        self._context.audits.epoch_begins()

    def step(self) -> AbstractContextManager[None]:
        self._steps += 1
        if self._why_eager:
            return nullcontext()
        self._fast_steps += 1
        if policy.reviews_plain_graphs(self._fast_steps):
            self._engine.drop(dict(self._without_gain()))
        return self._engine.step()

    def end(self) -> None:
        """Its memory goes back to training, and the next pass captures again."""
        self._context.memory.evict()

    def records(self) -> tuple[RegionRecord, ...]:
        report = self._engine.report() if self._fast_steps else Report()
        why = {each.path: each.reason for each in report.skipped if each.what == "cuda_graphs"}
        rows = tuple(replace(row, reason=row.reason or why.get(row.path)) for row in report.regions)
        if self._why_eager and self._steps:
            rows += (RegionRecord("", NO_COMPILER, "fallback", reason=str(self._why_eager)),)
        return tuple(replace(row, phase=self._phase) for row in rows)

    def close(self) -> None:
        self._context.memory.destroy()

    def _without_gain(self) -> Iterator[tuple[str, Reason]]:
        """No A/B test is run, so it goes by the calls that were timed when each entry was prepared."""
        for path, forecasts in self._engine.forecasts().items():
            eager_ms = sum(each.eager_step_ms for each in forecasts)
            graph_ms = sum(each.device_step_ms for each in forecasts)
            if all(each.graph_ms for each in forecasts) and forecasts and not policy.graph_gains(eager_ms, graph_ms):
                yield path, Code.GRAPH_NO_FASTER(graph_ms, eager_ms)
        for row in self._engine.report().regions if self._fast_steps >= policy.STEPS_TO_RECUR else ():
            if not policy.is_mostly_replayed(row.fast_calls, row.graph_replays):
                yield row.path, Code.SELDOM_REPLAYED()


def _plain(options: RegionOptions) -> RegionOptions:
    return replace(options, backend=NO_COMPILER, backend_options={}, strict=False)
