"""Plain PyTorch, Fabric and the Hugging Face Trainer."""

import copy
import gc
import weakref
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath, accelerate, backends
from lightning_fastpath.api import report
from lightning_fastpath.errors import FastPathWarning
from lightning_fastpath.metrics.timing import StepClock
from lightning_fastpath.runtime.entry import CacheEntry
from tests.training import ConvNet, Scalars, Task, assert_same_weights, batches

pytestmark = pytest.mark.filterwarnings("error::lightning_fastpath.errors.FastPathWarning")


@pytest.fixture
def costs(clock, monkeypatch):
    """The loop adds 100 ms for each step. A fast call of a module adds what is listed for its class."""
    added, run = {}, CacheEntry._run

    def costly(self, *args):
        clock.now += added.get(type(self.spec.method.module), 0) / 1e3
        return run(self, *args)

    monkeypatch.setattr(CacheEntry, "_run", costly)
    monkeypatch.setattr(StepClock, "_mark", lambda self: clock.now)
    monkeypatch.setitem(backends.BACKENDS, "inductor", lambda options: lambda graph, inputs: graph.forward)
    return added


def seeded(make=ConvNet):
    torch.manual_seed(0)
    return make()


def train(net, device="cpu", steps=8, clock=None, accumulate=1, optimizers=None):
    optimizers = optimizers or [torch.optim.AdamW(net.parameters(), lr=1e-3, eps=1e-3)]
    for index, (x, y) in enumerate(batches((4,) * steps * accumulate), 1):
        F.mse_loss(net(x.to(device)), y.to(device)).backward()
        if clock:
            clock.now += 0.1 / accumulate
        for optimizer in () if index % accumulate else optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return net


def rewrites(module):
    return {each.name: each.count for each in report(module).rewrites}


def test_a_plain_loop_gets_the_fused_optimizer_the_ab_test_throughput_and_a_report(target, costs, clock, capsys):
    device, rows, costs[ConvNet], hooks = target.accelerator, [], -25, len(_global_optimizer_post_hooks)
    fast = accelerate(seeded().to(device), throughput=lambda scalars, step: rows.append((step, scalars)))
    assert_same_weights(train(fast, device, 20, clock, 2), train(seeded().to(device), device, 20, accumulate=2), 1e-4)
    (region,), summary = report(fast).regions, report(fast).summary
    assert region.fast_calls == 40 - 2 - 10 and region.cuda_graph == target.graphs
    assert (summary.step_ms, summary.speed_up) == pytest.approx((50, 2)) and rewrites(fast)["fused_optimizer"] == 1
    assert [step for step, _ in rows] == list(range(20))
    assert rows[-1][1]["fastpath/samples_per_sec"] == pytest.approx(8 / 0.05)
    assert capsys.readouterr().out.count("2.00x") >= 1 and len(_global_optimizer_post_hooks) <= hooks


def test_what_loses_in_a_plain_loop_is_dropped(costs, clock):
    costs[ConvNet] = 40
    fast = train(accelerate(seeded()), steps=80, clock=clock)
    assert "gains nothing" in report(fast).regions[0].reason and "gains nothing" in report(fast).skipped[-1].reason
    assert_same_weights(fast, train(seeded(), steps=80), 1e-4)


def test_two_modules_of_one_loop_are_tested_one_after_the_other(costs, clock):
    class Head(nn.Linear):
        pass

    costs.update({ConvNet: -50, Head: 40})
    abandoned = train(accelerate(seeded()), steps=5, clock=clock)  # in the middle of its own test
    body, head = accelerate(seeded(), optimizer=False), accelerate(Head(2, 2), optimizer=False)
    train(nn.Sequential(body, head), steps=60, clock=clock)
    assert [report(each).regions[0].status for each in (abandoned, body, head)] == ["active", "active", "fallback"]
    assert report(body).summary.speed_up == pytest.approx(140 / 90)


def test_each_optimizer_of_the_module_is_fused_and_no_other():
    def run(net):
        other = nn.Linear(2, 2)
        groups = net.stem, net.blocks, net.head, other
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in groups]
        train(nn.Sequential(net, other), optimizers=optimizers)
        return net, optimizers

    (fast, optimizers), (plain, _) = run(accelerate(seeded(), backend="eager")), run(seeded())
    assert_same_weights(fast, plain)
    assert rewrites(fast)["fused_optimizer"] == 3
    assert ["_init_group" in vars(each) for each in optimizers] == [True, True, True, False]


def test_without_the_fused_optimizer_a_plain_loop_has_eagers_bits():
    assert_same_weights(train(accelerate(seeded(), backend="eager", optimizer=False)), train(seeded()), 0)


def test_an_optimizer_keeps_no_module_alive_and_no_hook_is_left():
    gc.collect()
    hooks, net = len(_global_optimizer_post_hooks), accelerate(seeded(), backend="eager")
    train(net, optimizers=[optimizer := torch.optim.SGD(net.head.parameters())])  # so the search is still on
    assert len(_global_optimizer_post_hooks) == hooks + 1
    gone, net = weakref.ref(net), None
    gc.collect()
    assert gone() is None and len(_global_optimizer_post_hooks) == hooks and not optimizer._optimizer_step_post_hooks


def test_a_checkpoint_around_the_module_does_not_double_its_samples():
    rows = []
    net = accelerate(seeded(), backend="eager", throughput=lambda scalars, step: rows.append(scalars))
    optimizers = [torch.optim.SGD(net.parameters())]
    train(partial(checkpoint, net, use_reentrant=False), optimizers=optimizers)
    report(net)
    assert [round(row["fastpath/samples_per_sec"] * row["fastpath/step_time_ms"] / 1e3) for row in rows] == [4] * 8


