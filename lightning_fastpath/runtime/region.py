"""Sends each call of a region to the variant that was made for such calls."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_fastpath._compat.fsdp import is_sharded, weight_slots
from lightning_fastpath.analysis.call import CallInputs, analyze_call
from lightning_fastpath.analysis.causes import Cause, InputHistory, causes_in
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.compile.blocks import COMPILED_BLOCKS
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder
from lightning_fastpath.compile.program import Method, Program
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.precision import dtype_name
from lightning_fastpath.core.pytree import OpaqueValue, Spec, flatten, listed_text, outline
from lightning_fastpath.errors import FallbackError, FastPathWarning
from lightning_fastpath.partition.regions import RegionSpec
from lightning_fastpath.records import Decision, RegionRecord
from lightning_fastpath.runtime.entry import RARE, CacheEntry
from lightning_fastpath.runtime.tuning import TuningPolicy

MAX_ANALYZED_CALLS = 64
MAX_EXACT_VARIANTS = 8  # of one family: calls that differ only in sizes, numbers and module state
MAX_RECENT_VARIANTS = 3  # more new ones within RARE steps mean that the family never settles
_PATIENCE = 3  # steps that a region which has run fast may be obstructed for, before it is split
_UNTRIED = "a path that no trial has covered runs uncompiled"
_TEXT = "it takes text, which changes from batch to batch"


class Region:
    def __init__(
        self, builder: ProgramBuilder, tuning: TuningPolicy, planned: RegionSpec, method: Method, told: str | None
    ) -> None:
        """``told`` is an obstacle that the user has been warned of, for the region that this is a part of."""
        self.planned, self.method = planned, method
        self.path = planned.call.path
        self.calls = 0
        self.obstacle: str | None = None  # why it cannot be a region as a whole
        self.notes: dict[str, None] = {}  # why some calls ran in eager
        self.dropped: str | None = None  # why it is left to eager although it works
        self._builder, self._tuning = builder, tuning
        self._inputs = InputHistory()
        self._causes: dict[Cause, None] = {}
        self._sharded = is_sharded(method.module)
        self._variants: dict[Hashable, list[CacheEntry]] = defaultdict(list)  # by signature, or by family if dynamic
        self._births: dict[Hashable, list[int]] = defaultdict(list)  # by family
        self._watched = self._unsettled = 0
        self._text: list[str] | None = None
        self._eager_dtypes: set[torch.dtype] = set()
        self._told, self._warned = told, False

    def call(self, step: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for variant in self._all_variants():
            if step - variant.last_step > 2 * RARE:
                variant.release_graphs()
        eager = partial(self._eager, args, kwargs)
        unsharded = weight_slots(self.method.module) if self._sharded else ()
        call = (args, kwargs, [holder[name] for holder, name in unsharded])
        try:
            tensors, spec = flatten(call)
        except OpaqueValue as opaque:
            self._refuse(f"it takes {opaque}", step)
            return eager()
        global_state = GlobalState.current(self._builder.device.type)
        arguments = CallInputs(tensors, spec, global_state, call)
        signature = (spec, global_state, *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors])
        exact = self._find(signature)
        if exact and exact.outcome:
            return exact.call(arguments, step, eager)
        family = _family(signature)
        general = self._find(family)
        if exact:
            return exact.call(arguments, step, eager, general)
        if general:
            return general.call(arguments, step, eager)
        if self._watched >= MAX_ANALYZED_CALLS:
            self.notes[f"it has met {MAX_ANALYZED_CALLS} kinds of call, and runs further kinds in eager"] = None
            return eager()

        if self._takes_new_text(spec):
            self._refuse(_TEXT, step)
            return eager()
        self._watched += 1
        self._builder.preparations += 1
        self._builder.memory.make_room()
        label = self.planned.call.module_path
        result, analysis = analyze_call(self.method.module, self.method.name, label, arguments, unsharded)
        self._eager_dtypes |= analysis.effects.matmul_dtypes
        if analysis.obstacle:
            self._unsettled += 1
            if not analysis.may_settle or self._unsettled > 1:
                self._refuse(analysis.obstacle, step)
            return result
        self._unsettled = 0
        expects_16_bits = global_state.device_type == "cuda" or global_state.autocast is not None
        causes = [*self._inputs.causes(tensors), *causes_in(analysis.effects, expects_16_bits)]
        self._causes.update(dict.fromkeys(causes))
        births = self._births[family]
        dynamic = len(births) >= MAX_EXACT_VARIANTS or sum(step - b <= RARE for b in births) >= MAX_RECENT_VARIANTS
        births.append(step)
        subject = CallSpec(
            replace(self.method, unsharded=unsharded), label, self.planned.options, global_state, analysis, dynamic
        )
        variant = CacheEntry(self._builder, self._tuning, subject, step, self._fall_back)
        self._variants[family if dynamic else signature].append(variant)
        return result

    @property
    def settled(self) -> bool:
        return not self.calls or self.obstacle is not None or self._main_variant() is not None

    @property
    def is_applied(self) -> bool:
        return any(variant.outcome and variant.outcome.program for variant in self._all_variants())

    @property
    def takes_any_size(self) -> bool:
        return any(variant.subject.dynamic for variant in self._all_variants())

    def drop(self, reason: str) -> None:
        self.dropped = reason
        self._variants.clear()

    def record(self) -> RegionRecord:
        variant = self._main_variant()
        outcome = variant.outcome if variant else None
        if variant is None or outcome is None or outcome.program is None:
            waiting = "it has not yet been called often enough to be prepared" if self.calls else "it was not called"
            reason = (
                "; ".join(outcome.faults)
                if outcome
                else self.dropped or self.obstacle or next(iter(self.notes), waiting)
            )
            return RegionRecord(self.path, NO_COMPILER, "fallback", _names(self._eager_dtypes), reason)
        options, variants = variant.subject.options, self._all_variants()
        wanted = backend_name(options.backend)
        as_wanted = outcome.compiled or wanted == NO_COMPILER
        return RegionRecord(
            path=self.path,
            backend=wanted if outcome.compiled else NO_COMPILER,
            status="active" if as_wanted else "fallback",
            dtype=_names(outcome.dtypes),
            reason="; ".join(outcome.faults) or (None if as_wanted else _why_not_compiled(outcome.program)),
            compiled_blocks=outcome.program.counts[COMPILED_BLOCKS],
            cuda_graph=outcome.replayer is not None or (variant.may_replay_sizes and variant.graph_replays > 0),
            verified=options.verify,
            fast_calls=sum(each.fast_calls for each in variants),
            graph_replays=sum(each.graph_replays for each in variants),
            difference=outcome.difference,
        )

    def rewrite_counts(self) -> Counter[str]:
        variant = self._main_variant()
        program = variant.outcome.program if variant and variant.outcome else None
        return Counter({name: n for name, n in program.counts.items() if name != COMPILED_BLOCKS} if program else {})

    def decisions(self) -> list[Decision]:
        main, reason = self._main_variant(), self.record().reason
        rows = [("some calls", note) for note in self.notes if note != reason]
        for key, variant in ((key, variant) for key, variants in self._variants.items() for variant in variants):
            if variant.outcome:
                rows += variant.outcome.declined.items()
                rows += [("some calls", fault) for fault in variant.outcome.faults if variant is not main]
            elif main is not None and (variant.subject.dynamic or not self._variants.get(_family(key))):
                rows.append(("some calls", "their sizes or settings are too rare to be worth preparing"))
            if variant.outcome and variant.outcome.program and variant.outcome.program.ledger.met_untried:
                rows.append(("some calls", _UNTRIED))
            if variant.may_replay_sizes and not variant.graph_replays:
                rows.append(("cuda_graphs", variant.recurring.why_not))
            if variant.ran_out_of_graphs:
                rows.append(("some calls", "no graph was free, and no more could be captured"))
            if variant.detour_cause and variant.outcome and variant.outcome.program:
                rows.append(("some backward passes", variant.detour_cause))
        return [Decision(self.path, what, why) for what, why in dict.fromkeys(rows)]

    def causes(self) -> list[Decision]:
        programs = [each.outcome.program for each in self._all_variants() if each.outcome and each.outcome.program]
        left = sorted({name for program in programs for name in program.ledger.left_to_eager})
        rows = [
            *self._causes,
            *([("left to eager", f"the backend does not compile {', '.join(left)}")] if left else []),
        ]
        return [Decision(self.path, *row) for row in rows]

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(variant.graph_replays for variant in self._all_variants()):
            self._builder.memory.make_room()
        return getattr(self.method.module, self.method.name)(*args, **kwargs)

    def _takes_new_text(self, spec: Spec) -> bool:
        """Such a call could never be replayed, but the calls beneath it, which take tokens, can."""
        given = spec[2][0][2]  # a string that is itself an argument is a setting
        text = [each for argument in (*given, spec[2][1]) for each in listed_text(argument)]
        earlier, self._text = self._text, text
        return bool(text and self.planned.call.children) and (self._told == _TEXT or earlier not in (None, text))

    def _find(self, key: Hashable) -> CacheEntry | None:
        candidates = self._variants.get(key, ())
        for index, variant in enumerate(candidates):
            if variant.guard.holds():
                if index:
                    self._variants[key].insert(0, self._variants[key].pop(index))
                return variant
        return None

    def _all_variants(self) -> list[CacheEntry]:
        return [variant for variants in self._variants.values() for variant in variants]

    def _main_variant(self) -> CacheEntry | None:
        """Of the variants still in use, the one that has done the most work."""
        variants = self._all_variants()
        latest = max((variant.last_step for variant in variants), default=0)
        decided = [variant for variant in variants if variant.outcome is not None]
        return max(decided, key=lambda each: (latest - each.last_step <= 1, each.fast_calls), default=None)

    def _refuse(self, obstacle: str, step: int) -> None:
        if any(variant.fast_calls and step - variant.last_step <= _PATIENCE for variant in self._all_variants()):
            self.notes[obstacle] = None
            self._fall_back(f"some calls run in eager: {obstacle}")
        else:
            self.obstacle = obstacle
            self._variants.clear()
            if obstacle != self._told:
                self._fall_back(f"it cannot run as one region: {obstacle}")

    def _fall_back(self, message: str) -> None:
        if self.planned.options.strict:
            raise FallbackError(f"FastPath, region {self.path}: {message}. Add it to `exclude`, or set `strict=False`.")
        if not self._warned:
            self._warned = True
            warnings.warn(f"FastPath, region {self.path}: {message}", FastPathWarning, stacklevel=1)


def _family(signature: Any) -> Hashable:
    """What calls have in common that differ only in sizes and numbers."""
    spec, global_state, *tensors = signature
    return ("family", outline(spec), global_state, *[(len(shape), *rest) for shape, _strides, *rest in tensors])


def _why_not_compiled(program: Program) -> str:
    return _UNTRIED if program.ledger.met_untried else "it has used up its limit of compiles"


def _names(dtypes: set[torch.dtype]) -> str | None:
    return "+".join(sorted(map(dtype_name, dtypes))) or None
