"""Observes the first step, partitions it into regions, and routes the calls of later steps to them."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from lightning_fastpath._compat.fsdp import find_submodule, modules_by_path, submodule
from lightning_fastpath._compat.modules import is_precompiled
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis.waits import WaitProbe
from lightning_fastpath.config import Options
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.patching import Interceptor, intercepting, is_direct_call, swapped
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.partition.calls import CallObserver
from lightning_fastpath.partition.regions import RegionSpec, inner_calls, partition_calls, worthwhile
from lightning_fastpath.records import Decision, RewriteRecord
from lightning_fastpath.report import Report
from lightning_fastpath.runtime import policy, reporting
from lightning_fastpath.runtime.background import BackgroundCompile
from lightning_fastpath.runtime.cache import EntryCache
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.fallbacks import fallbacks_of
from lightning_fastpath.runtime.payback import Forecast
from lightning_fastpath.runtime.region import Region
from lightning_fastpath.runtime.states import Active, Dispatching, Split


class Engine:
    """The model is changed only inside ``step``. Between steps it is exactly the user's."""

    def __init__(self, root: nn.Module, options: Options, context: Context, entry_points: Sequence[str] = ()) -> None:
        """``entry_points`` are methods of the root that are regions in themselves, unless the options name others."""
        self._root, self._options, self._context, self._entry_points = root, options, context, entry_points
        self._regions: dict[Call, Region] = {}
        self._running: dict[Region, list[Region]] = {}  # each with the regions inside its module, itself included
        self._interceptors: dict[Region, Interceptor] = {}
        self._off: Collection[str] = ()  # the paths of regions that sit out a turn of the A/B test
        self._skipped: list[Decision] = []
        self._waits: list[str] = []  # the lines at which the first step has read from the device
        self._replacements: Counter[Call] = Counter()
        self._steps = self._last_added_in = 0
        self._in_region = False
        self._thread = threading.get_ident()  # that runs the step. Calls from any other run in eager

    @contextmanager
    def step(self) -> Iterator[None]:
        if self._off and all(path in self._off for path in self.applied()):
            yield
            return
        self._steps += 1
        if self._steps == 1:
            with self._first_step():
                yield
            return
        self._thread, is_training = threading.get_ident(), torch.is_grad_enabled()
        self._context.memory.step_begins()
        self._context.audits.step_begins(self._steps, is_training)
        for region in () if is_training else self._running:
            region.note_evaluation_step()
        self._follow_replaced_modules()
        self._interceptors = {
            region: Interceptor(region.method.module, region.method.name, partial(self._call, region))
            for region in self._running
        }
        try:
            with intercepting(self._interceptors.values()):
                yield
        finally:
            if self._context.pause.began:
                self._context.pause.end()
        self._add_parts_of_split_regions()
        if declined := self._context.tuning.step_ends(sum(region.was_called for region in self._running)):
            self._drop(declined)

    def applied(self) -> dict[str, bool]:
        """The paths of the regions that run fast, each with whether the user has named it."""
        return {region.path: region.spec.options.is_named for region in self._running if region.is_applied}

    def forecasts(self) -> dict[str, list[Forecast]]:
        """Of the entries that run fast now, by their region's path."""
        return {
            region.path: [
                entry.forecast
                for entry in region.cache.entries
                if entry.forecast and isinstance(entry.state, Active) and not policy.is_idle(entry.stats, self._steps)
            ]
            for region in self._running
        }

    def workload(self) -> list[tuple[object, ...]]:
        """Of each region that runs fast: what it runs as, and how much its calls do."""
        return [reporting.workload(region) for region in self._running if region.is_applied]

    def guards(self, module: nn.Module) -> bool:
        """Whether a change to that module's attributes may cost some region its cache entry."""
        entries = (entry for region in self._running for entry in region.cache.entries)
        return any(entry.spec.analysis.guard.owner_of(vars(module)) is not None for entry in entries)

    def switch_off(self, paths: Collection[str]) -> None:
        """Until the next call of this. Eager cannot use the graphs' memory, so they are captured anew."""
        if set(paths) != set(self._off):
            self._context.memory.evict()
        self._off = paths

    def drop(self, reasons: Mapping[str, Reason]) -> None:
        self.switch_off(())
        self._drop(reasons)
        if reasons and not any(region.is_applied or region.spec.options.is_named for region in self._running):
            self._running = {}  # nothing has gained, so what is not yet called is not worth waiting for

    def close(self) -> None:
        """Ends its workers and frees its memory. It has no report then."""
        self._context.workers.close()
        self._context.memory.destroy()
        for region in self._regions.values():  # their programs' copies of weights would wait for a collection
            region.cache = EntryCache()

    @property
    def warmed_up(self) -> bool:
        are_settled = all(region.is_settled for region in self._running)
        return policy.is_warmed_up(self._steps, self._steps - self._last_added_in, are_settled)

    def compiles(self) -> list[BackgroundCompile]:
        """Those under way, of the entries that are still called."""
        entries = (entry for region in self._running for entry in region.cache.entries)
        found = (each.compile_under_way for each in entries if not policy.is_idle(each.stats, self._steps))
        return list(filter(None, found))

    @property
    def shapes_vary(self) -> bool:
        return any(region.has_dynamic_entry for region in self._running)

    def report(self) -> Report:
        regions = [region for region in self._regions.values() if region.was_called or region.spec.expected]
        counts = sum(map(reporting.rewrite_counts, regions), Counter[str]())
        tuning = self._context.tuning
        skipped = [*self._skipped, *tuning.notes, *(row for region in regions for row in reporting.skipped(region))]
        if not regions:
            skipped.append((Code.NO_REGION() if self._steps else Code.NO_STEP()).decision("", "regions"))
        return Report(
            tuple(map(reporting.record, regions)),
            tuple(RewriteRecord(name, count) for name, count in counts.items()),
            tuple(skipped),
            (*(cause for region in regions for cause in reporting.causes(region)), *reporting.waits(self._waits)),
            plan=tuning.saved_to,
            fallbacks=fallbacks_of(regions),
        )

    @contextmanager
    def _first_step(self) -> Iterator[None]:
        observer, device_type = CallObserver(self._root, ["forward", *self._entry_points]), self._context.device.type
        waits = WaitProbe(device_type, observer.is_outside_calls)
        try:
            with observer.observing(), nullcontext() if graphs.why_no_graphs(device_type) else waits:
                yield
        finally:
            self._waits = list(filter(None, waits.lines))
            self._partition(observer.calls)

    def _call(self, region: Region, /, *args: Any, **kwargs: Any) -> Any:
        if not is_direct_call(self._thread) or self._in_region or region.path in self._off or not region.accepts_call():
            return self._interceptors[region].__wrapped__(*args, **kwargs)
        self._in_region = True
        try:
            lifted = [self._interceptors[inner].lifted() for inner in self._running[region]]
            with named_range(f"region {region.path}"), swapped(lifted):
                if (static_weights := region.method.static_weights) is None:
                    return region.call(self._steps, args, kwargs)
                with static_weights.in_force() as note_result:
                    return note_result(region.call(self._steps, args, kwargs))
        finally:
            self._in_region = False

    def _partition(self, observed: Sequence[Call]) -> None:
        modules = modules_by_path(self._root).items()
        leave = [Code.PRECOMPILED().decision(path, "everything") for path, each in modules if is_precompiled(each)]
        partition = partition_calls(self._root, observed, self._options, leave, keep_root=bool(self._entry_points))
        self._skipped += partition.skipped
        self._add(partition.regions)
        self._list_running()

    def _add(self, specs: Sequence[RegionSpec], whole: Region | None = None) -> None:
        for spec in specs:
            if spec.call not in self._regions:
                method = Method(submodule(self._root, spec.call.module_path), spec.call.method)
                self._regions[spec.call] = Region(self._context, self._root, spec, method, whole)
                logger.debug("%s: Dispatching (a region since step %d)", spec.call.path, self._steps)
        self._last_added_in = self._steps

    def _drop(self, reasons: Mapping[str, Reason]) -> None:
        for region in self._running:
            if region.path in reasons:
                region.drop(reasons[region.path])
        self._list_running()

    def _list_running(self) -> None:
        by_module: dict[int, list[Region]] = {}
        running = [region for region in self._regions.values() if isinstance(region.state, Dispatching)]
        for region in running:
            by_module.setdefault(id(region.method.module), []).append(region)
        self._running = {
            region: [inner for member in region.method.module.modules() for inner in by_module.get(id(member), ())]
            for region in running
        }

    def _follow_replaced_modules(self) -> None:
        """A step may put another module at a region's path, such as a fresh copy of a teacher."""
        found = ((region, find_submodule(self._root, region.spec.call.module_path)) for region in self._running)
        replaced = [(region.spec, module) for region, module in found if module is not region.method.module]
        for spec, module in replaced:
            call = spec.call
            del self._regions[call]
            self._replacements[call] += 1
            usable = module is not None and hasattr(module, call.method) and not is_precompiled(module)
            if usable and self._replacements[call] <= policy.MAX_REPLACEMENTS:
                self._add([spec])
            else:
                logger.debug("%s: no longer a region (%s)", call.path, str(Code.REPLACED()))
                self._skipped.append(Code.REPLACED().decision(call.path, "everything"))
        if replaced:
            self._list_running()

    def _add_parts_of_split_regions(self) -> None:
        split = {region: region.state for region in self._running if isinstance(region.state, Split)}
        if not split:
            return
        calls = {region: state.parts or inner_calls(self._root, region.spec.call) for region, state in split.items()}
        running = [region.spec.call for region in self._running if region not in split]
        chosen = set(worthwhile(self._root, list(chain(*calls.values())), self._skipped, running))
        for region, parts in calls.items():
            self._add(
                [RegionSpec(call, region.spec.options, expected=False) for call in parts if call in chosen], region
            )
        self._list_running()
