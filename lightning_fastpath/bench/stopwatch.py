"""Runs a real ``fit`` a round at a time. Between rounds the Trainer waits inside this callback."""

import math
import statistics
from collections.abc import Callable, Generator
from dataclasses import asdict
from typing import Any

import torch

from lightning_fastpath.bench import profile
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.integrations.lightning.namespaces import Callback
from lightning_fastpath.metrics.batches import load_of
from lightning_fastpath.metrics.environment import environment
from lightning_fastpath.metrics.timing import peak_memory_gib, synchronized_time

_STEPS_WITH_EARLY_AUDITS = 96  # 64 calls from graphs, and the A/B test's eager turns. Later audits are timed
_MIN_WARM_UP_STEPS, _MAX_WARM_UP_STEPS = 5, 300
_STEPS_BEFORE_AB_TEST = 4
_PROBE_STEPS = 3
_ROUND_MS = 250
_NOTABLE_WAIT = 0.05  # of a step
_PROFILED_STEPS = 3

Answer = dict[str, Any]
Script = Generator[None, Any, Answer]  # each `yield` is one training step, and gives its batch


class Stopwatch(Callback):
    """``exchange`` hands over an answer, and waits for the next request."""

    def __init__(self, exchange: Callable[[Answer], str], round_steps: int | None) -> None:
        self.is_done = False
        self.round_steps = round_steps or 0  # 0 is as many as fill a round
        self.profiled_steps = _PROFILED_STEPS  # at most
        self.warm_up_steps = 0  # at least so many, and their losses are kept
        self.spare_steps = _MAX_WARM_UP_STEPS  # that the plugin may take beyond those
        self.compiling_steps = _STEPS_BEFORE_AB_TEST  # that the plugin may take beside other processes
        self.is_compiling: Callable[[Any], bool] = lambda plugin: False  # in workers, for more such steps
        self.before_round: Callable[[], None] = lambda: None
        self._exchange, self._compiles_first = exchange, False
        self._plugin: Any = None
        self._losses: list[torch.Tensor] = []
        self._clock: profile.PhaseClock | None = None
        self._epoch_is_new = False

    def wait_for_start(self) -> None:
        self._compiles_first = self._exchange({}) == "compile"

    def plugin_report(self) -> dict[str, Any] | None:
        return self._plugin and self._plugin.report().to_dict()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not by class, so that another release can be timed too. One that was given in `plugins` is here by now.
        plugins = (each for each in trainer.callbacks if hasattr(each, "warmed_up") and hasattr(each, "report"))
        self._plugin = next(plugins, None)
        self._device = trainer.strategy.root_device
        loader = trainer.train_dataloader
        self._queue = getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0)
        if not pl_module.automatic_optimization:  # another forward pass may follow an update
            for optimizer in trainer.optimizers:
                optimizer.register_step_post_hook(lambda *_: self._mark("optimizer"))
        self._script = self._serve()
        next(self._script)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._epoch_is_new:
            raise ConfigError("The loader ran out of batches. Return one that can be read again, such as a DataLoader.")
        self._epoch_is_new = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._mark(None if self._epoch_is_new else "data_wait")  # a short loader restarts more often than a real one
        self._epoch_is_new = False

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._mark("forward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._mark("backward")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._mark("optimizer")
        if len(self._losses) < self.warm_up_steps:
            self._losses.append(outputs["loss"].detach().clone())  # reading it now would disturb the A/B test
        try:
            self._script.send(batch)
        except StopIteration:
            self.is_done = trainer.should_stop = True

    def _mark(self, phase: str | None) -> None:
        if self._clock:
            self._clock.mark(phase)

    def _serve(self) -> Script:
        answer = yield from self._warm_up()
        while (request := self._exchange(answer)) != "finish":
            self.before_round()
            answer = yield from (self._round() if request == "round" else self._profile())
        return {}

    def _warm_up(self) -> Script:
        least, most = max(self.warm_up_steps, _MIN_WARM_UP_STEPS), self.warm_up_steps + self.spare_steps
        seconds, steps = 0.0, 0
        if self._compiles_first:  # beside other processes, which must not disturb the plugin's A/B test
            steps = self.compiling_steps if self._plugin else least
            started = synchronized_time(self._device)
            yield from _skip(steps)
            while self.is_compiling(self._plugin):
                yield
                steps += 1
            seconds = synchronized_time(self._device) - started
            self._exchange({})
        started = synchronized_time(self._device)
        while steps < least or (steps < most and not self._is_warm):
            yield
            steps += 1
        seconds += synchronized_time(self._device) - started
        memory = peak_memory_gib(self._device)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # what compiling has reserved is no part of a steady step
        if any(region["cuda_graph"] for region in (self.plugin_report() or {}).get("regions", ())):
            yield from _skip(_STEPS_WITH_EARLY_AUDITS - steps)
        yield from self._size_rounds()
        return {
            "warm_up_s": seconds,
            "is_warm": self._is_warm,
            "memory_gib": memory,
            "losses": [loss.item() for loss in self._losses],
            "environment": environment(self._device),
            "report": self.plugin_report(),
        }

    @property
    def _is_warm(self) -> bool:
        return self._plugin is None or self._plugin.warmed_up

    def _size_rounds(self) -> Generator[None, Any, None]:
        """While a Trainer waits, its loader's queue fills up. Timing those batches would hide a slow loader."""
        yield from _skip(2 * self._queue + 1)
        phases = (yield from self._timed(max(_PROBE_STEPS, self._queue)))["phases_ms"]
        step_ms = sum(phases.values())
        queue = self._queue if phases["data_wait"] > _NOTABLE_WAIT * step_ms else 0
        self._settling_steps = 2 * queue + 1
        burst = queue or 1  # workers deliver together, so only whole queues give a fair mean
        self.round_steps = self.round_steps or max(2, math.ceil(_ROUND_MS / step_ms / burst) * burst)

    def _round(self) -> Script:
        host_ms = profile.yardstick_ms()
        yield from _skip(self._settling_steps)
        profile.reset_peak_memory(self._device)
        timed = yield from self._timed(self.round_steps)
        memory = profile.recent_peak_memory_gib(self._device)
        return {**timed, "memory_gib": memory, "host_ms": (host_ms + profile.yardstick_ms()) / 2}

    def _timed(self, steps: int) -> Script:
        clock = self._clock = profile.PhaseClock(self._device)
        sizes = []
        for _ in range(steps):
            sizes.append(load_of((yield)).samples)
        self._clock = None
        spans = clock.spans_ms()
        phases = {phase: sum(spans[phase]) / steps for phase in ("forward", "backward", "optimizer")}
        phases["data_wait"] = statistics.fmean(spans["data_wait"] or [0.0])
        return {"phases_ms": phases, "samples": None if None in sizes else statistics.fmean(n or 0 for n in sizes)}

    def _profile(self) -> Script:
        yield from _skip(self._settling_steps)
        profiles = []
        # Other programs disturb a CPU's operators, but not a GPU's kernels, whose profiler dislikes being restarted.
        for _ in range(1 if self._device.type == "cuda" else 3):
            steps = min(self.round_steps, self.profiled_steps)
            synchronized_time(self._device)
            with profile.profiler(self._device) as profiler:
                yield from _skip(steps)
                synchronized_time(self._device)
            profiles.append([asdict(kernel) for kernel in profile.kernel_times(profiler, self._device, steps)])
        return {"profiles": profiles}


def _skip(steps: int) -> Generator[None, Any, None]:
    for _ in range(steps):
        yield
