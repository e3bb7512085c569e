import random

import pytest
import torch
from torch.nn import functional as F

from lightning_fastpath.kernels import head_loss as ops
from lightning_fastpath.partition import blocks
from lightning_fastpath.rewrites import head_loss
from lightning_fastpath.workers import pool
from tests.rewrites.test_graph_passes import rewritten
from tests.runtime.test_background import Watch, cold, submitted
from tests.training import Task, batches, compare, prepare_target, take_any_device_for_a_gpu

__all__ = ["cold", "submitted"]


@pytest.fixture
def everywhere(monkeypatch):
    pytest.importorskip("triton")
    take_any_device_for_a_gpu(monkeypatch, head_loss)
    monkeypatch.setattr(head_loss, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(head_loss, "MIN_CLASSES", 0)
    monkeypatch.setattr(blocks, "LARGE_HEAD", 1 << 10)
    monkeypatch.setattr(ops, "SLICE_ELEMENTS", 1 << 10)


def errors(x, weight, bias, targets, averages=True, reads=("loss",)):
    """Against a wider dtype, of the kernels and of torch: in the loss, the logits, and the three gradients."""
    width, direction = len(weight), torch.randn(*x.shape[:-1], len(weight), device=x.device) / len(weight)

    def by_kernels(x, weight, bias):
        padded = F.pad(weight, (0, 0, 0, -width % 8)), F.pad(bias, (0, -width % 8))
        return ops.head_loss(x, *padded, targets, width, -100, averages)

    def by_torch(x, weight, bias):
        rows = (logits := F.linear(x, weight, bias)).flatten(0, -2)
        return logits, F.cross_entropy(rows.float(), targets, reduction="mean" if averages else "sum")

    def results(function, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in (x, weight, bias)]
        logits, loss = function(*leaves)
        total = sum(3 * loss if each == "loss" else (logits * direction).sum() for each in reads)
        return loss.detach(), logits.detach(), *torch.autograd.grad(total, leaves)

    exact = results(by_torch, torch.float32)
    found = (results(function, x.dtype) for function in (by_kernels, by_torch))
    return [[((a - b).norm() / b.norm()).item() for a, b in zip(each, exact, strict=True)] for each in found]


@pytest.mark.parametrize("seed", range(9))
def test_it_is_as_exact_as_torch(kernel_device, everywhere, seed):
    choose = random.Random(seed)
    shape, width = choose.choice([(5,), (2, 3)]), choose.choice([3, 256, 601, 4099])
    x, weight, bias = (torch.randn(each, device=kernel_device).half() for each in ((*shape, 16), (width, 16), width))
    targets = torch.randint(width, shape, device=kernel_device).flatten()
    targets[:2] = torch.tensor([-100, width - 1])
    reads = [("loss",), ("logits",), ("loss", "logits")][seed % 3]
    for ours, torchs in zip(*errors(x, weight, bias, targets, seed % 2 == 0, reads), strict=True):
        assert ours <= 2 * torchs + 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("width", [50257, 151936])
def test_a_real_vocabulary_is_as_exact_as_torch(width):
    x, weight, bias = (torch.randn(each, device="cuda").bfloat16() for each in ((1024, 896), (width, 896), width))
    for ours, torchs in zip(*errors(x, weight / 16, bias, torch.randint(width, [1024], device="cuda")), strict=True):
        assert ours <= 1.05 * torchs + 1e-6


@pytest.mark.parametrize("kind", ["all ignored", "masked classes", "huge", "nan"])
def test_extremes_give_what_torch_gives(kernel_device, kind):
    x, weight, bias = (torch.randn(each, device=kernel_device).half() for each in ((3, 8), (4200, 8), 4200))
    targets = torch.full([3], -100 if kind == "all ignored" else 4199, device=kernel_device)
    bias[:4100] = {"masked classes": -torch.inf, "huge": 6e4, "nan": torch.nan}.get(kind, 0)
    x.requires_grad_()
    pair = (
        ops.head_loss(x, weight, bias, targets, 4200, -100, True)[1],
        F.cross_entropy(F.linear(x, weight, bias).float(), targets),
    )
    torch.testing.assert_close(
        *((each.half(), *torch.autograd.grad(each, x)) for each in pair), equal_nan=True, rtol=1e-2, atol=1e-2
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there it ends the process, as in eager")
@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_class_that_does_not_exist_is_refused(everywhere, wrong):
    with pytest.raises(RuntimeError, match="out of bounds"):
        ops.head_loss(torch.ones(1, 8).half(), torch.ones(8, 8).half(), None, torch.tensor([wrong]), 5, -100, True)


FORMS = {
    "plain": (lambda h, y: F.cross_entropy(h.view(-1, 11), y), 1),
    "in fp32, and scaled": (lambda h, y: F.cross_entropy(h.float().flatten(0, 1), y, reduction="sum") / y.sum() + 1, 1),
    "another ignored class": (lambda h, y: F.cross_entropy(h.reshape(6, 11), y, ignore_index=2), 1),
    "smoothed": (lambda h, y: F.cross_entropy(h.view(-1, 11), y, label_smoothing=0.1), 0),
    "weighted": (lambda h, y: F.cross_entropy(h.view(-1, 11), y, torch.arange(11).to(h)), 0),
    "for each row": (lambda h, y: F.cross_entropy(h.view(-1, 11), y, reduction="none"), 0),
    "other rows": (lambda h, y: F.cross_entropy(h.view(-1, 22), y[:3]), 0),
    "transposed": (lambda h, y: F.cross_entropy(h.transpose(0, 1).reshape(6, 11), y), 0),
    "probabilities": (lambda h, y: F.cross_entropy(h.view(-1, 11), F.one_hot(y, 11).to(h)), 0),
    "another reader": (lambda h, y: F.cross_entropy(h.view(-1, 11), y) + h.mean(), 0),
    "more follows": (lambda h, y: F.cross_entropy(h.view(-1, 11), y).exp(), 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_applies_only_to_a_plain_loss_of_the_heads_rows(kernel_device, everywhere, form):
    (loss, count), targets = FORMS[form], torch.arange(6, device=kernel_device)
    inputs = [torch.randn(shape, device=kernel_device).half().requires_grad_() for shape in [(2, 3, 8), (11, 8), 11]]
    counts, _ = rewritten(
        head_loss.fuse_head_losses, lambda *each: loss(F.linear(*each), targets), *inputs, tolerance=1e-2
    )
    assert counts.get("head_loss", 0) == count


def scaled_without_gradients(x, weight, bias, loss):
    total = loss(F.linear(x, weight, bias))
    with torch.no_grad():
        scale = 1 / total
    return total * scale


def only_logged(x, weight, bias, loss):
    logits = F.linear(x, weight, bias)
    with torch.no_grad():
        logged = loss(logits)
    return logged * x.mean() + weight.mean() + bias.mean()


def input_written_later(x, weight, bias, loss):
    total = loss(F.linear(hidden := x * 2, weight.detach(), bias))
    return total + hidden.mul_(3).mean() + weight.mean()


def bias_written_later(x, weight, bias, loss):
    total = loss(F.linear(x, weight, shift := bias * 2))
    shift[:4] = 9
    return total


def summand_written_later(x, weight, bias, loss):
    total = loss(F.linear(x, weight, bias)) + (penalty := x.square().mean())
    penalty *= 5
    return total


@pytest.mark.parametrize(
    "step", [scaled_without_gradients, only_logged, input_written_later, bias_written_later, summand_written_later]
)
def test_it_is_not_moved_past_a_write_or_out_of_no_grad(kernel_device, everywhere, step):
    targets = torch.arange(6, device=kernel_device)
    inputs = [torch.randn(shape, device=kernel_device).half().requires_grad_() for shape in [(6, 8), (16, 8), 16]]

    def run(*operands):
        return step(*operands, lambda logits: F.cross_entropy(logits, targets))

    assert not rewritten(head_loss.fuse_head_losses, run, *inputs, tolerance=1e-2)[0]


def test_slices_of_one_buffer_and_earlier_writes_do_not_stop_it(kernel_device, everywhere):
    def step(x, weight, bias):
        return F.cross_entropy(F.linear((x * 2).add_(1), weight, bias), targets)

    targets, flat = torch.arange(6, device=kernel_device), torch.randn(192, device=kernel_device).half()
    inputs = [each.detach().requires_grad_() for each in (flat[:48].view(6, 8), flat[48:176].view(16, 8), flat[176:])]
    assert rewritten(head_loss.fuse_head_losses, step, *inputs, tolerance=1e-2)[0] == {"head_loss": 1}


def test_it_is_not_moved_to_where_gradients_are_off(kernel_device, everywhere):
    def step(x, weight):
        with torch.enable_grad():
            return F.cross_entropy(F.linear(x, weight, None), targets)

    targets = torch.arange(6, device=kernel_device)
    inputs = [torch.randn(shape, device=kernel_device).half().requires_grad_() for shape in [(6, 8), (16, 8)]]
    with torch.no_grad():
        assert not rewritten(head_loss.fuse_head_losses, step, *inputs, tolerance=1e-2)[0]


class Language(Task):
    """``reads`` gives the step's loss from the model's output."""

    def __init__(self, reads=lambda output, step: output.loss, vocabulary=301, family="qwen2"):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            family, vocab_size=vocabulary, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes
        )
        super().__init__(transformers.AutoModelForCausalLM.from_config(config))
        self.reads, self.kept = reads, []

    def loss(self, x, y):
        tokens = (x.flatten(1)[:, :4].abs() * 50).long()
        output = self.net(tokens, labels=tokens.masked_fill(tokens % 3 == 0, -100))
        self.kept.append((output.logits.detach(), output.logits.detach().clone()))
        return self.reads(output, self.global_step)


READS = {
    "the loss": lambda output, step: output.loss,
    "both": lambda output, step: output.loss + 30 * output.logits.float().square().mean(),
    "both from one step on": lambda output, step: output.loss + (30 * output.logits.square().mean() if step > 4 else 0),
}
IN_16_BITS = {"tolerance": 2e-2, "precision": "bf16-mixed", "data": batches((4,) * 6)}


@pytest.mark.parametrize("reads", READS)
def test_a_librarys_language_model_trains_as_in_eager(target, everywhere, reads):
    fast = compare(lambda: Language(READS[reads]), target, {"backend": "aot_eager"}, **IN_16_BITS)
    fast.assert_fast(target)
    assert fast.rewrites["head_loss"] == 1
    assert all(torch.equal(*pair) for pair in fast.model.kept)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_so_does_one_inside_its_adapters(target, everywhere, checkpoints):
    peft = pytest.importorskip("peft")

    def adapted():
        task = Language(family="llama")
        if checkpoints:
            task.net.gradient_checkpointing_enable()
        adapters = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
        task.net = peft.get_peft_model(task.net, adapters)
        return task

    fast = compare(adapted, target, {"backend": "aot_eager"}, **IN_16_BITS)
    fast.assert_fast(target)
    assert fast.rewrites["head_loss"] == 1 and not fast.cause("left to eager")


@pytest.mark.parametrize("backend", ["inductor", "thunder"])
def test_each_compiler_trains_with_it(device, everywhere, monkeypatch, backend):
    pytest.importorskip(f"lightning_fastpath.backends.{backend}")
    target = prepare_target(device, monkeypatch)
    fast = compare(lambda: Language(vocabulary=304, family="llama"), target, {"backend": backend}, **IN_16_BITS)
    assert fast.rewrites["head_loss"] == 1


@pytest.mark.workers
def test_a_worker_compiles_what_comes_before_it(everywhere, cold, submitted, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    arguments = {**IN_16_BITS, "data": batches((4,) * 10), "callbacks": lambda: [Watch(submitted, until=0)]}
    fast = compare(Language, prepare_target("simulated", monkeypatch), {"backend": "inductor"}, **arguments)
    assert {each.result() for each in submitted} == {pool.Outcome.CACHED} and fast.rewrites["head_loss"]


def test_a_slice_with_wrong_targets_would_be_refused(everywhere, monkeypatch):
    from lightning_fastpath.kernels.head_loss import kernel

    def shifted(logits, sums, targets, *others, backward=kernel.backward):
        backward(logits, sums, targets + 1, *others)

    monkeypatch.setattr(kernel, "backward", shifted)
    assert "head_loss" not in compare(Language, options={"backend": "aot_eager"}, warns=1, **IN_16_BITS).rewrites
