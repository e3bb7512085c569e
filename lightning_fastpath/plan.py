"""Decides which calls become regions, and which blocks inside them are compiled."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from lightning_fastpath import members
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.errors import ConfigError, nearest
from lightning_fastpath.records import Call, Decision, join_path
from lightning_fastpath.sharding import holds_units, modules_by_path, named_children, submodule

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LARGE_MAP = 1 << 20
LARGE_HEAD = 1 << 22
_LOOSE_LAYERS = 3  # a root `forward` that calls so many bare layers is better kept in one piece
_MAX_LAYER_REGIONS = 8  # regions of one layer cost more than they save once there are many


@dataclass(frozen=True)
class PlannedRegion:
    call: Call
    options: RegionOptions
    expected: bool = True  # False: not called so far, and worth a mention only if it is


@dataclass(frozen=True)
class Plan:
    regions: tuple[PlannedRegion, ...]
    skipped: tuple[Decision, ...]


def resolve(root: nn.Module, pattern: str, option: str) -> list[Call]:
    """The outermost modules, or else the methods, that a path or glob names."""
    modules = modules_by_path(root)
    first_path: dict[int, str] = {}
    for path, module in modules.items():
        first_path.setdefault(id(module), path)
    # NeMo's models keep their parts in an inner `model`.
    found = _named(modules, pattern) or _named(modules, f"model.{pattern}")
    if not found:
        methods = (join_path(path, name) for path, module in modules.items() for name in vars(type(module)))
        names = [*filter(None, modules), *(name for name in methods if "._" not in f".{name}")]
        raise ConfigError(
            f"`{option}` has {pattern!r}, which matches nothing in {type(root).__name__}. {nearest(pattern, names)}"
        )
    paths = {call.path for call in found}
    outermost = (call for call in found if not any(parent in paths for parent in _parents(call.path)))
    return list(dict.fromkeys(Call(first_path[id(modules[call.module_path])], call.method) for call in outermost))


def _named(modules: Mapping[str, nn.Module], pattern: str) -> list[Call]:
    owner, _, method = pattern.rpartition(".")
    return [Call(path) for path in modules if path and fnmatchcase(path, pattern)] or [
        Call(path, method)
        for path, module in modules.items()
        if fnmatchcase(path, owner) and callable(getattr(type(module), method, None))
    ]


def check_paths(root: nn.Module, options: Options) -> None:
    for rule in options.regions or ():
        resolve(root, rule.pattern, "regions")
    for pattern in options.exclude:
        resolve(root, pattern, "exclude")


def make_plan(
    root: nn.Module, observed: Sequence[Call], options: Options, leave: Iterable[Decision], keep_root: bool
) -> Plan:
    """``leave`` names more modules to leave untouched. ``keep_root`` prefers the root's call to its children."""
    skipped = [*leave]
    for pattern in options.exclude:
        skipped += [Decision(call.path, "everything", "excluded") for call in resolve(root, pattern, "exclude")]
    untouched = {decision.path for decision in skipped}

    wanted: list[PlannedRegion] = []
    if options.regions is None:
        outermost = [kept for call in observed for kept in ([call] if keep_root else _beneath_root(call))]
        wanted += [PlannedRegion(call, options.defaults) for call in outermost]
        wanted += [PlannedRegion(call, options.defaults, False) for call in _uncalled(root, "", outermost)]
    for rule in options.regions or ():
        for target in resolve(root, rule.pattern, "regions"):
            calls = list(_matching(observed, target)) or _entry_points(root, target)
            wanted += [PlannedRegion(call, rule.options) for call in calls]
            if not calls:
                skipped.append(Decision(target.path, "everything", "it has no parameters"))

    regions: dict[Call, PlannedRegion] = {}
    for region in wanted:
        for call in _around(root, region.call, untouched, skipped):
            regions.setdefault(call, PlannedRegion(call, region.options, region.expected))
    return Plan(tuple(regions.values()), tuple(dict.fromkeys(skipped)))


def inner_calls(root: nn.Module, call: Call) -> list[Call]:
    """The calls that stand in for ``call`` when it cannot be a region as a whole."""
    if call.children:
        return list(call.children)
    children = named_children(submodule(root, call.module_path))
    return [inner for name, _ in children for inner in _entry_points(root, Call(join_path(call.module_path, name)))]


def worthwhile_parts(root: nn.Module, call: Call, skipped: list[Decision]) -> list[Call]:
    """The inner calls, less the single layers if those are many."""
    calls = inner_calls(root, call)
    layers = [inner for inner in calls if not submodule(root, inner.module_path)._modules]
    if len(layers) <= _MAX_LAYER_REGIONS:
        return calls
    skipped += [Decision(layer.path, "everything", "one layer is not worth a region") for layer in layers]
    return [inner for inner in calls if inner not in layers]


