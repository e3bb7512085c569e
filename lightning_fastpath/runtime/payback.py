"""Whether the steps that are left repay a capture, a compile or the A/B test, and which compile goes first."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.metrics.timing import CallTime
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.policy import Stats

# A first tier's cost, in eager calls. Most of it is the host's work
PREPARATION_ON_HOST, PREPARATION_ON_DEVICE = 50, 10
# Shares of a call's time that are saved
GRAPHS_GAIN, REWRITES_GAIN, COMPILERS_GAIN = 0.6, 0.1, 0.25
COMPILERS_START_SECONDS = 8.0
PREPARATIONS_PER_COMPILE = 3  # the trainer's share of a compile, in first tiers
LIKELY_LOSS = 0.1  # of a step, that the A/B test could find
WEIGHING_STEPS = 4  # of the first tier, whose times show how busy the device is
STEPS_TO_GRAPHS = 40  # in which sizes that come back mostly get their first graph
CLEAR_GAIN = 4  # times a compile's cost
UNKNOWN = CallTime(0.0, 0.0)


@dataclass
class Forecast:
    """What is measured of one cache entry's call, with its backward pass."""

    stats: Stats
    eager: CallTime
    live_since: int | None = None  # the step in which its first tier was prepared
    preparation_seconds: float = 0.0
    later_seconds: float = 0.0  # for other sizes and branches, which a second tier needs again
    worked_in: int = 0  # the last step that added to these
    direct: CallTime = UNKNOWN  # in its present tier
    graph_ms: float = 0.0

    def note_work(self, seconds: float) -> None:
        self.worked_in = self.stats.last_step
        if self.live_since is None:
            self.live_since, self.preparation_seconds = self.worked_in, seconds
        else:
            self.later_seconds += seconds

    @property
    def is_settled(self) -> bool:
        """Whether it has the graphs that it is going to have."""
        awaits_graphs = self.graph_ms > 0 and not self.stats.has_replayed
        return self.stats.last_step - self.worked_in >= (STEPS_TO_GRAPHS if awaits_graphs else WEIGHING_STEPS)

    @property
    def is_replayed(self) -> bool:
        return self.graph_ms > 0 and self.stats.has_replayed

    @property
    def call_ms(self) -> float:
        return (self.graph_ms if self.is_replayed else self.direct.total_ms) or self.eager.total_ms

    @property
    def calls_per_step(self) -> float:
        return self.stats.calls / (self.stats.last_step - self.stats.first_step + 1)

    @property
    def step_ms(self) -> float:
        return self.call_ms * self.calls_per_step

    @property
    def eager_step_ms(self) -> float:
        return self.eager.total_ms * self.calls_per_step

    @property
    def device_step_ms(self) -> float:
        """As far as it is known to keep the device busy."""
        call_ms = self.graph_ms or (0.0 if self.direct.waits_for_host else self.direct.total_ms)
        return call_ms * self.calls_per_step

    @property
    def compile_seconds(self) -> float:
        return COMPILERS_START_SECONDS + PREPARATIONS_PER_COMPILE * self.preparation_seconds + self.later_seconds


@dataclass(frozen=True)
class CachedTier:
    """A second tier that an earlier run has left in the cache."""

    loading_seconds: float
    first_tier_ms: float  # in a step


class Payback:
    """A run of unknown length repays everything."""

    def __init__(self, steps_left: Callable[[], int | None], step_ms: Callable[[], float | None]) -> None:
        """``step_ms`` is that of a step without one-off work, if there has been one."""
        self.forecasts: list[Forecast] = []
        self._steps_left, self._step_ms = steps_left, step_ms

    def why_not_prepare(self, forecast: Forecast) -> Reason | None:
        if (steps := self._steps_left()) is None:
            return None
        host, total = forecast.eager
        cost = (PREPARATION_ON_HOST * host + PREPARATION_ON_DEVICE * total) / 1e3
        share = GRAPHS_GAIN if forecast.eager.waits_for_host else REWRITES_GAIN
        gain = share * forecast.step_ms / 1e3 * steps
        return Code.CAPTURE_NOT_REPAID(host, total, Code.NOT_REPAID(cost, gain, steps)) if gain < cost else None

    def can_weigh_compile(self, forecast: Forecast) -> bool:
        """Graphs that are still to come leave a compile less to gain, and add to its cost."""
        if forecast.live_since is None or forecast.stats.last_step - forecast.live_since < WEIGHING_STEPS:
            return False
        if forecast.is_settled or (steps := self._steps_left()) is None:
            return True
        return COMPILERS_GAIN * forecast.device_step_ms / 1e3 * steps >= CLEAR_GAIN * forecast.compile_seconds

    def why_not_compile(self, forecast: Forecast) -> Reason | None:
        """Faster kernels in a graph shorten the step only as far as the device is its limit."""
        if (steps := self._steps_left()) is None:
            return None
        step_ms = self._step_ms() if forecast.is_replayed else None
        busy = min(sum(each.step_ms for each in self._in_use()) / step_ms, 1.0) if step_ms else 1.0
        cost, gain = forecast.compile_seconds, COMPILERS_GAIN * busy * forecast.step_ms / 1e3 * steps
        reason = Code.NOT_REPAID(cost, gain, steps)
        return None if gain >= cost else Code.SMALL_SHARE(busy, reason) if busy < 1 else reason

    def repays_loading(self, tier: CachedTier) -> bool:
        steps = self._steps_left()
        return steps is None or COMPILERS_GAIN * tier.first_tier_ms / 1e3 * steps >= tier.loading_seconds

    def why_not_test(self, eager_steps: int) -> Reason | None:
        steps, forecasts = self._steps_left(), self._in_use()
        if steps is None or not forecasts:
            return None
        lost_ms = sum(each.eager_step_ms - each.step_ms for each in forecasts)
        step_ms = self._step_ms() or sum(each.step_ms for each in forecasts)
        recapturing = sum(each.later_seconds for each in forecasts if each.is_replayed)  # eager's turns evict graphs
        cost, gain = eager_steps * lost_ms / 1e3 + recapturing, LIKELY_LOSS * step_ms / 1e3 * steps
        return Code.TEST_NOT_REPAID(eager_steps, cost, steps) if gain < cost else None

    def _in_use(self) -> list[Forecast]:
        step = max((each.stats.last_step for each in self.forecasts), default=0)
        return [each for each in self.forecasts if each.stats.runs and not policy.is_idle(each.stats, step)]


class CompileTurns:
    """In each step the trainer does a share of one compile: of that which gains most for its cost."""

    def __init__(self) -> None:
        self._taken_in = 0
        self._waiting: dict[int, tuple[float, int]] = {}  # by a forecast's id: its rank, and when it last asked

    def enlist(self, forecast: Forecast, step: int) -> None:
        self._waiting[id(forecast)] = forecast.step_ms / forecast.compile_seconds, step

    def take(self, forecast: Forecast, step: int) -> bool:
        """A better one that has asked in the last step may yet ask in this one."""
        self.enlist(forecast, step)
        best = max(rank for rank, asked in self._waiting.values() if asked >= step - 1)
        if self._taken_in == step or self._waiting[id(forecast)][0] < best:
            return False
        self._taken_in = step
        return True
