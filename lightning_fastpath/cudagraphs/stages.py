"""Where to cut a backward graph, so that DDP can send the first gradients while later ones are computed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

MIN_STAGE_BYTES = 25 << 20  # DDP's default bucket
MAX_STAGES = 16


@contextmanager
def cutting(aliases: Sequence[Tensor], sizes: Sequence[int], cut: Callable[[], None]) -> Iterator[dict[int, int]]:
    """Call ``cut`` whenever enough gradients are complete. Gives the stage of each alias, by its index."""
    stage_of: dict[int, int] = {}
    enough, remaining = max(MIN_STAGE_BYTES, sum(sizes) / MAX_STAGES), sum(sizes)
    stage = gathered = 0

    def on_gradient(index: int, _: Tensor) -> None:
        nonlocal stage, gathered, remaining
        stage_of[index] = stage  # a checkpoint can add to a gradient twice, and the later time counts
        gathered, remaining = gathered + sizes[index], remaining - sizes[index]
        if gathered >= enough and remaining > 0:
            stage, gathered = stage + 1, 0
            cut()

    with ExitStack() as hooks:
        for index, alias in enumerate(aliases):
            hooks.enter_context(alias.register_post_accumulate_grad_hook(partial(on_gradient, index)))
        yield stage_of
