from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_fastpath.rewrites.channels_last import ChannelsLast, keep_residuals_channels_last
from tests.rewrites.test_graph_passes import rewritten
from tests.training import ConvNet, Target, Task, compare

ON = {"channels_last": True}


@pytest.mark.lays_out
def test_convolutions_run_channels_last_and_the_weights_keep_their_layout(target):
    fast = compare(Task, target, ON)
    fast.assert_fast(target)
    assert fast.rewrites["channels_last"] == 3
    assert all(parameter.is_contiguous() for parameter in fast.model.parameters())


def test_the_compiler_sees_channels_last_operands(device):
    operands = []

    def backend(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.conv2d):
            operands.extend(argument.meta["example_value"] for argument in node.args[:2])
        return graph.forward

    compare(Task, Target(device), {**ON, "backend": backend})
    assert len(operands) == 2 and all(each.is_contiguous(memory_format=torch.channels_last) for each in operands)


class OnTokens(nn.Module):
    """As a diffusion transformer with linear projections ends."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.outer(self.inner(x.movedim(1, -1)).tanh()).movedim(-1, 1).contiguous() + x


def test_a_block_that_works_on_tokens_hands_on_a_channels_last_map(target):
    maps = []

    def backend(graph, example_inputs):
        def run(*args):
            maps.extend(each for each in args if each.dim() == 4)
            return graph.forward(*args)

        return run

    def stack():
        net = ConvNet()
        net.blocks = nn.Sequential(OnTokens(), OnTokens())
        return Task(net)

    fast = compare(stack, target, {**ON, "backend": backend})
    fast.assert_fast(target)
    assert fast.region()["compiled_blocks"] == 2
    assert maps and all(each.is_contiguous(memory_format=torch.channels_last) for each in maps)


SUMS = {
    "with its residual": (lambda x: x.sin().contiguous() + x, True),
    "already channels-last": (lambda x: x + x.sin().contiguous(), False),
    "with no channels-last operand": (lambda x: x.sin().contiguous() + x.contiguous(), False),
    "with a bias": (lambda x: x.sin().contiguous() + x.mean((0, 2, 3), keepdim=True), False),
    "with a number": (lambda x: x.sin().contiguous() + 1, False),
    "made contiguous last": (lambda x: (x.sin() + x).contiguous(), False),
    "written through a view": (lambda x: [y := x.sin().contiguous() + x, y.view(-1).mul_(2)][0], False),
    "frozen": (lambda x: x.detach().sin().contiguous() + x.detach(), False),
}


@pytest.mark.parametrize("sides", [(4, 5), (4, 5, 2)])
@pytest.mark.parametrize("kind", SUMS)
def test_only_a_returned_sum_that_has_lost_its_residuals_layout_gets_it_back(kind, sides):
    function, is_changed = SUMS[kind]
    x = torch.randn(2, *sides, 3).movedim(-1, 1).requires_grad_()
    assert ("channels_last" in rewritten(keep_residuals_channels_last, function, x)[1]) == is_changed


def test_a_view_of_a_regions_output_still_works(target):
    class Flattening(Task):
        def loss(self, x, y):
            return self.net.features(x).view(len(x), -1).square().mean()

    fast = compare(Flattening, target, ON)
    fast.assert_fast(target, "net.features")
    assert fast.rewrites["channels_last"] == 3


def test_a_view_inside_a_region_costs_only_the_layout(target):
    class Viewing(ConvNet):
        def forward(self, x):
            return self.head(self.features(x).view(-1, 36).mean(1).view(-1, 8))

    fast = compare(lambda: Task(Viewing()), target, ON, warns=1)
    fast.assert_fast(target)
    assert "without channels_last" in fast.warnings[0]


def test_volumes_run_channels_last_too(target):
    def volume_net():
        return Task(
            nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 4, 2), nn.Conv3d(4, 2, (2, 5, 5)), nn.Flatten())
        )

    assert compare(volume_net, target, ON).rewrites["channels_last"] == 2


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_transposed_convolutions_run_channels_last_too(target, backend):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.out = nn.ConvTranspose2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 8, 2)

        def forward(self, x):
            return self.out(self.up(x, output_size=[12, 12]).tanh()).mean((2, 3))[:, :2]

    fast = compare(lambda: Task(Decoder()), target, {**ON, "backend": backend}, 2e-4)
    fast.assert_fast(target)
    assert fast.rewrites["channels_last"] == 2


def test_the_compiler_sees_a_channels_last_input_of_a_transposed_convolution(device):
    inputs = []

    def backend(graph, example_inputs):
        nodes = graph.graph.find_nodes(op="call_function", target=torch.conv_transpose2d)
        inputs.extend(node.args[0].meta["example_value"] for node in nodes)
        return graph.forward

    def decoder():
        return Task(nn.Sequential(nn.ConvTranspose2d(3, 2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()))

    compare(decoder, Target(device), {**ON, "backend": backend})
    assert len(inputs) == 1 and inputs[0].is_contiguous(memory_format=torch.channels_last)


def test_a_trained_group_norm_after_a_frozen_convolution_does_not_crash_the_cpu():
    def frozen_stem():
        net = ConvNet()
        net.stem.requires_grad_(False)
        return Task(net)

    compare(frozen_stem, options=ON).assert_fast()


class Dropping(ConvNet):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop

    def features(self, x):
        return self.blocks[1](self.dropped(self.blocks[0](self.stem(x))))

    def dropped(self, x):
        return self.drop(x)


class DroppingTokens(Dropping):
    def dropped(self, x):
        return self.drop(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


class DroppingTwice(Dropping):
    def dropped(self, x):
        return self.drop(self.drop(x).mT)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("net", [Dropping, DroppingTokens])
def test_dropout_on_a_map_keeps_eagers_mask(target, net, backend):
    fast = compare(lambda: Task(net(nn.Dropout(0.3))), target, {**ON, "backend": backend}, 2e-4)
    fast.assert_fast(target)
    assert fast.rewrites["channels_last"] == 3 and fast.region()["verified"]


@pytest.mark.parametrize(
    ("net", "drop", "is_kept"),
    [
        (Dropping, nn.Dropout(0.3), True),
        (Dropping, nn.Dropout(0.3, inplace=True), False),
        (DroppingTwice, nn.Dropout(0.3), False),
        (Dropping, nn.Sequential(nn.Dropout(0.3), Noise()), False),
    ],
    ids=["dropout", "in place", "two layouts", "noise too"],
)
def test_auto_declines_where_random_numbers_would_fall_differently(target, monkeypatch, net, drop, is_kept):
    def as_on_a_gpu(rewrite, site):
        return prepare(rewrite, replace(site, global_state=replace(site.global_state, device_type="cuda")))

    prepare = ChannelsLast.prepare
    monkeypatch.setattr(ChannelsLast, "prepare", as_on_a_gpu)
    fast = compare(lambda: Task(net(drop)), target)
    fast.assert_fast(target)
    assert ("channels_last" in fast.rewrites) == is_kept != ("dropout or noise" in fast.skipped("channels_last"))
