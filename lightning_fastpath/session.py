"""FastPath for one model and one run, in any training loop."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_fastpath.config import Options
from lightning_fastpath.core.allocation import make_workspaces
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.refusal import refuse
from lightning_fastpath.metrics.summary import RegionTimes, causes_in, summarize_run
from lightning_fastpath.metrics.timing import StepClock, StepTime
from lightning_fastpath.optim.fused import FusedOptimizer
from lightning_fastpath.optim.optimizers import Optimizers
from lightning_fastpath.report import Report
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.context import Context, RunInfo
from lightning_fastpath.runtime.engine import Engine
from lightning_fastpath.runtime.evaluation import PlainEvaluation, can_have_graphs
from lightning_fastpath.runtime.metric_graphs import MetricGraphs, find_metrics
from lightning_fastpath.runtime.options import check_model
from lightning_fastpath.tune import check_files, create_policy
from lightning_fastpath.tune.ab_test import ABTest, StepFacts
from lightning_fastpath.tune.parts import Parts


class Phase(Enum):
    TRAIN = "train"
    VALIDATE = "validate"
    TEST = "test"
    PREDICT = "predict"


@dataclass(frozen=True)
class Loop:
    """What the loop that drives a session is like."""

    clock: StepClock  # which the loop marks
    ranks: int = 1
    local_ranks: int = 1
    entry_points: Sequence[str] = ()  # methods of the model that are regions in themselves
    plan_folder: Path | None = None  # where a search may save its plan. None on the ranks that save nothing
    closes: bool = True  # it calls `close`, so a thread count that is tuned can be put back
    obstacle: Reason | None = None  # why the model and its optimizers have to stay untouched
    steps_left: Callable[[], int | None] = lambda: None  # calls of `Session.step` in training
    say: Callable[[str], None] | None = None  # to the user, from any thread
    why_untimed: Reason | None = None  # why there is to be no A/B test
    is_disturbed: Callable[[], bool] = lambda: False  # so that the A/B test has to wait


def check(model: nn.Module, options: Options, device: torch.device) -> None:
    """Raise ConfigError for what a session could not honour, before any work is done."""
    check_model(model, options, device)
    check_files(options, device.type)


class Session:
    """Wrap each step in ``step``, and hand over each optimizer. Call ``step_ended`` after the clock's mark."""

    def __init__(self, model: nn.Module, options: Options, device: torch.device, loop: Loop) -> None:
        if loop.obstacle:
            refuse(loop.obstacle, options.is_strict)
        elif device.type == "cuda":
            make_workspaces(device)
        self.steps: Counter[Phase] = Counter()
        self._loop, self._phase = loop, Phase.TRAIN
        self._tuning = create_policy(model, options, device, loop.plan_folder, sets_threads=loop.closes)
        # A search times compiled code, and a plan is to give the same steps in each run.
        waits = options.wait_for_compiler or options.tune_seconds is not None or options.plan is not None
        run = RunInfo(waits, loop.steps_left, self._step_ms, loop.local_ranks, loop.say)
        self._context = Context(device, self._tuning, run)
        self._training = Engine(model, options, self._context, loop.entry_points)
        self._model, self._options = model, options
        self._evaluations: dict[Phase, PlainEvaluation] = {}
        self._metrics: MetricGraphs | None = None
        self._optimizers = Optimizers(False if loop.obstacle else options.optimizer, loop.ranks)
        parts = Parts(self._training, self._optimizers, self._context, loop.why_untimed)
        self._ab_test = ABTest(parts, 1 if loop.why_untimed else loop.ranks, partial(loop.clock.collect, wait=True))
        loop.clock.subscribe(self._ab_test.on_times)

    def step(self, phase: Phase = Phase.TRAIN) -> AbstractContextManager[None]:
        """Around the forward passes of one batch. The model is the user's own outside it."""
        if phase is not self._phase:
            self.begin(phase)
        self.steps[phase] += 1
        if phase is Phase.TRAIN:
            if self.steps[phase] == 1:
                self._optimizers.first_step_begins(self._context.device)
            if self._metrics and self._metrics.has_regions:
                return self._step_with(self._metrics)
            return nullcontext() if self._loop.obstacle else self._training.step()
        return self._evaluations[phase].step() if phase in self._evaluations else nullcontext()

    def begin(self, phase: Phase, batches: float = 0) -> None:
        """Before each pass of an evaluation. Without its length, that runs in eager."""
        if self._phase in self._evaluations:
            self._evaluations[self._phase].end()
        self._phase, context = phase, self._context
        if phase is Phase.TRAIN:
            return
        has_room = context.memory.make_room()
        is_new = phase not in self._evaluations and not self._loop.obstacle
        if is_new and can_have_graphs(self._model, self._options, context.device):
            self._evaluations[phase] = PlainEvaluation(
                phase.value, self._model, self._options, context.device, context.static_graph
            )
        if phase in self._evaluations:
            self._evaluations[phase].begin(batches, has_room)

    def note_batch(self, batch: object) -> None:
        """Before its step, and None after it. The report then knows what has come from the loader."""
        self._context.batch = batch

    def epoch_begins(self) -> None:
        """Schedules tend to change state here, so the graphs are audited."""
        self._context.audits.epoch_begins()

    def backward(self) -> AbstractContextManager[None]:
        """Around a backward pass. With one device for each process, autograd's device thread only costs time."""
        return torch.autograd.set_multithreading_enabled(False)

    def adopt(self, optimizer: Any) -> None:
        self._optimizers.adopt(optimizer, self._tuning.fuses_optimizer)

    def fused(self, optimizer: Any) -> FusedOptimizer | None:
        return self._optimizers.fused(optimizer)

    def step_ended(self, has_updated: bool = True) -> None:
        """It does nothing unless the clock has ended a step. ``has_updated``: an optimizer has stepped by now."""
        test = self._ab_test
        if self._loop.clock.ended_steps > test.steps:
            was_over = test.is_over
            is_warmed_up = test.is_over or bool(self._loop.obstacle) or (has_updated and self._training.warmed_up)
            is_compiling = is_warmed_up and not test.is_over and bool(self._training.compiles())
            shapes_vary = not test.is_over and self._training.shapes_vary
            work, audits = self._context.one_off_work, self._context.audits.audits
            is_warmed_up = is_warmed_up and (test.has_begun or not self._loop.is_disturbed())
            test.step_ended(StepFacts(work, is_warmed_up, shapes_vary, self._tuning.is_final, audits, is_compiling))
            if test.is_over and not was_over:
                self._replay_metrics()

    @property
    def warmed_up(self) -> bool:
        """Whether it has compiled, has been timed against eager, and runs its steady steps."""
        return self._ab_test.is_over

    @property
    def is_testing(self) -> bool:
        return self._ab_test.has_begun and not self._ab_test.is_over

    @property
    def progress(self) -> str | None:
        """While blocks are compiled in the background."""
        if not (compiles := self._training.compiles()):
            return None
        done, jobs = map(sum, zip(*(each.progress for each in compiles), strict=True))
        return f"tier 1, {done}/{jobs} blocks compiled" if jobs else "tier 1"

    def steady_steps(self) -> Sequence[StepTime]:
        return self._ab_test.timings().steps

    def report(self) -> Report:
        loop, test, device = self._loop, self._ab_test, self._context.device
        report = Report.of_nothing(loop.obstacle) if loop.obstacle else self._training.report()
        rewrites, skipped = self._optimizers.report()
        rewrites = [*rewrites, *(self._metrics.rewrites() if self._metrics else ())]
        report = replace(report, rewrites=(*report.rewrites, *rewrites), skipped=(*report.skipped, *skipped))
        report = replace(report, evaluation=tuple(row for each in self._evaluations.values() for row in each.records()))
        forecasts = list(chain(*self._training.forecasts().values()))
        parts = RegionTimes(sum(f.eager_step_ms for f in forecasts), sum(f.device_step_ms for f in forecasts))
        summary = summarize_run(test.timings(), report.regions, parts, device, loop.clock.paused_seconds)
        reasons = [test.why_untimed] if test.why_untimed and not summary.eager_step_ms else []
        reasons += [Code.VERDICT_REUSED()] if test.reused else []
        return replace(
            report,
            skipped=(*report.skipped, *(reason.decision("", "timing against eager") for reason in reasons)),
            causes=(*report.causes, *causes_in(summary, device, loop.local_ranks)),
            summary=summary,
        )

    def close(self) -> None:
        for evaluation in self._evaluations.values():
            evaluation.close()
        if self._metrics:
            self._metrics.close()
        self._context.batch = None
        self._training.close()
        self._context.static_graph.close()
        self._tuning.close()
        self._optimizers.close()

    def _replay_metrics(self) -> None:
        """After the A/B test, whose eager turns are to be the user's own steps."""
        device, steps_left = self._context.device, self._loop.steps_left()
        if self._loop.obstacle or (steps_left is not None and steps_left < policy.METRIC_STEPS):
            return
        found = find_metrics(self._model, self._options, device).items()
        if metrics := {path: each for path, each in found if not self._training.guards(each)}:
            self._metrics = MetricGraphs(self._model, metrics, device)

    @contextmanager
    def _step_with(self, metrics: MetricGraphs) -> Iterator[None]:
        with metrics.step(), self._training.step():
            yield

    def _step_ms(self) -> float | None:
        return self._ab_test.fastest_step_ms()
