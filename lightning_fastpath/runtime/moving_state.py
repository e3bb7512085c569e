"""Learns from a region's cache misses which of its state moves, so that it becomes inputs and outputs."""

from dataclasses import replace

from torch import Tensor, nn

from lightning_fastpath._compat.tensors import is_dense
from lightning_fastpath.analysis.call import CallAnalysis
from lightning_fastpath.core import members
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.pytree import is_ordinary
from lightning_fastpath.core.static_weights import StaticWeights
from lightning_fastpath.core.stores import Attribute
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.guards.stores import Proposal
from lightning_fastpath.guards.volatile import can_watch
from lightning_fastpath.runtime import policy


class MovingState:
    """Each method here returns the region's new ``Method``, or None. One change is no pattern, so it waits for two."""

    def __init__(self) -> None:
        self._proposal: Proposal | None = None
        self._guard: Guard | None = None  # of the last analysis
        self._analyzed_in = self._extensions = 0
        self._changed: set[object] = set()  # what the miss before this one was due to

    def note_analysis(self, analysis: CallAnalysis, step: int) -> None:
        self._proposal, self._guard, self._analyzed_in = None, analysis.guard.as_of_now(), step

    def after_side_effect(self, method: Method, analysis: CallAnalysis) -> Method | None:
        """For what the call itself stores."""
        earlier, self._proposal = self._proposal, analysis.proposal
        if read := analysis.read_stores:
            stores = tuple(replace(each, is_read=True) if each in read else each for each in method.stores)
            return replace(method, stores=stores)
        if not (earlier and self._proposal and earlier.found == self._proposal.found):
            return None
        self._extensions += 1
        if self._extensions > policy.MAX_STORE_EXTENSIONS:
            return None
        changes_arguments = method.changes_arguments or self._proposal.changes_arguments
        return replace(method, stores=method.stores + self._proposal.stores, changes_arguments=changes_arguments)

    def with_volatile(self, method: Method) -> Method:
        """Unlike the other changes, this one costs nothing and leaves calls as they are. So it is made at once."""
        if (guard := self._guard) is None:
            return method
        changed = [(guard.owner_of(holder), name) for (holder, name), _, _ in guard.assignments()]
        found = [(owner, name) for owner, name in changed if owner is not None and can_watch(owner, name)]
        volatile = {(id(owner), name): (owner, name) for owner, name in (*method.volatile, *found)}
        return replace(method, volatile=tuple(volatile.values()))

    def before_analysis(self, method: Method, step: int) -> Method | None:
        """For the tensors that the step moves or replaces between calls."""
        guard, self._guard = self._guard, None
        if guard is None or method.unsharded or step - self._analyzed_in > policy.RARE:
            self._changed = set()
            return None
        own = {id(each) for each in (*members.parameters(method.module), *method.module.buffers())}
        moved = {id(each): each for each in guard.moved_tensors() if id(each) in own and is_dense(each)}
        replaced = {
            (id(entry[0]), entry[1]): Attribute(label, True, entry)
            for entry, label, before in guard.assignments()
            if _is_plain(before) and _is_plain(entry[0].get(entry[1]))
        }
        earlier, self._changed = self._changed, {*moved, *replaced}
        if earlier.isdisjoint(self._changed):
            return None
        self._changed = set()
        static = method.static_weights
        if moved:
            moved |= {id(each): each for each in (static.tensors if static else ())}
            static = StaticWeights(list(moved.values()))
        return replace(method, stores=(*method.stores, *replaced.values()), static_weights=static)


def with_static_rnn_weights(method: Method, analysis: CallAnalysis) -> Method | None:
    """If the call has ``flatten_parameters``, any eager one moves them, such as one in validation."""
    if method.static_weights or method.unsharded or not analysis.effects.flattens_weights:
        return None
    weights = {id(each): each for rnn in method.rnns for each in members.parameters(rnn) if each.is_cuda}
    movable = [each for each in weights.values() if is_ordinary(each)]
    return replace(method, static_weights=StaticWeights(movable)) if movable else None


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and is_ordinary(value)
        and not (value.requires_grad or isinstance(value, nn.Parameter))
    )
