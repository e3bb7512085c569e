"""One run: observe the first step, plan, and route the later steps through the regions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_fastpath._compat.autograd import has_saved_tensor_hooks, in_backward, in_function_transform
from lightning_fastpath._compat.dispatch import has_dispatch_mode
from lightning_fastpath._compat.fsdp import find_submodule, modules_by_path, submodule
from lightning_fastpath._compat.modules import has_global_hooks, is_precompiled
from lightning_fastpath.compile.builder import ProgramBuilder, check_options
from lightning_fastpath.compile.program import Method
from lightning_fastpath.config import Options
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.partition.calls import CallObserver
from lightning_fastpath.partition.paths import Paths
from lightning_fastpath.partition.regions import RegionSpec, partition_calls, worthwhile_parts
from lightning_fastpath.records import Decision, RewriteRecord
from lightning_fastpath.report import Report
from lightning_fastpath.runtime.region import Region
from lightning_fastpath.runtime.tuning import TuningPolicy

MAX_WARM_UP_STEPS = 16
MAX_REPLACEMENTS = 8


def check_model(root: nn.Module, options: Options, device: torch.device) -> None:
    Paths(root).check(options)
    check_options(options, device.type)


class Engine:
    """The model is changed only inside ``step``. Between steps it is exactly the user's."""

    def __init__(
        self,
        root: nn.Module,
        options: Options,
        device: torch.device,
        tuning: TuningPolicy,
        entry_points: Sequence[str] = (),
    ) -> None:
        """``entry_points`` are methods of the root that are regions in themselves, unless the options name others."""
        self._root, self._options, self._entry_points = root, options, entry_points
        self._builder, self._tuning = ProgramBuilder(device), tuning
        self._off: Collection[str] = ()  # the paths of regions that sit out for now
        self._regions: dict[Call, Region] = {}
        self._running: dict[Region, list[Region]] = {}  # each with the regions inside its module, itself included
        self._interceptors: dict[Region, Interceptor] = {}
        self._skipped: list[Decision] = []
        self._replacements: Counter[Call] = Counter()
        self._steps = self._planned_at = 0
        self._busy = False

    @contextmanager
    def step(self) -> Iterator[None]:
        if self._off and all(region.path in self._off for region in self._applied()):
            yield
            return
        self._steps += 1
        if self._steps == 1:
            observer = CallObserver(self._root, ["forward", *self._entry_points])
            try:
                with observer.observing():
                    yield
            finally:
                self._plan(observer.calls)
            return
        self._builder.memory.step_begins()
        self._follow_replaced_modules()
        self._interceptors = {
            region: Interceptor(region.method.module, region.method.name, partial(self._call, region))
            for region in self._running
        }
        with swapped([interceptor.placed() for interceptor in self._interceptors.values()]):
            yield
        self._split([region for region in self._running if region.obstacle])
        self._tuning.step_ends(sum(region.calls > 0 for region in self._running))
        if self._tuning.declined:
            self._drop(self._tuning.declined)
            self._tuning.declined = {}

    def applied(self) -> dict[str, bool]:
        """The paths of the regions that run fast, each with whether the user has named it."""
        return {region.path: region.planned.options.is_named for region in self._applied()}

    def switch_off(self, paths: Collection[str]) -> None:
        """Until the next call of this. Eager cannot use the graphs' memory, so they are captured anew."""
        if set(paths) != set(self._off):
            self._builder.memory.give_way()
        self._off = paths

    def drop(self, reasons: Mapping[str, str]) -> None:
        self.switch_off(())
        self._drop(reasons)
        self._tuning.on_dropped(reasons.keys())
        if reasons and not any(region.is_applied or region.planned.options.is_named for region in self._running):
            self._running = {}  # nothing has gained, so what is not yet called is not worth waiting for

    def _drop(self, reasons: Mapping[str, str]) -> None:
        for region in self._running:
            if region.path in reasons:
                region.drop(reasons[region.path])
        self._list_running()

    def _applied(self) -> list[Region]:
        return [region for region in self._running if region.is_applied]

    @property
    def warmed_up(self) -> bool:
        settled = self._steps > 2 and all(region.settled for region in self._running) and not self._awaits_parts()
        return settled or self._steps >= MAX_WARM_UP_STEPS

    @property
    def preparations(self) -> int:
        """A step in which this grows does work that is not repeated."""
        return self._builder.preparations + self._builder.memory.captures

    @property
    def sizes_vary(self) -> bool:
        return any(region.takes_any_size for region in self._running)

    def make_room(self) -> None:
        self._builder.memory.make_room()

    def close(self) -> None:
        self._builder.memory.destroy()

    def report(self) -> Report:
        regions = [region for region in self._regions.values() if region.calls or region.planned.expected]
        counts = sum((region.rewrite_counts() for region in regions), Counter[str]())
        skipped = [
            *self._skipped,
            *self._tuning.notes,
            *(decision for region in regions for decision in region.decisions()),
        ]
        if not regions:
            reason = "the step calls no sub-module with parameters that is free to be changed"
            skipped.append(Decision("", "regions", reason if self._steps else "no training step has run"))
        return Report(
            tuple(region.record() for region in regions),
            tuple(RewriteRecord(name, count) for name, count in counts.items()),
            tuple(skipped),
            tuple(cause for region in regions for cause in region.causes()),
            plan=self._tuning.saved_to,
        )

    def _plan(self, observed: Sequence[Call]) -> None:
        precompiled = [
            Decision(path, "everything", "the user has compiled it")
            for path, module in modules_by_path(self._root).items()
            if is_precompiled(module)
        ]
        plan = partition_calls(self._root, observed, self._options, precompiled, keep_root=bool(self._entry_points))
        self._skipped += plan.skipped
        self._add(plan.regions)
        self._list_running()

    def _add(self, planned: Sequence[RegionSpec], told: str | None = None) -> None:
        for each in planned:
            method = Method(submodule(self._root, each.call.module_path), each.call.method)
            self._regions.setdefault(each.call, Region(self._builder, self._tuning, each, method, told))
        self._planned_at = self._steps

    def _list_running(self) -> None:
        by_module: dict[int, list[Region]] = {}
        running = [region for region in self._regions.values() if region.obstacle is None and not region.dropped]
        for region in running:
            by_module.setdefault(id(region.method.module), []).append(region)
        self._running = {
            region: [inner for member in region.method.module.modules() for inner in by_module.get(id(member), ())]
            for region in running
        }

    def _follow_replaced_modules(self) -> None:
        """A step may put another module at a region's path, such as a fresh copy of a teacher."""
        found = ((region, find_submodule(self._root, region.planned.call.module_path)) for region in self._running)
        replaced = [(region.planned, module) for region, module in found if module is not region.method.module]
        for planned, module in replaced:
            call = planned.call
            del self._regions[call]
            self._replacements[call] += 1
            usable = module is not None and hasattr(module, call.method) and not is_precompiled(module)
            if usable and self._replacements[call] <= MAX_REPLACEMENTS:
                self._add([planned])
            else:
                self._skipped.append(Decision(call.path, "everything", "it was removed, or replaced too often"))
        if replaced:
            self._list_running()

    def _awaits_parts(self) -> bool:
        return self._steps - self._planned_at < 2

    def _split(self, blocked: Sequence[Region]) -> None:
        for region in blocked:
            calls = worthwhile_parts(self._root, region.planned.call, self._skipped)
            self._add([RegionSpec(call, region.planned.options, expected=False) for call in calls], region.obstacle)
        if blocked:
            self._list_running()

    def _call(self, region: Region, /, *args: Any, **kwargs: Any) -> Any:
        original = self._interceptors[region].__wrapped__
        if torch.compiler.is_compiling() or self._busy or region.obstacle or region.path in self._off or in_backward():
            return original(*args, **kwargs)
        region.calls += 1
        if reason := _foreign_context(self._builder.device):
            region.notes[reason] = None
            return original(*args, **kwargs)
        self._busy = True
        try:
            with swapped([self._interceptors[inner].lifted() for inner in self._running[region]]):
                return region.call(self._steps, args, kwargs)
        finally:
            self._busy = False


def _foreign_context(device: torch.device) -> str | None:
    """Something around the call that needs to see eager's own operations."""
    if device.type not in ("cpu", "cuda"):
        return f"only CUDA devices and CPUs are supported, not {device.type}"
    if has_saved_tensor_hooks():
        return "it is called inside an activation checkpoint or other saved-tensor hooks"
    if in_function_transform():
        return "it is called inside a function transform"
    if has_dispatch_mode() or torch.jit.is_tracing() or torch.is_anomaly_enabled():
        return "it is called under a tracer, a dispatch mode or anomaly detection"
    if torch.is_inference_mode_enabled():
        return "it is called in inference mode"
    if has_global_hooks():
        return "global module hooks are registered"
    if device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return "it is called on a side stream or inside the user's own CUDA graph"
    return None
