"""The benchmark's everyday models, made small. Each trains as in eager, from the graphs that it is meant to get."""

import itertools
import sys
import traceback
from pathlib import Path

import numpy
import pytest
import torch

from benchmarks.batches import batches_of
from benchmarks.everyday import EVERYDAY
from tests.training import compare, prepare_target

REPLAYED = {
    "lora": {"model"},
    "moe": {"model"},
    "whisper": {"model.model.encoder"},
    "detr": {"model.model"},
    "faster-rcnn": {"model.backbone"},
    "dino": {"student_backbone", "student_head", "teacher_backbone", "teacher_head"},
    "dcgan": {"generator", "discriminator"},
    "lstm": {"model"},
    "wav2vec2": set(),
    "gnn": set(),
}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


def train(name, target, backend, steps=11, repeats=1, change=lambda module: None):
    def make():
        numpy.random.seed(0)
        module = EVERYDAY[name](small=True).module
        module.losses = []
        module.on_train_batch_end = lambda outputs, *_: module.losses.append(outputs["loss"].float())
        if module.automatic_optimization:
            module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=1e-3)
        change(module)
        return module

    batches = list(itertools.islice(batches_of(EVERYDAY[name](small=True), torch.device("cpu")), steps))
    data = torch.utils.data.DataLoader(batches * repeats, batch_size=None, collate_fn=lambda batch: batch)
    options, warns = {"backend": backend, "channels_last": False}, name == "wav2vec2"  # it draws its masks from NumPy
    return compare(make, target, options, 5e-3, warns, data=data)


@pytest.mark.parametrize("name", REPLAYED)
def test_a_model_is_replayed_where_it_can_be(target, name):
    regions = train(name, target, "eager").report["regions"]
    assert {each["path"] for each in regions if each["graph_replays"]} >= REPLAYED[name]
    assert 0 < sum(each["fast_calls"] > 0 for each in regions) <= 4


def test_a_layer_that_was_dropped_from_the_verified_call_runs_compiled_too(target):
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeedForward

    in_eager, feed_forward = [], Wav2Vec2FeedForward.forward.__code__

    def watch(frame, event, _):
        if event == "call" and frame.f_code is feed_forward:
            callers = {Path(each.filename).stem for each in traceback.extract_stack(frame)}
            if "runners" in callers and "audit" not in callers:
                in_eager.append(callers)

    def change(module):
        module.model.config.layerdrop = 0.5
        module.on_train_batch_start = lambda batch, index: sys.setprofile(watch if index >= 12 else None)
        module.on_train_end = lambda: sys.setprofile(None)

    try:
        fast = train("wav2vec2", target, "aot_eager", steps=20, change=change)
    finally:
        sys.setprofile(None)
    assert fast.region("model.wav2vec2.encoder")["fast_calls"] > 8 and not in_eager


def test_checkpointed_layers_with_dropout_are_compiled_and_replayed(target):
    fast = train("lora", target, "aot_eager", steps=1, repeats=7)
    assert fast.region("model")["compiled_blocks"] == 2 and fast.region("model")["graph_replays"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "rewrite"), [("moe", "grouped_matmul"), ("lstm", "fused_optimizer")])
def test_inductor_compiles_around_what_it_has_to_step_over(name, rewrite):
    fast = train(name, prepare_target("cuda", None), "inductor")
    assert fast.region("model")["compiled_blocks"] and fast.region("model")["graph_replays"] and fast.rewrites[rewrite]
