"""What padding would gain for a region whose sizes seldom come back."""

from collections.abc import Collection, Sequence
from math import prod

from lightning_fastpath.core.reasons import Code, Reason

Shapes = Sequence[Sequence[int]]  # of one call's inputs

_FEW_SIZES = 32
_MOST_GROWTH = 3  # of the inputs. No graph would make up for more
_MULTIPLES = [1 << exponent for exponent in range(3, 24)]


def advice(seen: Collection[Shapes], direct_ms: float, graph_ms: float) -> Reason:
    """The times are those of one verified call, forward and backward."""
    first = next(iter(seen), ())
    dimensions = [(index, dim) for index, shape in enumerate(first) for dim in range(len(shape))]
    varying = [(index, dim) for index, dim in dimensions if len({each[index][dim] for each in seen}) > 1]
    if not varying:
        return Code.SHAPES_SELDOM_RECUR()

    def padded(shapes: Shapes, multiple: int) -> Shapes:
        return tuple(
            tuple(size + -size % multiple if (index, dim) in varying else size for dim, size in enumerate(shape))
            for index, shape in enumerate(shapes)
        )

    few = min(_FEW_SIZES, max(len(seen) // 4, 1))  # many more sizes are still to come
    multiple = next((m for m in _MULTIPLES if len({padded(each, m) for each in seen}) <= few), _MULTIPLES[-1])
    growth = _elements([padded(each, multiple) for each in seen]) / max(_elements(seen), 1) - 1
    if growth > _MOST_GROWTH:
        return Code.SHAPES_SELDOM_RECUR()
    names = ", ".join(f"dimension {dim} of input {index}" for index, dim in varying)
    return Code.PADDING_WOULD_GAIN(names, multiple, growth, graph_ms, direct_ms)


def _elements(calls: Collection[Shapes]) -> int:
    return sum(prod(shape) for shapes in calls for shape in shapes)