def test_the_users_own_compile_around_it_trains_as_before():
    def run(net):
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.05)]
        train(torch.compile(net, backend="eager"), optimizers=optimizers)
        return net

    assert_same_weights(fast := run(accelerate(seeded(), backend="aot_eager")), run(seeded()))
    assert (report(fast).regions[0].fast_calls, report(fast).regions[0].compiled_blocks) == (6, 2)


@pytest.mark.gpu
def test_the_users_own_graph_of_the_whole_step_trains_as_before():
    def run(net):
        optimizer = torch.optim.AdamW(net.parameters(), eps=1e-3, capturable=True)
        x, stream, graph = torch.ones(4, 3, 6, 6, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        for context in [*[torch.cuda.stream(stream)] * 3, torch.cuda.graph(graph, stream=stream)]:
            optimizer.zero_grad()
            with context:
                net(x).square().mean().backward()
                optimizer.step()
        for _ in range(4):
            graph.replay()
        return net

    assert_same_weights(run(accelerate(seeded().cuda(), backend="eager")), run(seeded().cuda()), 1e-4)


def test_evaluation_between_steps_is_not_counted(costs, clock):
    net, costs[ConvNet] = accelerate(seeded()), -50
    optimizers = [torch.optim.SGD(net.parameters())]
    for _ in range(20):
        train(net.train(), steps=1, clock=clock, optimizers=optimizers)
        with torch.inference_mode():
            net.eval()(torch.ones(1, 3, 6, 6))
        clock.now += 3
    assert (report(net).summary.step_ms, report(net).summary.validation_s) == pytest.approx((50, 57))


class WithLoss(ConvNet):
    """Its loss derives from its other output, as a transformers model's does."""

    def forward(self, x, y):
        return {"logits": (logits := super().forward(x)), "loss": F.mse_loss(logits.float(), y)}


def in_fabric(how, accelerator):
    plugin, logger = FastPath(backend="aot_eager"), Scalars()
    callbacks = [plugin] if how == "callback" else []
    fabric = L.Fabric(accelerator=accelerator, devices=1, precision="bf16-mixed", callbacks=callbacks, loggers=[logger])
    net = seeded(WithLoss)
    if how == "before":
        accelerate(net, backend="aot_eager")
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.05))
    if how == "after":
        assert accelerate(model, backend="aot_eager") is model
    for x, y in fabric.to_device(list(batches())):
        fabric.backward(model(x, y)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        fabric.call("on_train_batch_end", "a loop's own arguments")
    return model, plugin, logger


@pytest.mark.parametrize("how", ["before", "after", "callback"])
def test_fabric(target, how):
    (fast, plugin, logger), (plain, *_) = in_fabric(how, target.accelerator), in_fabric(None, target.accelerator)
    assert_same_weights(fast, plain, 1e-2)
    found = plugin.report() if how == "callback" else report(fast)
    (region,) = found.regions
    assert (region.status, region.dtype, region.cuda_graph) == ("active", "bfloat16", target.graphs)
    assert region.fast_calls >= 5 and rewrites(fast)["fused_optimizer"] == 1
    assert not [row for row in found.skipped if row.what == "some backward passes"]
    assert len(logger.series("fastpath/step_time_ms")) == (8 if how == "callback" else 0)


def test_fabric_with_a_lightning_modules_training_step(target):
    def run(callbacks):
        fabric, task = L.Fabric(accelerator=target.accelerator, devices=1, callbacks=callbacks), seeded(Task)
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        for index, batch in enumerate(fabric.to_device(list(batches()))):
            fabric.backward(model.training_step(batch, index))
            optimizer.step()
            optimizer.zero_grad()
        return task

    fast, plain = run([plugin := FastPath(backend="eager")]), run([])
    assert_same_weights(fast, plain)
    assert len(fast.losses) == 8 and [(each.path, each.fast_calls) for each in plugin.report().regions] == [("net", 6)]


def test_fabric_warns_where_it_cannot_show_its_callbacks_the_module():
    fabric = L.Fabric(accelerator="cpu", callbacks=[plugin := FastPath()])
    model = fabric.setup_module(ConvNet())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters()))
    with pytest.warns(FastPathWarning, match="After `setup_module`, give the module to `accelerate`"):
        optimizer.step()
    optimizer.step()
    assert "setup_module" in str(plugin.report())


def under_hugging_face(how, accelerator):
    transformers = pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = seeded(lambda: transformers.GPT2LMHeadModel(config))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (32, 8))]
    arguments = transformers.TrainingArguments(
        "out", bf16=True, use_cpu=accelerator == "cpu", per_device_train_batch_size=4, num_train_epochs=1,
        optim="sgd", learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip

    class Late(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            accelerate(model, backend="aot_eager")

    if how == "before":
        accelerate(model, backend="aot_eager")
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Late()] * (how == "in training"))
    if how == "after":
        accelerate(trainer.model, backend="aot_eager")
    trainer.train()
    trainer.save_model()
    return model


@pytest.mark.parametrize("how", ["before", "after", "in training"])
def test_the_hugging_face_trainer_in_bf16(target, how):
    fast, plain = under_hugging_face(how, target.accelerator), under_hugging_face(None, target.accelerator)
    assert_same_weights(fast, plain, 2e-3)
    (region,) = report(fast).regions
    assert (region.status, region.cuda_graph) == ("active", target.graphs), report(fast)
    assert region.fast_calls >= 5 and "bfloat16" in region.dtype and report(fast).summary.warm_up_s

    twin = copy.deepcopy(fast).eval()
    nn.init.zeros_(twin.lm_head.weight)
    assert not twin(torch.ones(1, 4, dtype=torch.long, device=target.accelerator)).logits.any()
