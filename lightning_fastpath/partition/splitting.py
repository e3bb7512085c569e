"""Where to split a region so that most of its work can be replayed, judged by some analysed calls."""

from collections.abc import Callable, Iterator

from torch import nn

from lightning_fastpath._compat.fsdp import submodule
from lightning_fastpath.core.calls import Call, Profile, Work
from lightning_fastpath.partition.regions import inner_calls

MANY_CHOICES = 4  # so many branches on values make more paths than there are graphs for
_FEW_LAUNCHES = 12  # a region's call takes the host longer than so many do in eager, with their backward pass
_MANY_READS = 10  # each is a graph break, and so many make compiling the whole slow and of little use
_LARGE_PART = 0.1  # of the region's work, as are these:
_STEADY_SHARE = 0.2  # that parts without varying reads must have
_FIXED_SHARE = 0.25  # that parts with fixed sizes must have
_COVERED_SHARE = 0.7  # that all parts must have, if the whole could have had a graph for each size


def reads_vary(first: Work, second: Work) -> bool:
    """Whether graphs that are tied to the values which the host reads would seldom fit."""
    return first.values != second.values or (len(first.choices) >= MANY_CHOICES and first.choices != second.choices)


class Splitter:
    def __init__(self, root: nn.Module, call: Call, *profiles: Profile) -> None:
        self._root, self._call, self._profiles = root, call, profiles
        self._total = max(profiles[-1].whole.cost, 1.0)

    def around_reads(self) -> list[Call]:
        """The parts that read the same values in all calls. Empty if they are not worth it."""
        parts = [part for part in self._outermost(self._call, self._is_steady) if self._is_worth_a_region(part)]
        reads_much = self._profiles[-1].numbers_read >= _MANY_READS
        return parts if self._share(parts) >= _STEADY_SHARE or reads_much else []

    def around_fixed_sizes(self) -> tuple[list[Call], list[Call]]:
        """The large parts whose sizes are the same in all calls. And all parts, unless they are not worth it."""
        fixed = list(self._outermost(self._call, self._is_large_and_fixed))
        parts = list(self._outermost(self._call, lambda call: call in fixed or not self._holds(call, fixed)))
        is_worth_it = self._share(fixed) >= _FIXED_SHARE and self._share(parts) >= _COVERED_SHARE
        return fixed, [part for part in parts if self._is_worth_a_region(part)] if is_worth_it else []

    def costly_to_copy(self, parts: list[Call]) -> list[Call]:
        """Those that a graph would slow down, such as a head on large maps."""
        return [part for part in parts if any(work.copies > work.operators for work in self._works(part))]

    def _outermost(self, call: Call, is_wanted: Callable[[Call], bool]) -> Iterator[Call]:
        for child in inner_calls(self._root, call) if call.children else ():
            yield from [child] if is_wanted(child) else self._outermost(child, is_wanted)

    def _holds(self, call: Call, parts: list[Call]) -> bool:
        return any(child in parts or self._holds(child, parts) for child in call.children)

    def _works(self, call: Call) -> list[Work]:
        """One for each analysed call that reached it. Only calls of a module itself are measured."""
        key = id(submodule(self._root, call.module_path)) if call.method == "forward" else 0
        return [each.by_module[key] for each in self._profiles if key in each.by_module]

    def _is_steady(self, call: Call) -> bool:
        works = self._works(call)
        is_unmeasured = call.method != "forward"
        return not is_unmeasured and len({(work.values, work.choices) for work in works}) <= 1

    def _is_worth_a_region(self, call: Call) -> bool:
        """Not a few operators, or a small part whose sizes vary, such as one expert of many."""
        works = self._works(call)
        is_fixed = len({work.sizes for work in works}) <= 1
        repays_calls = all(work.cost >= _FEW_LAUNCHES * work.calls for work in works)
        return self._share([call]) >= _LARGE_PART or (is_fixed and repays_calls)

    def _is_large_and_fixed(self, call: Call) -> bool:
        works = self._works(call)
        is_fixed = len(works) == len(self._profiles) and len({work.sizes for work in works}) == 1
        return is_fixed and self._share([call]) >= _LARGE_PART

    def _share(self, calls: list[Call]) -> float:
        return sum(max((work.cost for work in self._works(call)), default=0.0) for call in calls) / self._total