def find_blocks(module: nn.Module, output_sizes: Mapping[int, int]) -> list[nn.Module]:
    """The modules to compile one by one. Empty if nothing repeats, and the region is best compiled whole.

    ``output_sizes`` has the number of elements that each module returned, by its id.
    """
    layers: dict[int, int] = {}
    repeats: dict[int, bool] = {}

    def survey(current: nn.Module) -> None:
        children = list(current.children())
        for child in children:
            if id(child) not in layers:
                survey(child)
        layers[id(current)] = any(current._parameters) + sum(layers[id(child)] for child in children)
        kinds = Counter(type(child) for child in children if layers[id(child)] > 1)
        repeats[id(current)] = any(repeats[id(child)] for child in children) or (
            isinstance(current, _CONTAINERS) and any(count > 1 for count in kinds.values())
        )

    def collect(current: nn.Module) -> Iterator[nn.Module]:
        if repeats[id(current)] or not has_forward(current):
            for child in current.children():
                yield from collect(child)
        elif layers[id(current)] > 1 or _is_large_convolution(current, output_sizes):
            yield current

    survey(module)
    return list(dict.fromkeys(collect(module))) if repeats[id(module)] else []


def find_shell(module: nn.Module, blocks: Sequence[nn.Module], output_sizes: Mapping[int, int]) -> list[nn.Module]:
    """The children that hold the blocks, if the module's own code around them is worth compiling. Otherwise empty.

    It is where it calls a layer with a large output, as a language model's head is, with the loss after it.
    """
    compiled, children = set(blocks), [child for child in module.children() if id(child) in output_sizes]
    if not any(type(child) is nn.Linear and output_sizes[id(child)] >= LARGE_HEAD for child in children):
        return []
    holders = [
        child for child in module.children() if child not in compiled and not compiled.isdisjoint(child.modules())
    ]
    return holders if all(child in children for child in holders) else []


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_large_convolution(module: nn.Module, output_sizes: Mapping[int, int]) -> bool:
    """Worth compiling alone: eager pads its input and adds its bias at a fraction of the memory's speed."""
    convolves = any(isinstance(member, nn.Conv2d | nn.Conv3d) for member in module.modules())
    return convolves and output_sizes.get(id(module), 0) >= _LARGE_MAP


def _parents(path: str) -> Iterator[str]:
    while "." in path:
        path = path.rpartition(".")[0]
        yield path


def _within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def _beneath_root(call: Call) -> Sequence[Call]:
    if call.module_path or not call.children or sum(not child.children for child in call.children) >= _LOOSE_LAYERS:
        return [call]
    return call.children


def _entry_points(root: nn.Module, call: Call) -> list[Call]:
    """``call`` itself, or the members of a container that has no ``forward``."""
    module = submodule(root, call.module_path)
    if not members.has_parameters(module):
        return []
    return [call] if call.method != "forward" or has_forward(module) else inner_calls(root, call)


def _uncalled(root: nn.Module, path: str, called: Sequence[Call]) -> Iterator[Call]:
    """Parts that the step may start to use later, such as a discriminator."""
    if any(call.module_path == path for call in called):
        return
    inside = [call for call in called if _within(call.module_path, path)]
    if path and not inside:
        yield from _entry_points(root, Call(path))
        return
    for name, _ in named_children(submodule(root, path)):
        yield from _uncalled(root, join_path(path, name), inside)


def _matching(calls: Iterable[Call], target: Call) -> Iterator[Call]:
    for call in calls:
        if call == target or (target == Call(target.path) and _within(call.module_path, target.path)):
            yield call
        else:
            yield from _matching(call.children, target)


def _around(root: nn.Module, call: Call, untouched: set[str], skipped: list[Decision]) -> Iterator[Call]:
    """``call``, or the calls inside it that leave out the untouched paths and FSDP's communication."""
    if untouched & {call.path, *_parents(call.path)}:
        return
    inside = next((path for path in sorted(untouched) if _may_enter(root, call, path)), None)
    if inside is not None:
        reason, parts = f"{inside} is left untouched, so the other parts run one by one", inner_calls(root, call)
    elif holds_units(submodule(root, call.module_path)):
        reason, parts = "FSDP gathers its parts one by one", worthwhile_parts(root, call, skipped)
    else:
        yield call
        return
    skipped.append(Decision(call.path, "one region", reason))
    for inner in parts:
        yield from _around(root, inner, untouched, skipped)


def _may_enter(root: nn.Module, call: Call, path: str) -> bool:
    if _within(path, call.module_path) and path != call.module_path:
        # A method's observed calls tell which members it uses, but members without parameters are not observed.
        module = modules_by_path(root).get(path)
        unobserved = module is not None and not members.has_parameters(module)
        if unobserved or not call.children or (call.method == "forward" and call.module_path):
            return True
    return any(_within(child.path, path) or _may_enter(root, child, path) for child in call.children)
