"""Arguments and state whose class has its own idea of equality, or no hash."""

import enum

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
