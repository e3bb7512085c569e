import random
from collections import OrderedDict, deque, namedtuple

import torch
from torch.utils._pytree import tree_leaves

from lightning_fastpath.core.observer import tensors_in

Pair = namedtuple("Pair", "first rest")
CONTAINERS = [
    tuple,
    list,
    deque,
    lambda items: dict(enumerate(items)),
    lambda items: OrderedDict(enumerate(items)),
    lambda items: Pair(None, items),
]


def tree(draw, depth):
    if depth and draw.random() < 0.7:
        return draw.choice(CONTAINERS)([tree(draw, depth - 1) for _ in range(draw.randrange(4))])
    subclass = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {}))
    return draw.choice([torch.ones(1), torch.nn.Parameter(torch.ones(1)), subclass, 1, "a", None, torch.Size([1])])


def test_the_short_way_finds_the_tensors_that_pytree_does_in_its_order():
    trees = [tree(random.Random(seed), 4) for seed in range(200)]
    expected = [[id(leaf) for leaf in tree_leaves(each) if isinstance(leaf, torch.Tensor)] for each in trees]
    assert [list(map(id, tensors_in(each))) for each in trees] == expected and max(map(len, expected)) > 5
