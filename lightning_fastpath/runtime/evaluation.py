"""Validation, test or prediction from graphs, which share no memory with training's."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from lightning_fastpath._compat.fsdp import is_sharded
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.config import Options
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.records import RegionRecord
from lightning_fastpath.report import Report
from lightning_fastpath.rewrites.batched_casts import BatchedCasts
from lightning_fastpath.runtime import background, payback, policy
from lightning_fastpath.runtime.context import PLAIN_GRAPHS, Context, RunInfo
from lightning_fastpath.runtime.ddp import StaticGraph
from lightning_fastpath.runtime.engine import Engine
from lightning_fastpath.runtime.tuning import TuningPolicy


def can_have_graphs(model: nn.Module, options: Options, device: torch.device) -> bool:
    is_wanted = any(each.cuda_graphs is not False for each in options.region_options)
    return is_wanted and not (graphs.why_no_graphs(device.type) or is_sharded(model))


def may_compile(options: Options, batches: float, device: torch.device, local_ranks: int) -> bool:
    """For a pass of its own. Unlike training, it waits for the compiler only when it is told to."""
    if not policy.BATCHES_TO_COMPILE <= batches < math.inf:
        return False
    wanting = [each for each in options.region_options if backend_name(each.backend) != NO_COMPILER]
    have_workers = options.plan is None and all(background.has_workers(each, device, local_ranks) for each in wanting)
    return bool(wanting) and (options.wait_for_compiler or have_workers)


class Evaluation:
    """All passes of one phase. The report has its fallbacks, and no warning: they cost nothing against eager."""

    def __init__(self, phase: str, model: nn.Module, options: Options, context: Context) -> None:
        self._context, self._engine = context, Engine(model, _with(options, strict=False), context)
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
        if policy.reviews_plain_graphs(self._fast_steps) and not self._engine.compiles():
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
        self._engine.close()

    def _without_gain(self) -> Iterator[tuple[str, Reason]]:
        """No A/B test is run, so it goes by the calls that were timed when each entry was prepared."""
        forecasts = self._engine.forecasts()
        for row in self._engine.report().regions:
            own = forecasts.get(row.path, [])
            eager_ms = sum(each.eager_step_ms for each in own)
            graph_ms = sum(each.device_step_ms for each in own)
            is_seldom_replayed = not policy.is_mostly_replayed(row.fast_calls, row.graph_replays)
            if own and all(each.graph_ms for each in own) and not policy.graph_gains(eager_ms, graph_ms):
                yield row.path, Code.GRAPH_NO_FASTER(graph_ms, eager_ms)
            elif is_seldom_replayed and self._fast_steps >= policy.STEPS_TO_RECUR:
                direct_ms = sum((each.direct.total_ms or math.inf) * each.calls_per_step for each in own)
                if not (row.compiled_blocks and policy.graph_gains(eager_ms, direct_ms)):
                    yield row.path, Code.SELDOM_REPLAYED()


class PlainEvaluation(Evaluation):
    """It replays eager's own kernels."""

    def __init__(
        self, phase: str, model: nn.Module, options: Options, device: torch.device, static_graph: StaticGraph
    ) -> None:
        context = Context(device, TuningPolicy(), PLAIN_GRAPHS, rewrites=[BatchedCasts()])
        context.static_graph = static_graph
        super().__init__(phase, model, _with(options, backend=NO_COMPILER, backend_options={}), context)


class LongEvaluation(Evaluation):
    """One pass with no training beside it. It has training's rewrites, and its second tier if that is repaid."""

    def __init__(
        self,
        phase: str,
        model: nn.Module,
        options: Options,
        device: torch.device,
        local_ranks: int,
        say: Callable[[str], None],
    ) -> None:
        self._batches, self._starts = 0, deque[float](maxlen=payback.WEIGHING_STEPS)
        waits = options.wait_for_compiler
        run = RunInfo(waits, self._steps_left, self._step_ms, local_ranks, say, warns_of_fallbacks=False)
        super().__init__(phase, model, options, Context(device, TuningPolicy(), run))

    def begin(self, batches: float, has_room: bool) -> None:
        self._batches = int(batches)
        super().begin(batches, has_room)

    def step(self) -> AbstractContextManager[None]:
        self._starts.append(time.perf_counter())
        return super().step()

    def _steps_left(self) -> int:
        return self._batches - self._steps

    def _step_ms(self) -> float | None:
        """With the wait for the loader, which no compiler shortens."""
        return min(((end - start) * 1e3 for start, end in pairwise(self._starts)), default=None)


def _with(options: Options, **changes: Any) -> Options:
    """Changed for every region."""
    rules = options.regions and tuple(
        replace(rule, options=replace(rule.options, **changes)) for rule in options.regions
    )
    return replace(options, defaults=replace(options.defaults, **changes), regions=rules)
