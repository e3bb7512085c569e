"""A fault that is planted in a compiled public model is caught in bf16, and the honest model is verified.

On a GPU the models have their real size and are compiled by Inductor.
"""

from contextlib import contextmanager

import pytest
import torch
import torchvision
from torch import nn

from lightning_fastpath import FastPath
from lightning_fastpath.analysis.call import CallInputs, analyze_call
from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.compile.spec import CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import compile_program
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.runtime.options import parse_options
from lightning_fastpath.verify.verifier import Mismatch, Verifier
from tests.training import Task, batches, fit

FACTORS = (0.0, -1.0, 0.75, 1.25)


def images(name):
    return lambda: (torchvision.models.get_model(name), [torch.randn(32, 3, 224, 224)])


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False)), [torch.randint(50257, (4, 512))]


def sd_unet():
    from diffusers import UNet2DConditionModel

    inputs = [torch.randn(4, 4, 64, 64), torch.randint(1000, (4,)), torch.randn(4, 77, 768)]
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768), inputs


def small_resnet():
    """Deep enough for eager's own rounding to swamp its gradients."""

    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64)

        def forward(self, x):
            return self.norm(self.conv(x)).relu()

    return nn.Sequential(*(Unit() for _ in range(16))), [torch.randn(8, 64, 6, 6)]


REAL_SIZE = {name: images(name) for name in ("resnet50", "efficientnet_b0", "vit_b_16")} | {"gpt2": gpt2, "sd": sd_unet}


def prepared(make, device, backend):
    """As in a run's third step: some models start with a layer of zeros."""
    torch.manual_seed(0)
    with torch.device(device):
        model, arguments = make()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            output = tensors_in(model(*arguments))[0]
        output.backward(torch.randn_like(output))
        optimizer.step()
        optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        method, inputs = Method(model, "forward"), CallInputs.of(tuple(arguments), {}, arguments[0].device)
        analyze_call(method, "model", inputs)  # libraries fill caches
        _, analysis = analyze_call(method, "model", inputs)
    assert analysis.obstacle is None
    (options,) = parse_options({"backend": backend}).region_options
    spec = CallSpec(method, "model", options, inputs.global_state, analysis, dynamic=False)
    sample, place = Sample(inputs, analysis.differentiable_outputs), inputs.tensors[0].device
    verifier = Verifier(spec, sample, place)
    program = ProgramBuilder(place).build(spec, CompileConfig(compiler=True, cuda_graph=device == "cuda")).program
    compile_program(program, spec, sample)
    assert program.last_subgraph is not None
    return verifier, program


@contextmanager
def wrong_output(program, index, factor):
    holder, name, block = honest = program._stand_ins[index]

    def wrong(*args, **kwargs):
        result = block(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    plain, program._plain, program._stand_ins[index] = program._plain, None, (holder, name, wrong)
    yield
    program._plain, program._stand_ins[index] = plain, honest


@contextmanager
def wrong_gradient(program, index, factor):
    def wrong(*args):
        gradients = type(program).differentiate(program, *args)
        gradients[index - len(program.trainable)] *= factor
        return gradients

    program.differentiate = wrong
    yield
    del program.differentiate


def spread(indices, count):
    return [indices[(len(indices) - 1) * each // (count - 1)] for each in range(count)]


def assert_faults_are_caught(verifier, program, places):
    verdict = verifier.check(program, program.forward)
    assert verdict.doubt is None, str(verdict.doubt)
    blocks = [
        index for index, (holder, *_) in enumerate(program._stand_ins) if holder is not vars(program.method.module)
    ]
    blocks = [index for index in blocks if program._stand_ins[index][2].__name__ == "block"]
    names = {id(each): name for name, each in program.method.module.named_parameters()}
    weights = [index for index, each in enumerate(program.trainable) if names[id(each)].endswith("weight")]
    for plant, indices in ((wrong_output, blocks), (wrong_gradient, weights)):
        for index in spread(indices, places):
            for factor in FACTORS:
                with plant(program, index, factor), pytest.raises(Mismatch):
                    print(plant.__name__, index, factor, verifier.check(program, program.forward))


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_SIZE)
def test_faults_are_caught_at_real_size(name):
    assert_faults_are_caught(*prepared(REAL_SIZE[name], "cuda", "inductor"), places=3)


def test_faults_are_caught_where_end_to_end_they_would_not_be():
    verifier, program = prepared(small_resnet, "cpu", "aot_eager")
    assert_faults_are_caught(verifier, program, places=2)
    verifier._blocks = {}
    with wrong_gradient(program, 0, 1.25):
        assert "could hide a fault" in str(verifier.check(program, program.forward).doubt)


def test_a_check_that_could_hide_a_fault_is_reported_as_inconclusive():
    def rounding_elsewhere(graph, example_inputs):
        return lambda x, *rest: graph(x * 1.004, *rest)

    def make():  # no blocks to check one by one
        layers = [layer for _ in range(24) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
        return Task(nn.Sequential(nn.Flatten(), nn.Linear(108, 32), *layers, nn.Linear(32, 2)))

    fast = fit(make, FastPath(backend=rounding_elsewhere), data=batches([16] * 4), precision="bf16-mixed")
    assert (fast.region()["status"], fast.region()["verified"]) == ("active", False)
    assert "inconclusive" in repr(fast.fastpath.report()) and "agreement" not in repr(fast.fastpath.report())
    assert "could hide a fault" in fast.skipped("a conclusive verification")
