"""The dispatcher: it sends each call of a region to the cache entry for such calls, or analyses it to make one."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lightning_fastpath._compat.fsdp import is_sharded, weight_slots
from lightning_fastpath.analysis.call import CallAnalysis, CallInputs, analyze_call
from lightning_fastpath.analysis.causes import InputHistory, causes_in
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core.arguments import are_distinct
from lightning_fastpath.core.calls import Profile
from lightning_fastpath.core.log import StateMachine, logger
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.pytree import OpaqueValue, Structure, listed_text
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.partition.regions import RegionSpec
from lightning_fastpath.partition.splitting import MANY_CHOICES, Splitter, reads_vary
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.cache import EntryCache, Key, dynamic_key, static_key
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.ddp import early_all_reduce
from lightning_fastpath.runtime.entry import CacheEntry, Eager
from lightning_fastpath.runtime.moving_state import MovingState, with_static_rnn_weights
from lightning_fastpath.runtime.region_log import RegionLog
from lightning_fastpath.runtime.states import Active, Dispatching, Dropped, Failures, RegionState, Split
from lightning_fastpath.runtime.surroundings import why_eager_here


class Region:
    def __init__(
        self, context: Context, root: nn.Module, spec: RegionSpec, method: Method, whole: "Region | None"
    ) -> None:
        """``whole`` has been split into this region and others."""
        split = whole.state if whole and isinstance(whole.state, Split) else None
        is_costly = split is not None and spec.call in split.without_graphs and spec.options.cuda_graphs == "auto"
        self._sharded = is_sharded(method.module)
        self._known = Failures(capture=Code.COSTLY_COPIES() if is_costly else None)
        self._wants_graphs = spec.options.cuda_graphs is not False and not (
            is_costly or self._sharded or graphs.why_no_graphs(context.device.type)
        )
        self.spec, self.method, self.path, self.whole = spec, method, spec.call.path, whole
        self.was_called = False
        self.cache = EntryCache()
        warns = context.run.warns_of_fallbacks
        self.log: RegionLog = RegionLog(self.path, spec.options.strict, warns, whole.log if whole else None)
        self._context, self._root = context, root
        self._parent_obstacle = split.reason if split else None
        self._machine: StateMachine[RegionState] = StateMachine(self.path, Dispatching())
        self._inputs, self._moving = InputHistory(), MovingState()
        self._profiles: dict[Key, list[tuple[Key, Profile]]] = {}  # by dynamic key: the last analysed calls
        self._analyses = self._obstructed = 0
        self._text: list[str] | None = None

    @property
    def state(self) -> RegionState:
        return self._machine.state

    @property
    def is_settled(self) -> bool:
        return not self.was_called or any(entry.is_decided for entry in self.cache.entries)

    @property
    def is_applied(self) -> bool:
        return any(isinstance(entry.state, Active) for entry in self.cache.entries)

    @property
    def has_dynamic_entry(self) -> bool:
        return any(entry.spec.dynamic for entry in self.cache.entries)

    def accepts_call(self) -> bool:
        """Whether a call from here and now may leave eager."""
        if not isinstance(self._machine.state, Dispatching):
            return False
        self.was_called = True
        if reason := why_eager_here(self._context.device):
            self.log.note(reason)
        return reason is None and not self._context.static_graph.must_wait()

    def call(self, step: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache, eager = self.cache, partial(self._eager, args, kwargs)
        for entry in cache.entries:
            if policy.is_idle(entry.stats, step):
                entry.release_graphs()
            if entry.diverging and self._split_around_reads(*entry.diverging.pop()):
                return eager()
        method = replace(self.method, unsharded=weight_slots(self.method.module)) if self._sharded else self.method
        try:
            inputs = CallInputs.of(args, kwargs, self._context.device, method.unsharded, method.stores)
        except OpaqueValue as opaque:
            self._meet_obstacle(Code.OPAQUE_ARGUMENT(str(opaque)), step)
            return eager()
        if method.changes_arguments and not are_distinct(args, kwargs):
            self._meet_obstacle(Code.CHANGES_ARGUMENT(), step)
            return eager()
        static = cache.find(key := static_key(inputs))
        if static and static.is_decided:
            return static.call(inputs, step, eager)
        dynamic = cache.find(dynamic_key(key))
        if static:
            return static.call(inputs, step, eager, dynamic)
        if dynamic:
            return dynamic.call(inputs, step, eager)
        return self._miss(method, inputs, key, step, eager)

    def note_evaluation_step(self) -> None:
        for entry in self.cache.entries:
            entry.note_evaluation_step()

    def drop(self, reason: Reason) -> None:
        self._retire(Dropped(reason))

    def _miss(self, method: Method, inputs: CallInputs, key: Key, step: int, eager: Eager) -> Any:
        """Run the call in eager, and make a cache entry from what it shows."""
        context, options, module_path = self._context, self.spec.options, self.spec.call.module_path
        if self._analyses >= policy.MAX_ANALYZED_CALLS:
            self.log.note(Code.TOO_MANY_KINDS(policy.MAX_ANALYZED_CALLS))
            return eager()
        if obstacle := context.static_graph.obstacle(method.module) or early_all_reduce(method.module):
            self._meet_obstacle(obstacle, step)
            return eager()
        if self._takes_new_text(inputs.structure):
            self._meet_obstacle(Code.TAKES_TEXT(), step)
            return eager()
        method = self._moving.with_volatile(method)
        self.method = replace(self.method, volatile=method.volatile)
        if moved := self._moving.before_analysis(method, step):
            self._start_over(moved)
            return eager()
        self._analyses += 1
        self.cache.forget_outdated()
        context.note_one_off_work(f"analysing {self.path}")
        context.memory.make_room()
        returned, analysis = analyze_call(method, module_path, inputs, options.strict)
        result = method.deliver(returned)
        if analysis.obstacle:
            self._obstructed += 1
            self.log.note_analysis(analysis, [])
            if storing := self._moving.after_side_effect(self.method, analysis):
                self._start_over(storing)
            elif policy.is_lasting(analysis.obstacle, self._obstructed):
                self._meet_obstacle(analysis.obstacle, step)
            return result
        if static := with_static_rnn_weights(method, analysis):
            self._start_over(static)
            return result
        self._obstructed = 0
        self._moving.note_analysis(analysis, step)
        given = () if self._parent_obstacle else self._inputs.causes(inputs.tensors, context.batch)  # not a part's
        causes = [*given, *causes_in(analysis.effects, context.device.type, inputs.global_state.autocast)]
        self.log.note_analysis(analysis, causes)
        dynamic = policy.needs_dynamic_entry(self.cache.steps_of_similar_entries(key), step)
        known = self._compare_with_last(analysis, key, dynamic) if self._wants_graphs else self._known
        if known is not None:
            spec = CallSpec(method, module_path, options, inputs.global_state, analysis, dynamic)
            name = f"{self.path}, entry {self._analyses - 1}"
            shapes = "any shape" if dynamic else [list(tensor.shape) for tensor in inputs.tensors]
            logger.debug("%s: Cold (analysed in step %d, for %s)", name, step, shapes)
            self.cache.add(key, CacheEntry(name, context, self.log, spec, step, known))
        return result

    def _compare_with_last(self, analysis: CallAnalysis, key: Key, dynamic: bool) -> Failures | None:
        """Decides on a split before anything is compiled. None if there is to be no entry for this call."""
        now, earlier = analysis.profile, self._profiles.get(dynamic_key(key), [])
        self._profiles[dynamic_key(key)] = [*earlier[1 - policy.MAX_RECENT_ENTRIES :], (key, now)]
        if not earlier:
            return None if now.numbers_read or len(now.whole.choices) >= MANY_CHOICES else Failures()
        has_same_sizes, then = earlier[-1][0] == key, earlier[-1][1]
        # Where sizes vary, the parts might have no graphs either, so many branches alone are left to the run time.
        if reads_vary(then.whole, now.whole) and (has_same_sizes or then.whole.values != now.whole.values):
            if self._split_around_reads(then, now):
                return None
            return Failures(capture=Code.VALUES_VARY() if has_same_sizes else None)
        if dynamic and not has_same_sizes:
            splitter = Splitter(self._root, self.spec.call, *(each for _, each in earlier), now)
            fixed, parts = splitter.around_fixed_sizes()
            if parts:
                self._retire(Split(Code.HAS_FIXED_PART(fixed[0].path), parts, splitter.costly_to_copy(parts)))
                return None
        return Failures()

    def _split_around_reads(self, first: Profile, second: Profile) -> bool:
        splitter = Splitter(self._root, self.spec.call, first, second)
        if parts := splitter.around_reads():
            self._retire(Split(Code.HAS_VARYING_READS(), parts, splitter.costly_to_copy(parts)))
        return bool(parts)

    def _start_over(self, method: Method) -> None:
        """Calls have other inputs and outputs from here on, so no entry could match."""
        stored = ", ".join(store.label for store in method.stores) or "nothing"
        moving = len(method.static_weights.tensors) if method.static_weights else 0
        logger.debug("%s: it stores %s, and %d of its weights move", self.path, stored, moving)
        self.method, self.cache, self._obstructed = method, EntryCache(), 0

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(entry.stats.has_replayed for entry in self.cache.entries):
            self._context.memory.make_room()
        return getattr(self.method.module, self.method.name)(*args, **kwargs)

    def _takes_new_text(self, structure: Structure) -> bool:
        """Such a call could never be replayed, but the calls beneath it, which take tokens, can."""
        given = structure[2][0][2]  # a string that is itself an argument is a setting
        text = [each for argument in (*given, structure[2][1]) for each in listed_text(argument)]
        earlier, self._text = self._text, text
        is_new = self._parent_obstacle == Code.TAKES_TEXT() or earlier not in (None, text)
        return bool(text and self.spec.call.children) and is_new

    def _meet_obstacle(self, obstacle: Reason, step: int) -> None:
        if policy.should_split((entry.stats for entry in self.cache.entries), step):
            self._retire(Split(obstacle))
            if obstacle != self._parent_obstacle:
                self.log.fall_back(Code.SPLIT(obstacle))
        else:
            self.log.note(obstacle)
            self.log.fall_back(Code.SOME_CALLS_EAGER(obstacle))

    def _retire(self, state: Split | Dropped) -> None:
        self._machine.move(state, state.reason)
        self.cache = EntryCache()
