"""A cache entry: one kind of call of a region. It asks the policy what to do with each call, and does it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_fastpath.analysis.call import CallAnalysis, CallInputs, analyze_call
from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.core.arguments import Arguments
from lightning_fastpath.core.frames import with_deep_stack
from lightning_fastpath.core.log import StateMachine, swallowing
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.guards.structure import structure_guard
from lightning_fastpath.runtime import policy, stopwatch
from lightning_fastpath.runtime.audit import Auditor
from lightning_fastpath.runtime.background import BackgroundCompile, Ended, Ready, suits
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.function import attach
from lightning_fastpath.runtime.payback import Forecast
from lightning_fastpath.runtime.policy import Action, CallFacts, Stats
from lightning_fastpath.runtime.prepare import Postponed, Prepared, prepare
from lightning_fastpath.runtime.recompute import SavedCall
from lightning_fastpath.runtime.region_log import RegionLog, joined
from lightning_fastpath.runtime.runners import CUDAGraphRunner, DirectRunner, NotRun, Ran, Runner
from lightning_fastpath.runtime.shapes import ShapeGraphRunner
from lightning_fastpath.runtime.states import Active, Cold, Disabled, EntryState, Failures, Invalidated, Probing

Eager = Callable[[], Any]  # makes the user's own call


class CacheEntry:
    def __init__(self, name: str, context: Context, log: RegionLog, spec: CallSpec, step: int, known: Failures) -> None:
        self.spec, self._known = spec, known
        self.guard = structure_guard(spec.method) if spec.dynamic else spec.analysis.guard
        # With several outputs that could get a gradient, only a real backward pass can tell which do.
        differentiable = spec.differentiable_outputs
        self.stats = Stats(step, step, used_outputs=differentiable if sum(differentiable) <= 1 else None)
        self._context, self._log = context, log
        self._machine: StateMachine[EntryState] = StateMachine(name, Cold())
        self._auditor = Auditor(context.audits, context.memory)
        self._shape_graphs = ShapeGraphRunner(context.memory, self._auditor)
        self.diverging = self._shape_graphs.diverging
        self.background: BackgroundCompile | None = None  # unless it waits for the compiler
        self.forecast: Forecast | None = None  # from its first preparation
        self._name = name

    @property
    def state(self) -> EntryState:
        return self._machine.state

    @property
    def is_decided(self) -> bool:
        return isinstance(self._machine.state, (Active, Disabled))

    @property
    def compile_under_way(self) -> BackgroundCompile | None:
        background = self.background if isinstance(self.state, Active) else None
        return None if background is None or isinstance(background.state, Ended) else background

    def matches(self) -> bool:
        """Whether the Python state is the one that it is for."""
        return self.guard.holds() if self.spec.dynamic else self.spec.analysis.holds()

    def note_evaluation_step(self) -> None:
        """A kind of call that trains becomes neither rare nor idle while the model is evaluated."""
        if self.spec.global_state.grad_enabled:
            self.stats.first_step += 1
            self.stats.last_step += 1

    def call(self, inputs: CallInputs, step: int, eager: Eager, dynamic: "CacheEntry | None" = None) -> Any:
        """The ``dynamic`` entry serves the call until this kind has proved common."""
        state, stats, spec = self._machine.state, self.stats, self.spec
        stats.steps, stats.last_step, stats.calls = stats.steps + (step != stats.last_step), step, stats.calls + 1
        facts = CallFacts(
            step,
            spec.analysis.backward.obstacle,
            isinstance(state, Active) and state.program.met_unverified_path,
            spec.dynamic and spec.options.verify and _shapes(inputs) not in stats.verified_shapes,
            dynamic.state if dynamic else None,
            self.background is not None and self.background.is_due(),
        )
        match policy.next_action(state, stats, facts):
            case Action.RUN:
                return self._run(inputs, eager)
            case Action.PROBE:
                return self._probe(inputs, eager)
            case Action.PREPARE if dynamic or not self._waits_a_step():
                return self._prepare(inputs, eager, may_decline=dynamic is None)
            case Action.COMPILE:
                return self._compile(inputs, eager)
            case Action.DELEGATE if dynamic:
                return dynamic.call(inputs, step, eager)
            case Action.DISABLE:
                self._transition(Disabled((Code.UNTOUCHED(facts.backward_obstacle or stats.last_recompute),)))
        return eager()

    def release_graphs(self) -> None:
        if isinstance(state := self._machine.state, Active):
            state.runner.release()

    def _transition(self, state: EntryState, why: object = "") -> None:
        """The only place where an entry's state changes."""
        self.release_graphs()
        faults = state.faults if isinstance(state, Active | Disabled) else ()
        self._machine.move(state, why or joined(faults))
        if faults:
            self._log.fall_back(*faults)

    def _waits_a_step(self) -> bool:
        is_held_up = self._context.pause.seconds > policy.PREPARING_SECONDS
        return is_held_up and isinstance(self.state, Cold | Probing) and suits(self._context, self.spec)

    def _run(self, inputs: CallInputs, eager: Eager) -> Any:
        state = self._machine.state
        assert isinstance(state, (Active, Probing))
        return self._finish(state.runner.forward(self.spec, inputs), inputs, eager)

    def _finish(self, outcome: Ran | NotRun, inputs: CallInputs, eager: Eager) -> Any:
        if isinstance(outcome, Ran):
            if isinstance(self._machine.state, Active):
                self.stats.runs += 1
                self.stats.has_replayed |= outcome.replayed
                self._log.count_fast_call(outcome.replayed)
            if outcome.reason:
                self._learn(outcome.reason)
            save = partial(SavedCall, outcome, self.spec, inputs, self._on_backward)
            weights = self._context.static_graph.owners(outcome.program.trainable)
            return attach(outcome, self.spec, inputs, weights, save)
        match policy.action_instead(outcome.reason, self.stats):
            case Action.PREPARE:
                return self._prepare(inputs, eager)
            case Action.ADD_GRAPH:
                return self._add_graph(inputs, eager)
        result = eager()  # first: if the exception was the user's own, this raises it, and the entry stays as it is
        self._learn(outcome.reason)
        return result

    def _learn(self, reason: Reason) -> None:
        if (state := policy.state_after(self.state, reason)) is self.state:
            self._log.note(reason)
        else:
            self._transition(state, reason)
        if reason.code is Code.STALE_GRAPH:
            self._log.warn(reason)

    def _on_backward(self, used_outputs: tuple[bool, ...], recomputed: Reason | None) -> None:
        if recomputed:
            self.stats.recomputes, self.stats.last_recompute = self.stats.recomputes + 1, recomputed
        elif self.stats.used_outputs is None:
            self.stats.used_outputs = used_outputs

    def _probe(self, inputs: CallInputs, eager: Eager) -> Any:
        self._context.note_one_off_work(f"analysing {self.spec.path}")
        if isinstance(self.state, Cold):
            runner = DirectRunner(eager_program(self.spec, self._context.device))
            self._transition(Probing(runner, self.stats.steps), "several outputs could get a gradient")
        return self._run(inputs, eager)

    @with_deep_stack
    def _add_graph(self, inputs: CallInputs, eager: Eager) -> Any:
        self._context.note_one_off_work(f"capturing {self.spec.path} for another size or branch")
        self._context.memory.make_room()
        began = time.monotonic()
        result, analysis = self._analyze_and_undo(inputs)
        if analysis is None:
            return result
        outcome = self._shape_graphs.add(self.spec, analysis, inputs)
        self._note_work(began)
        return self._finish(outcome, inputs, eager)

    def _note_work(self, began: float) -> None:
        if self.forecast:
            self.forecast.note_work(time.monotonic() - began)

    def _compile(self, inputs: CallInputs, eager: Eager) -> Any:
        context, spec, background, state = self._context, self.spec, self.background, self.state
        assert background is not None and isinstance(state, Active)
        if not background.takes_turn(spec):
            return self._run(inputs, eager)
        if background.has_code:
            return self._prepare(inputs, eager)
        context.note_one_off_work(f"tracing {spec.path} for the compiler")
        if spec.may_branch:
            result, analysis = self._analyze_and_undo(inputs)
            if analysis is None:
                return result
            spec = replace(spec, analysis=analysis)
        background.advance(spec, self._sample(inputs), state.prepared)
        return self._run(inputs, eager)

    def _sample(self, inputs: CallInputs) -> Sample:
        return Sample(inputs, self.stats.used_outputs or self.spec.differentiable_outputs)

    @with_deep_stack
    def _prepare(self, inputs: CallInputs, eager: Eager, may_decline: bool = False) -> Any:
        """``may_decline`` unless another entry serves these calls now, which would lose them to eager."""
        context, stats = self._context, self.stats
        stats.preparations += 1
        context.note_one_off_work(f"verifying {self.spec.path}")
        self._shape_graphs.release()
        context.memory.evict_for_preparation()
        if self.spec.may_branch or self.spec.analysis.fills_cache:
            result, analysis = self._analyze_and_undo(inputs)
            if analysis and analysis.fills_cache:  # later calls will find it filled
                result, analysis = self._analyze_and_undo(inputs)
            if analysis is None:
                return result
            self._adopt(analysis)
        sample = self._sample(inputs)
        if (options := context.tuning.options_for(context, self.spec, sample)) is None:
            return eager()
        self.spec, earlier = replace(self.spec, options=options), self.state
        if self.forecast is None and (reason := self._plan_tiers(sample, may_decline)):
            self._transition(Disabled((), {"some calls": reason}), reason)
            return eager()
        known = earlier.failures if isinstance(earlier, Active | Invalidated) else self._known
        if (tier := self._next_tier(sample, known)) is None:
            return eager()
        outcome, failures = tier
        del tier  # so that `del outcome` frees it
        if (background := self.background) and isinstance(background.state, Ready) and isinstance(earlier, Active):
            if not background.conclude(self.spec, sample, earlier.prepared, outcome):
                del outcome  # its graphs hold memory
                return self._run(inputs, eager)
            stats.verified_shapes.clear()
        stats.verified_shapes.add(_shapes(inputs))
        if isinstance(outcome, Disabled):
            self._transition(outcome)
            return eager()
        if isinstance(earlier, Active):
            outcome.program.inherit(earlier.program)
        del earlier
        if self.forecast:
            self.forecast.direct, self.forecast.graph_ms = stopwatch.tier_times(self.spec, sample, outcome)
        runner = self._runner_for(outcome)
        how = [type(runner).__name__, "compiled" if outcome.is_compiled else "not compiled", *map(str, outcome.faults)]
        self._transition(Active(runner, outcome, failures), ", ".join(how))
        return self._run(inputs, eager)

    def _plan_tiers(self, sample: Sample, may_decline: bool) -> Reason | None:
        """Why it is to have none."""
        context, spec = self._context, self.spec
        forecast = self.forecast = Forecast(self.stats, stopwatch.eager_call(context, spec, sample))
        if not suits(context, spec):
            return None
        is_optional = may_decline and not (spec.options.is_named or spec.options.strict)
        if is_optional and (reason := context.payback.why_not_prepare(forecast)):
            return reason
        context.payback.forecasts.append(forecast)
        self.background = BackgroundCompile(f"{self._name}, its compile", context, spec, forecast)
        return None

    def _next_tier(self, sample: Sample, known: Failures) -> tuple[Prepared | Disabled, Failures] | None:
        """None if it is left to the next call."""
        context, spec, began = self._context, self.spec, time.monotonic()
        background = self.background
        is_first_tier = background is not None and not background.has_code
        builder = None
        if background and background.has_code:
            builder, known = background.builder, replace(known, configs={**background.failed, **known.configs})
        if spec.wants_compiler and background is None:
            context.pause.begin(f"compiling and verifying {spec.path}")

        def postpones(seconds: float) -> bool:
            if is_first_tier:
                return self.stats.preparations == 1 and seconds > policy.KERNEL_SECONDS
            return background is not None and not background.has_code  # the cache lacks a graph after all

        with swallowing(Postponed, "a preparation is left to the next call"):
            tier = prepare(
                context, spec.without_compiler() if is_first_tier else spec, sample, known, builder, postpones
            )
            self._note_work(began)
            return tier
        return None

    def _analyze_and_undo(self, inputs: CallInputs) -> tuple[Any, CallAnalysis | None]:
        """Only a call that is shown to be repeatable may be repeated. Any other stands, and its result is given."""
        spec, stats = self.spec, self.stats
        before, arguments = Snapshot(spec.state, self._context.device), Arguments(*inputs.given[:2])
        result, analysis = analyze_call(spec.method, spec.module_path, inputs, spec.options.strict)
        stats.obstructed = stats.obstructed + 1 if analysis.obstacle else 0
        if not analysis.obstacle and before.covers(analysis.state):
            before.restore()
            arguments.undo()
            return None, analysis
        result = spec.method.deliver(result)
        if not analysis.obstacle:
            self._adopt(analysis)  # so that the next snapshot covers its state
        elif policy.is_lasting(analysis.obstacle, stats.obstructed):
            self._transition(Disabled((Code.UNTOUCHED(analysis.obstacle),)))
        return result, None

    def _adopt(self, analysis: CallAnalysis) -> None:
        analysis.effects.include_other_path(self.spec.analysis.effects)
        self.spec = replace(self.spec, analysis=analysis)
        if not self.spec.dynamic:
            self.guard = analysis.guard

    def _runner_for(self, prepared: Prepared) -> Runner:
        if prepared.graphs:
            return CUDAGraphRunner(prepared.graphs, self._auditor)
        if prepared.later_graphs is None:
            return DirectRunner(prepared.program)
        self._shape_graphs.use(prepared.program, prepared.later_graphs)
        return self._shape_graphs


def _shapes(inputs: CallInputs) -> Hashable:
    return tuple([tensor.shape for tensor in inputs.tensors])
