"""Random small models and Trainer settings, each from a seed, train as in eager."""

import random
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath.metrics.timing import StepClock
from lightning_fastpath.tune.ab_schedule import TIMED_STEPS
from tests.training import Task, batches, compare

WIDTH = 8
NORMS = [
    partial(nn.GroupNorm, 2),
    partial(nn.GroupNorm, 4, affine=False),
    nn.BatchNorm2d,
    nn.InstanceNorm2d,
    nn.Identity,
]
ACTIVATIONS = [nn.SiLU, nn.GELU, nn.Tanh, partial(nn.SiLU, inplace=True)]
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1),
    partial(torch.optim.SGD, lr=0.02, momentum=0.5, nesterov=True),
    # A large eps, because Adam would turn the rounding error of a zero gradient into a whole step.
    partial(torch.optim.Adam, lr=0.005, eps=1e-2, amsgrad=True),
    partial(torch.optim.AdamW, lr=0.005, eps=1e-2, weight_decay=0.5),
    partial(torch.optim.Adagrad, lr=0.005, eps=1e-2),
]
TOLERANCES = {"32-true": 2e-4, "64-true": 1e-9, "bf16-mixed": 3e-2}


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.mix(self.norm(x.flatten(2).mT)).unsqueeze(1).chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value)[:, 0].mT.reshape(x.shape)


class Unit(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.norm, self.activation = draw.choice(NORMS)(WIDTH), draw.choice(ACTIVATIONS)()
        if isinstance(self.norm, nn.Identity):
            self.activation = nn.Tanh()
        convolution = partial(nn.Conv2d, WIDTH, WIDTH, draw.choice([1, 3]), padding="same", groups=draw.choice([1, 8]))
        self.layer = draw.choice([convolution, convolution, Mixer])()
        self.dropout = nn.Dropout2d(draw.choice([0, 0, 0.2]))
        self.residual, self.scale = draw.random() < 0.6, 1.0

    def forward(self, x):
        y = self.dropout(self.layer(self.activation(self.norm(x)))) * self.scale
        return x + y if self.residual else y


class Generated(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.stem, self.head, self.spare = nn.Conv2d(3, WIDTH, 1), nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2)
        units = [Unit(draw) for _ in range(draw.randint(1, 3))]
        self.units = nn.ModuleList(units + units[: draw.random() < 0.3])  # the first may run twice
        self.checkpointed = draw.random() < 0.2
        for part in (self.stem, *units):
            part.requires_grad_(draw.random() < 0.8)

    def forward(self, x):
        x = self.stem(x)
        for unit in self.units:
            x = checkpoint(unit, x, use_reentrant=False) if self.checkpointed else unit(x)
        return {"main": self.head(x.mean((2, 3))), "spare": self.spare(x.amax((2, 3)))}


EVENTS = [
    lambda net: None,
    lambda net: net.units[0].eval(),
    lambda net: net.requires_grad_(True),
    lambda net: net.units[-1].requires_grad_(False),
    lambda net: setattr(net.units[0], "scale", 0.5),
    lambda net: net.load_state_dict({name: value * 0.9 for name, value in net.state_dict().items()}),
    lambda net: net.stem.weight.data.neg_(),
]


class Random(Task):
    def __init__(self, seed):
        draw = random.Random(seed)
        super().__init__(Generated(draw))
        self.views, self.outputs = draw.choice([1, 1, 2]), draw.choice([["main"], ["main", "spare"]])
        self.optimizer, self.scheduled = draw.choice(OPTIMIZERS), draw.random() < 0.5
        self.events = {draw.randrange(12): draw.choice(EVENTS) for _ in range(2)}

    def on_train_batch_start(self, batch, batch_idx):
        self.events.get(len(self.losses), EVENTS[0])(self.net)

    def loss(self, x, y):
        results = [self.net(x.roll(view, 1)) for view in range(self.views)]
        return torch.stack([F.mse_loss(each[name].to(y.dtype), y) for each in results for name in self.outputs]).mean()

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(*batch))

    def val_dataloader(self):
        return batches([3], side=5)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return [optimizer], [schedule] if self.scheduled else []


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.ab_test
def test_any_small_model_trains_as_in_eager(target, seed, monkeypatch):
    monkeypatch.setattr(StepClock, "_mark", lambda self: 0.0)  # so that the race against eager is a tie
    draw = random.Random(f"settings {seed}")
    precision = draw.choice(["32-true", "32-true", *TOLERANCES])
    options = {"backend": draw.choice(["eager", "aot_eager"]), "channels_last": draw.choice(["auto", True, False])}
    settings = {
        "precision": precision,
        "accumulate_grad_batches": draw.choice([1, 1, 3]),
        "gradient_clip_val": draw.choice([None, 0.1]),
        "val_check_interval": draw.choice([1.0, 4]),
        "data": batches([4] * 9 + [draw.choice([4, 2])]),
        "max_epochs": 2,
    }
    fast = compare(partial(Random, seed), target, {**options, "strict": True}, TOLERANCES[precision], **settings)
    assert fast.region()["status"] == "active" and fast.region()["fast_calls"] >= 8 - (TIMED_STEPS + 1)
    assert (
        not target.graphs
        or fast.region()["graph_replays"]
        or re.search("keep changing|rewinds", fast.skipped("cuda_graphs"))
    )
