"""The run time's decisions, as pure functions, with their thresholds. ``docs/limits.md`` lists the caps."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from lightning_fastpath.compile.spec import FULLGRAPH
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.runtime.states import Active, Disabled, EntryState, Invalidated, Probing

# Cache entries
RARE = 20  # a call seen in fewer than one of so many steps, such as a short last batch, stays eager
SIGHTINGS = 3  # where shapes keep changing, so many of one shape may be chance
COMMON = 6  # and code of its own pays only for a shape that comes in one of so many steps
DOMINANT = 2  # or so many, if it is replayed from a graph already
PROBING_STEPS = 3
TOLERATED_RECOMPUTES = 2
VERIFIED_SHAPES = 3  # of a dynamic entry
MAX_PREPARATIONS = 16

# Regions
MAX_ANALYZED_CALLS = 64
MAX_STATIC_ENTRIES = 8  # of one dynamic key: calls that differ only in shapes, numbers and module state
MAX_RECENT_ENTRIES = 3  # more new ones within RARE steps mean that they never settle
PATIENCE = 3  # steps that a region which has run fast may be obstructed for, before it is split
MAX_REPLACEMENTS = 8  # of the module at a region's path
MAX_STORE_EXTENSIONS = 4  # times that more of its state becomes outputs
MAX_WARM_UP_STEPS = 16

# CUDA graphs
MAX_PENDING_CALLS = 128  # of one entry, that wait for their backward pass
FIRST_CAPTURES = 8
CALLS_PER_EXTRA_CAPTURE = 50
MAX_SHAPES = 256
SHAPE_WINDOW, MIN_REPEATS = 16, 12  # graphs start when so many of the last calls had a shape that was seen before
MAX_PATHS = 4  # with a graph, for each shape
MAX_MISSES = 6  # of the last SHAPE_WINDOW calls, for which the host read values that no graph has
HEADROOM = 3  # the graphs' pool, the calls of new shapes beside it, and as much again

# Tiers
PREPARING_SECONDS = 2.0  # in one step, after which no other region gets its first tier
KERNEL_SECONDS = 4.0  # of a first tier's first run, after which it is verified in the next step
TRACING_SECONDS = 2.0  # in one step. The block that is being traced then is finished
MAX_TRACED_OPERATORS = 200  # of a region that could go by blocks. Dynamo takes about 15 ms for each
MAX_COMPILE_ROUNDS = 4  # by workers, for one entry

# Evaluation
EVALUATION_BATCHES = 100  # in all, which repay the verification
BATCHES_TO_COMPILE = 2000  # in a pass of its own. Fewer keep eager's bits
PASS_BATCHES = 8  # which repay a capture
STEPS_TO_RECUR = 256  # by then, sizes that come back have their graphs
CALL_MS = 0.2  # for a region's guards and its dispatch

# Metrics
METRIC_STEPS = 500  # that are left, which repay a metric's graph
MAX_METRIC_ELEMENTS = 1 << 20  # of a call's inputs, which its graph copies

# Audits
EARLY_CALLS = 64  # up to here, a call is audited if its number is a power of two
EARLY_BLIND_CALLS = 32  # and these all are, if it uses something that no guard can look into
AUDIT_SHARE = 0.01  # of the run's time
MIN_AUDIT_INTERVAL = 256  # in steps. It covers an audit's time on the device, which is not measured
AUDITED_EPOCHS = 32  # the starts of later ones are audited unless the epochs are very short

# Memory
OUTDATED_ENTRIES = 2  # that keep tensors which the model has let go of, in case it swaps them back


class Action(Enum):
    EAGER = auto()
    DELEGATE = auto()  # to the dynamic entry
    PROBE = auto()
    PREPARE = auto()
    ADD_GRAPH = auto()
    COMPILE = auto()  # the trainer's next share of it
    RUN = auto()
    DISABLE = auto()


@dataclass(slots=True)
class Stats:
    """What a cache entry has met so far. Only that entry writes to it."""

    first_step: int
    last_step: int
    steps: int = 1  # that had a call of it
    calls: int = 1
    used_outputs: tuple[bool, ...] | None = None  # those that get a gradient, once that is known
    preparations: int = 0
    verified_shapes: set[Hashable] = field(default_factory=set)
    obstructed: int = 0  # analyses in a row that met an obstacle
    runs: int = 0  # while active
    has_replayed: bool = False
    recomputes: int = 0  # backward passes that had to be recomputed in eager
    last_recompute: Reason | None = None


class CallFacts(NamedTuple):
    """What is known at the start of one call."""

    step: int
    backward_obstacle: Reason | None = None  # what the backward pass of the analysed call has shown
    met_unverified_path: bool = False  # in an earlier call
    has_unverified_shape: bool = False
    dynamic: EntryState | None = None  # of the entry that takes any shape, if one could serve this call
    compile_is_due: bool = False


def next_action(state: EntryState, stats: Stats, call: CallFacts) -> Action:
    if isinstance(state, Disabled):
        return Action.EAGER
    if call.backward_obstacle or (stats.recomputes > TOLERATED_RECOMPUTES and stats.recomputes * 4 > stats.runs):
        return Action.DISABLE
    if isinstance(state, Active):
        verifies_shape = call.has_unverified_shape and len(stats.verified_shapes) < VERIFIED_SHAPES
        is_due = (call.met_unverified_path or verifies_shape) and stats.preparations < MAX_PREPARATIONS
        return Action.PREPARE if is_due else Action.COMPILE if call.compile_is_due else Action.RUN
    if not _is_common(stats, call):
        return Action.EAGER if call.dynamic is None else Action.DELEGATE
    if stats.used_outputs is not None or isinstance(state, Invalidated):
        return Action.PREPARE
    return Action.PREPARE if isinstance(state, Probing) and stats.steps - state.since >= PROBING_STEPS else Action.PROBE


def _is_common(stats: Stats, call: CallFacts) -> bool:
    if call.dynamic is None:
        sightings, interval = 1, RARE
    else:
        has_graphs = isinstance(call.dynamic, Active) and call.dynamic.prepared.later_graphs is not None
        sightings, interval = SIGHTINGS, DOMINANT if has_graphs else COMMON
    return stats.steps > sightings and stats.steps * interval > call.step - stats.first_step


def action_instead(reason: Reason, stats: Stats) -> Action:
    """For a call that the runner has not run, or has undone."""
    if reason.code is Code.NEEDS_ANALYSIS:
        return Action.ADD_GRAPH
    is_due = reason.code is Code.UNVERIFIED_PATH and stats.preparations < MAX_PREPARATIONS
    return Action.PREPARE if is_due else Action.EAGER


def state_after(state: EntryState, reason: Reason) -> EntryState:
    """Once a runner has reported ``reason``."""
    if reason.code in (Code.NO_FREE_GRAPH, Code.OTHER_VALUES, Code.UNVERIFIED_PATH, Code.MISPLACED_NOISE):
        return state
    if isinstance(state, Active):
        if reason.code in (Code.LATER_CAPTURE_FAILED, Code.STALE_GRAPH):
            return Invalidated(replace(state.failures, capture=reason))
        if reason.code is Code.CALL_FAILED and state.prepared.config.fullgraph:  # a new path may need graph breaks
            return Invalidated(replace(state.failures, configs={**state.failures.configs, FULLGRAPH: reason}))
    return Disabled((Code.UNTOUCHED(reason),))


def is_lasting(obstacle: Reason, times_in_a_row: int) -> bool:
    """A side effect may be only a cache that is filled on first use."""
    return times_in_a_row > 1 or obstacle.code not in (Code.CHANGES_STATE, Code.CHANGES_ARGUMENT, Code.CALLS_OUTSIDE)


def should_split(entries: Iterable[Stats], step: int) -> bool:
    """At a lasting obstacle. Not while other calls of the region run fast."""
    return not any(stats.runs and step - stats.last_step <= PATIENCE for stats in entries)


def needs_dynamic_entry(earlier_entries: Sequence[int], step: int) -> bool:
    """``earlier_entries`` are the steps in which entries of the same dynamic key were made."""
    recent = sum(step - made <= RARE for made in earlier_entries)
    return len(earlier_entries) >= MAX_STATIC_ENTRIES or recent >= MAX_RECENT_ENTRIES


def is_idle(stats: Stats, step: int) -> bool:
    """Its graphs are not worth their memory."""
    return step - stats.last_step > 2 * RARE


def may_capture(pending_calls: int, captures: int, calls: int) -> bool:
    return pending_calls < MAX_PENDING_CALLS and may_capture_path(captures - pending_calls, calls)


def may_capture_path(captures: int, calls: int) -> bool:
    return captures < FIRST_CAPTURES + calls // CALLS_PER_EXTRA_CAPTURE


def misses_too_often(misses: int) -> bool:
    return misses >= MAX_MISSES


def may_capture_shape(repeats: int, captured: int, calls: int) -> bool:
    """``repeats`` of the last SHAPE_WINDOW calls had a shape that was seen before."""
    return repeats >= MIN_REPEATS and captured < MAX_SHAPES + calls // CALLS_PER_EXTRA_CAPTURE


def evaluation_repays(earlier_batches: int, batches: float) -> bool:
    """How many passes will follow is not known, so it goes by those so far."""
    return batches >= PASS_BATCHES and earlier_batches + batches >= EVALUATION_BATCHES


def reviews_plain_graphs(steps: int) -> bool:
    return steps >= MAX_WARM_UP_STEPS and steps.bit_count() == 1


def graph_gains(eager_ms: float, graph_ms: float) -> bool:
    return graph_ms + CALL_MS < eager_ms


def is_mostly_replayed(fast_calls: int, replays: int) -> bool:
    """Without a compiler, any other call only adds its guards to eager's time."""
    return 4 * replays >= fast_calls


def audits_early_call(calls: int, has_blind_spot: bool) -> bool:
    return calls > 1 and (
        (calls <= EARLY_CALLS and calls.bit_count() == 1) or (has_blind_spot and calls <= EARLY_BLIND_CALLS)
    )


def audit_interval(cost_in_steps: float) -> int:
    """In steps, and a power of two."""
    return max(MIN_AUDIT_INTERVAL, 1 << int(cost_in_steps / AUDIT_SHARE).bit_length())


def audits_at_epoch_start(epoch: int, steps_since_audit: int, interval: int) -> bool:
    return epoch <= AUDITED_EPOCHS or steps_since_audit * 4 >= interval


def has_room_for_shapes(usable_bytes: int, activation_bytes: int) -> bool:
    return usable_bytes >= HEADROOM * activation_bytes


def is_warmed_up(steps: int, steps_since_new_regions: int, are_settled: bool) -> bool:
    """A new region is analysed in one step and prepared in the next."""
    return (steps > 2 and steps_since_new_regions >= 2 and are_settled) or steps >= MAX_WARM_UP_STEPS
