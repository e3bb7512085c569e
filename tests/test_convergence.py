"""Whole models learn along eager's loss curve, with the default compiler."""

import pydoc_data.topics
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from tests.training import Target, Task, fit


def assert_same_curve(make_model, device, data, paths, tolerance, improvement, **settings):
    """Compares the means over each fifth of the run. The last is at most ``improvement`` times the first."""
    target = Target(device, graphs=device == "cuda")
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    plain, fast = (fit(make_model, each, target, loader, **settings) for each in (None, FastPath(strict=True)))
    for path in paths:
        fast.assert_fast(target, path)
        assert fast.region(path)["backend"] == "inductor" and fast.region(path)["fast_calls"] >= len(data) - 3
    curve, expected = (torch.stack(run.model.losses).float().view(5, -1).mean(1).cpu() for run in (fast, plain))
    torch.testing.assert_close(curve, expected, rtol=tolerance, atol=0)
    assert curve[-1] < improvement * curve[0], curve


def photographs(size, batch_size, steps):
    """Crops of real photographs, each with the number of its photograph."""
    from examples.photographs import Crops, shipped_photographs

    pytest.importorskip("skimage")
    pairs = [(path, index) for index, (path, _) in enumerate(shipped_photographs())]
    crops = Crops(pairs, torch.tensor, size, 64, seed=0)
    images, labels = torch.utils.data.default_collate([list(crops[i].values()) for i in range(len(crops))])
    picks = torch.randint(len(crops), (steps, batch_size), generator=torch.Generator().manual_seed(0))
    return [(images[each], labels[each]) for each in picks]


def from_the_hub(load, name, **options):
    try:
        return load(name, **options)
    except (OSError, RuntimeError):
        if torch.cuda.is_available():  # CPU runs, which CI makes, never skip
            pytest.skip(f"{name} cannot be downloaded on this GPU machine")
        raise


class Adam(Task):
    def __init__(self, net, rate):
        super().__init__(net.train())
        self.rate = rate

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


def test_a_small_unet_learns_to_denoise(device):
    diffusers = pytest.importorskip("diffusers")

    class Denoising(Adam):
        def loss(self, images, labels):
            noise, level = torch.randn_like(images), torch.rand(len(images), 1, 1, 1, device=self.device)
            noisy = images * (1 - level).sqrt() + noise * level.sqrt()
            return F.mse_loss(self.net(noisy, level.flatten() * 1000).sample.float(), noise)

    def make():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [16]}
        return Denoising(diffusers.UNet2DModel(16, **blocks, layers_per_block=1, norm_num_groups=4), 2e-3)

    precision = "bf16-mixed" if device == "cuda" else "32-true"
    assert_same_curve(make, device, photographs(16, 8, 100), ["net"], 0.02, 0.5, precision=precision)


def test_a_gan_with_manual_optimization_learns_a_distribution(device):
    def network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs))

    class Gan(Task):
        def __init__(self):
            super().__init__(network(2, 1))
            self.generator, self.automatic_optimization = network(4, 2), False

        def training_step(self, real, batch_idx):
            for optimizer, turn in zip(self.optimizers(), ("critic", "generator"), strict=True):
                self.toggle_optimizer(optimizer)
                fake = self.generator(torch.randn(len(real), 4, device=self.device))
                score = self.net(fake)
                loss = F.softplus(-score) if turn == "generator" else F.softplus(score) + F.softplus(-self.net(real))
                optimizer.zero_grad()
                self.manual_backward(loss.mean())
                optimizer.step()
                self.untoggle_optimizer(optimizer)
            # The players' own losses do not fall, so the curve is the distance from the data.
            self.losses.append((fake.detach().mean(0) - real.mean(0)).norm())

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.99)) for part in (self.net, self.generator)]

    points = torch.randn(300, 64, 2, generator=torch.Generator().manual_seed(0)) + torch.tensor([3.0, -2.0])
    assert_same_curve(Gan, device, list(points), ["net", "generator"], 0.02, 0.5)


def test_pretrained_distilgpt2_learns_pythons_manual(device):
    transformers = pytest.importorskip("transformers")
    load = partial(from_the_hub, name="distilbert/distilgpt2")

    class Language(Adam):
        def loss(self, tokens):
            return self.net(tokens, labels=tokens, use_cache=False).loss

    text = " ".join(pydoc_data.topics.topics["assert"].split() * 2)
    tokens = load(transformers.AutoTokenizer.from_pretrained)(text, return_tensors="pt").input_ids[0]
    # A CPU gets half the blocks and the commonest words. That still makes a large head, which is compiled apart.
    layers, words = (6, 50257) if device == "cuda" else (3, 6000)
    passages = [[passage] for passage in tokens[tokens < words][:192].view(4, 2, 24)] * 5

    def make():
        model = load(transformers.AutoModelForCausalLM.from_pretrained, n_layer=layers)
        model.resize_token_embeddings(words)
        return Language(model, 1e-4)

    assert_same_curve(make, device, passages, ["net"], 0.01, 0.6, gradient_clip_val=1.0)


def test_a_pretrained_resnet_learns_to_tell_photographs_apart(device):
    timm = pytest.importorskip("timm")

    class Classifying(Adam):
        def loss(self, images, labels):
            return F.cross_entropy(self.net(images), labels)

    def make():
        return Classifying(from_the_hub(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=8), 4e-4)

    assert_same_curve(make, device, photographs(64, 8, 25), ["net"], 0.05, 0.7)
