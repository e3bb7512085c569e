"""Which parts of a region are compiled."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath.core.calls import Profile, Work
from lightning_fastpath.core.members import Convolution, has_forward

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LARGE_MAP = 1 << 20
_SMALL_STACK = 64  # layers with weights
LARGE_HEAD = 1 << 22
LARGE_SHELL = 16.0  # launches, in whose time a GPU could write its maps
_LARGE_SHARE = 0.08  # of what a stack writes
MAX_FULLGRAPH_LAYERS = 300
_SMALL_OUTPUT = 1 << 23  # a GPU computes so many elements in about the time of a launch


class Shell(NamedTuple):
    """Code around the blocks that is worth compiling."""

    module: nn.Module  # whose own it is
    holders: list[nn.Module]  # its children that hold blocks, which the compiler steps over


def is_best_fullgraph(modules: Sequence[nn.Module], output_sizes: Mapping[int, int]) -> bool:
    """Without a graph, small layers wait for the host, and entering a compiled block costs as much as thirty launches.

    ``modules`` are those that ran. Compile time grows with their number, so a deep model still goes by blocks.
    """
    sizes = [output_sizes.get(id(module), 0) for module in modules if any(parameter_table(module))]
    return len(sizes) <= MAX_FULLGRAPH_LAYERS and sum(sizes) <= _SMALL_OUTPUT * len(sizes)


def find_blocks(module: nn.Module, output_sizes: Mapping[int, int], profile: Profile) -> list[nn.Module]:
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
        layers[id(current)] = any(parameter_table(current)) + sum(layers[id(child)] for child in children)
        kinds = Counter(type(child) for child in children if layers[id(child)] > 1)
        repeats[id(current)] = any(repeats[id(child)] for child in children) or (
            isinstance(current, _CONTAINERS) and any(count > 1 for count in kinds.values())
        )

    def is_best_whole(stack: nn.Module) -> bool:
        innermost = list(dict.fromkeys(collect(stack, _joins_its_layers)))
        if stack is module and _own_shell(module, profile.whole, innermost, output_sizes, profile):
            return _joins_its_layers(stack)
        whole = profile.whole if stack is module else profile.by_module.get(id(stack), Work())
        return _joins_its_layers(stack) or _joins_large_maps(whole, innermost, profile)

    def collect(current: nn.Module, is_whole: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
        if repeats[id(current)] and layers[id(current)] <= _SMALL_STACK and is_whole(current):
            yield current
        elif repeats[id(current)] or not has_forward(current):
            for child in current.children():
                yield from collect(child, is_whole)
        elif layers[id(current)] > 1 or _is_large_convolution(current, output_sizes):
            yield current

    survey(module)
    return list(dict.fromkeys(collect(module, is_best_whole))) if repeats[id(module)] else []


def find_shell(
    module: nn.Module, blocks: Sequence[nn.Module], output_sizes: Mapping[int, int], profile: Profile
) -> Shell | None:
    """The module's own, or else that of the model which it wraps, as an adapter library's classes do."""
    work = profile.whole
    while not (shell := _own_shell(module, work, blocks, output_sizes, profile)):
        inner = _holders(module, blocks)
        if len(inner) != 1 or not set(inner[0].modules()).issuperset(blocks) or not has_forward(inner[0]):
            return None
        module, work = inner[0], profile.by_module.get(id(inner[0]), Work())
    return shell


def _own_shell(
    module: nn.Module, whole: Work, blocks: Sequence[nn.Module], output_sizes: Mapping[int, int], profile: Profile
) -> Shell | None:
    """If that code writes large maps, as a stem or a last upsampling does, or calls a language model's head."""
    children, holders = {child for child in module.children() if id(child) in output_sizes}, _holders(module, blocks)
    # A block that is itself a child is traced with that code, so a container's would each be compiled again.
    if not blocks or not children.issuperset(holders) or (not holders and isinstance(module, _CONTAINERS)):
        return None
    inside = (profile.by_module.get(id(each), Work()) for each in (*holders, *children.intersection(blocks)))
    writes = whole.writes - sum(each.writes for each in inside)
    has_head = any(type(child) is nn.Linear and output_sizes[id(child)] >= LARGE_HEAD for child in children)
    return Shell(module, holders) if has_head or writes >= LARGE_SHELL else None


def _holders(module: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    compiled = set(blocks)
    return [child for child in module.children() if child not in compiled and not compiled.isdisjoint(child.modules())]


def _joins_its_layers(module: nn.Module) -> bool:
    """It repeats bare lists of layers, so the sums between them are its own code, and would be left to eager."""
    units = [unit for child in module.children() if not has_forward(child) for unit in child.children()]
    return has_forward(module) and len(units) > 1 and not any(map(has_forward, units))


def _joins_large_maps(whole: Work, blocks: Sequence[nn.Module], profile: Profile) -> bool:
    """As a UNet's skips do. It must also be little more to compile than its blocks, of which equal ones share code."""
    works = [(type(block), profile.by_module.get(id(block), Work())) for block in blocks]
    between = whole.writes - sum(work.writes for _, work in works)
    distinct = sum({(kind, work.sizes): work.operators for kind, work in works}.values())
    return between >= max(LARGE_SHELL, _LARGE_SHARE * whole.writes) and whole.operators <= 2 * distinct


def _is_large_convolution(module: nn.Module, output_sizes: Mapping[int, int]) -> bool:
    """Worth compiling alone: eager pads its input and adds its bias at a fraction of the memory's speed."""
    convolves = any(isinstance(member, Convolution) for member in module.modules())
    return convolves and output_sizes.get(id(module), 0) >= _LARGE_MAP
