"""Which calls become regions."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from lightning_fastpath._compat.fsdp import holds_units, named_children, submodule
from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core import members
from lightning_fastpath.core.calls import Call, join_path
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.partition.paths import Paths, parents
from lightning_fastpath.records import Decision

_LOOSE_LAYERS = 3  # a root `forward` that calls so many bare layers is better kept in one piece
_MAX_LAYER_REGIONS = 8  # regions of one layer cost more than they save once there are many


@dataclass(frozen=True)
class RegionSpec:
    call: Call
    options: RegionOptions
    expected: bool = True  # False: not called so far, and worth a mention only if it is


@dataclass(frozen=True)
class Partition:
    regions: tuple[RegionSpec, ...]
    skipped: tuple[Decision, ...]


def partition_calls(
    root: nn.Module, observed: Sequence[Call], options: Options, leave: Iterable[Decision], keep_root: bool
) -> Partition:
    """``leave`` names more modules to leave untouched. ``keep_root`` prefers the root's call to its children."""
    skipped, paths = [*leave], Paths(root)
    for pattern in options.exclude:
        excluded = paths.resolve(pattern, "exclude")
        skipped += [Code.EXCLUDED().decision(call.path, "everything") for call in excluded]
    untouched = _Untouched(paths, {decision.path for decision in skipped})

    wanted: list[RegionSpec] = []
    if options.regions is None:
        outermost = [kept for call in observed for kept in ([call] if keep_root else _beneath_root(call))]
        wanted += [RegionSpec(call, options.defaults) for call in outermost]
        wanted += [RegionSpec(call, options.defaults, False) for call in _uncalled(root, outermost)]
    else:
        matching = _outermost_calls(observed)
        for rule in options.regions:
            for target in paths.resolve(rule.pattern, "regions"):
                calls = matching.get(target) or _entry_points(root, target)
                wanted += [RegionSpec(call, rule.options) for call in calls]
                if not calls:
                    skipped.append(Code.NO_PARAMETERS().decision(target.path, "everything"))

    regions: dict[Call, RegionSpec] = {}
    for region in wanted:
        for call in _around(root, region.call, untouched, skipped):
            regions.setdefault(call, RegionSpec(call, region.options, region.expected))
    return Partition(tuple(regions.values()), tuple(dict.fromkeys(skipped)))


def worthwhile(root: nn.Module, calls: list[Call], skipped: list[Decision], beside: Sequence[Call] = ()) -> list[Call]:
    """The calls, less the single layers if those are many, together with those of the regions ``beside`` them."""

    def is_layer(call: Call) -> bool:
        return sum(any(parameter_table(each)) for each in submodule(root, call.module_path).modules()) <= 1

    layers = dict.fromkeys(filter(is_layer, calls))
    if len(layers) + sum(map(is_layer, beside)) <= _MAX_LAYER_REGIONS:
        return calls
    skipped += [Code.SINGLE_LAYER().decision(layer.path, "everything") for layer in layers]
    return [call for call in calls if call not in layers]


def inner_calls(root: nn.Module, call: Call) -> list[Call]:
    """The calls that stand in for ``call`` when it cannot be a region as a whole."""
    if call.children:
        return list(dict.fromkeys([*call.children, *_passed_over(root, call)]))
    children = named_children(submodule(root, call.module_path))
    return [inner for name, _ in children for inner in _entry_points(root, Call(join_path(call.module_path, name)))]


def _passed_over(root: nn.Module, call: Call) -> Iterator[Call]:
    """The other members of the lists that it has called into. Layer drop may have left them out of the first step."""
    paths = (next(parents(child.module_path), "") for child in call.children if child.method == "forward")
    for path in dict.fromkeys(paths):
        if path and isinstance(layers := submodule(root, path), nn.ModuleList):
            calls = (Call(join_path(path, name)) for name, _ in named_children(layers))
            yield from (each for each in calls if _entry_points(root, each) == [each])


def _beneath_root(call: Call) -> Sequence[Call]:
    if call.module_path or not call.children or sum(not child.children for child in call.children) >= _LOOSE_LAYERS:
        return [call]
    return call.children


def _entry_points(root: nn.Module, call: Call) -> list[Call]:
    """``call`` itself, or the members of a container that has no ``forward``."""
    module = submodule(root, call.module_path)
    if not members.has_parameters(module):
        return []
    return [call] if call.method != "forward" or members.has_forward(module) else inner_calls(root, call)


def _uncalled(root: nn.Module, calls: Sequence[Call]) -> Iterator[Call]:
    """Parts that the step may start to use later, such as a discriminator."""
    called = {call.module_path for call in calls}
    holders = {"", *(parent for path in called for parent in parents(path))} - called

    def search(path: str) -> Iterator[Call]:
        if path in holders:
            for name, _ in named_children(submodule(root, path)):
                yield from search(join_path(path, name))
        elif path not in called:
            yield from _entry_points(root, Call(path))

    return search("")


def _outermost_calls(observed: Sequence[Call]) -> dict[Call, list[Call]]:
    """By the method or module that an option could name. A module stands for all calls into it and its parts."""
    found = defaultdict(list)

    def visit(call: Call, taken: set[Call]) -> None:
        modules = filter(None, (call.module_path, *parents(call.module_path)))
        targets = {call, *map(Call, modules)}
        for target in targets - taken:
            found[target].append(call)
        for child in call.children:
            visit(child, taken | targets)

    for call in observed:
        visit(call, set())
    return found


class _Untouched:
    def __init__(self, paths: Paths, untouched: Collection[str]) -> None:
        self._untouched = untouched
        self._first_part: dict[str, str] = {}  # by each module that holds one
        self._first_unobserved_part: dict[str, str] = {}  # calls into a module without parameters are not observed
        for path in sorted(untouched):
            for holder in ("", *parents(path)) if path else ():
                self._first_part.setdefault(holder, path)
                if path in paths.modules and not members.has_parameters(paths.modules[path]):
                    self._first_unobserved_part.setdefault(holder, path)

    def covering(self, call: Call) -> list[str]:
        return [path for path in (call.path, *parents(call.path)) if path in self._untouched]

    def entered_by(self, call: Call) -> Iterator[str]:
        """Some of the untouched paths that the call may enter, if there are any."""
        shows_its_parts = call.children and (call.method != "forward" or not call.module_path)
        if part := (self._first_unobserved_part if shows_its_parts else self._first_part).get(call.module_path):
            yield part
        for child in call.children:
            yield from self.covering(child)
            yield from self.entered_by(child)


def _around(root: nn.Module, call: Call, untouched: _Untouched, skipped: list[Decision]) -> Iterator[Call]:
    """``call``, or the calls inside it that leave out the untouched paths and FSDP's communication."""
    if untouched.covering(call):
        return
    inside = min(untouched.entered_by(call), default=None)
    if inside is not None:
        reason, parts = Code.HOLDS_UNTOUCHED(inside), inner_calls(root, call)
    elif holds_units(submodule(root, call.module_path)):
        reason, parts = Code.HOLDS_FSDP_UNITS(), worthwhile(root, inner_calls(root, call), skipped)
    else:
        yield call
        return
    skipped.append(reason.decision(call.path, "one region"))
    for inner in parts:
        yield from _around(root, inner, untouched, skipped)
