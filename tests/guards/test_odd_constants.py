"""Arguments and state that are equal without being alike, or have no hash."""

import enum
import math
from dataclasses import dataclass, field

import pytest
from torch.nn import functional as F

from tests.training import ConvNet, Task, batches, compare


class Mode(enum.Enum):
    LOW, HIGH = 1.0, 2.0

    def __eq__(self, other):
        return self.value == getattr(other, "value", other)


class Named(str):
    """Equal names may have different values."""

    def __new__(cls, value):
        named = super().__new__(cls, "scale")
        named.value = value
        return named


class Comparable(type):
    def __eq__(cls, other):
        return cls is other


class Box(metaclass=Comparable):
    value = 3.0

    def __init__(self, value=1.0):
        self.value, self.steps = value, 0


class Scaled(ConvNet):
    def forward(self, x, scale):
        return super().forward(x) * scale.value, scale


def giving(scale_in):
    class Giving(Task):
        def loss(self, x, y):
            output, returned = self.net(x, given := scale_in(self.global_step))
            assert returned is given
            return F.mse_loss(output, y)

    return lambda: Giving(Scaled())


@pytest.mark.parametrize(
    ("first", "later"),
    [(Mode.LOW, Mode.HIGH), (Named(1.0), Named(2.0)), (Mode.LOW, Box)],
    ids=["enum", "text", "class"],
)
def test_each_such_constant_has_its_own_entry(target, first, later):
    run = compare(giving(lambda step: first if step < 10 else later), target, data=batches((4,) * 16))
    run.assert_fast(target)
    assert run.region()["fast_calls"] >= 10


def test_an_argument_whose_class_has_no_hash_splits_the_region(target):
    run = compare(giving(Box), target, warns=1)
    assert "whose class has no hash" in run.warnings[0]
    run.assert_fast(target, "net.features")


def test_changing_state_whose_class_has_no_hash_costs_nothing(target):
    class Holding(ConvNet):
        def __init__(self):
            super().__init__()
            self.box = Box()

        def forward(self, x):
            return super().forward(x) * self.box.value

    class Counting(Task):
        def loss(self, x, y):
            self.net.box.steps += 1
            return super().loss(x, y)

    compare(lambda: Counting(Holding()), target, data=batches((4,) * 14)).assert_fast(target)


class Caseless(str):
    __slots__ = ()

    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


class Weighted(float):
    __slots__ = ("weight",)


def weighted(weight):
    number = Weighted(1.0)
    number.weight = weight
    return number


@dataclass(frozen=True)
class Label:
    name: str
    weight: float = field(compare=False)


def first_key(mapping):
    return next(iter(mapping))


EQUAL = {  # two equal values, and a number that tells them apart
    "zeros": (0.0, -0.0, lambda value: 2 + math.copysign(1, value)),
    "ranges": (range(1), range(0, 1, 2), lambda value: value.step),
    "own equality": (Caseless("a"), Caseless("A"), lambda value: 1 + value.isupper()),
    "slots": (weighted(1), weighted(2), lambda value: value.weight),
    "types of keys": ({1: 0}, {True: 0}, lambda value: 1 + isinstance(first_key(value), bool)),
    "fields of keys": ({Label("a", 1): 0}, {Label("a", 2): 0}, lambda value: first_key(value).weight),
}


@pytest.mark.parametrize("as_attribute", [False, True])
@pytest.mark.parametrize("name", EQUAL)
def test_an_equal_value_that_behaves_differently_gets_no_old_graph(target, name, as_attribute):
    first, later, read = EQUAL[name]
    assert first == later

    class Reading(ConvNet):
        def forward(self, x, *given):
            return super().forward(x) * read(given[0] if given else self.held)

    class Changing(Task):
        def loss(self, x, y):
            value = first if self.global_step < 7 else later
            self.net.held = value if as_attribute else None
            return F.mse_loss(self.net(x, *[value] * (not as_attribute)), y)

    run = compare(lambda: Changing(Reading()), target, data=batches((4,) * 14))
    run.assert_fast(target)
    assert run.region()["fast_calls"] >= 8


@pytest.mark.parametrize("key", [type("Key", (), {})(), ConvNet()], ids=["object", "module"])
def test_a_key_keeps_its_identity_and_its_state_is_followed(target, key):
    class Keyed(ConvNet):
        def forward(self, x, offsets):
            return super().forward(x) * first_key(offsets).weight + offsets["a", "b"]

    class Changing(Task):
        def loss(self, x, y):
            key.weight = 1.0 if self.global_step < 7 else 2.0
            return F.mse_loss(self.net(x, {key: None, (*"ab",): y / 2}), y)

    run = compare(lambda: Changing(Keyed()), target, data=batches((4,) * 14))
    run.assert_fast(target)
    assert run.region()["fast_calls"] >= 8
