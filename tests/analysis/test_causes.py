"""Each known cause of a slow run is named where it is present, and only there."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_fastpath import FastPath, accelerate
from lightning_fastpath.api import report
from lightning_fastpath.metrics import summary
from tests.training import Block, ConvNet, Target, Task, batches, fit


def causes(make_model, backend="eager", **arguments):
    run = fit(make_model, FastPath(backend=backend), **arguments)
    return {row["what"]: row["reason"] for row in run.report["causes"] if row["what"] != "data loader"}


def feeding(change):
    class Feeding(Task):
        def loss(self, x, y):
            return super().loss(change(x) if self.global_step % 2 else x, y)

    return Feeding


def test_a_plain_run_has_none(device):
    assert not causes(Task, precision="bf16-mixed", target=Target(device))


def test_a_sliced_batch_among_stacked_ones():
    def sliced(x):
        return torch.cat([x, x], -1)[..., :6]

    assert "copy" not in causes(feeding(sliced))  # the step has made it, so no loader could stack it
    pairs = [(sliced(x) if index % 2 else x, y) for index, (x, y) in enumerate(batches())]
    found = causes(Task, data=torch.utils.data.DataLoader(pairs, batch_size=None))
    assert "is a slice with gaps" in found["copy"]
    assert "[108, 36, 6, 1]" in found["recompile"] and "[216, 72, 12, 1]" in found["recompile"]


def test_a_batch_of_another_dtype():
    found = causes(feeding(torch.Tensor.bfloat16), precision="bf16-mixed")
    assert list(found) == ["recompile"] and "as bfloat16 and as float32" in found["recompile"]


class Attending(Block):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[super().forward(x).transpose(1, 3).contiguous()] * 3).transpose(1, 3)


def test_attention_on_the_math_path(device):
    arguments = {"precision": "bf16-mixed", "target": Target(device)}
    assert not causes(lambda: Task(ConvNet(Attending)), **arguments)
    with sdpa_kernel(SDPBackend.MATH):
        assert "math path" in causes(lambda: Task(ConvNet(Attending)), **arguments)["slow attention"]


def test_a_block_in_fp32():
    class Wide(Block):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    found = causes(lambda: Task(ConvNet(Wide)), precision="bf16-mixed")
    assert list(found) == ["fp32"] and "bf16-mixed" not in found["fp32"]
    assert found["fp32"].endswith(f"training.py:{Block.forward.__code__.co_firstlineno + 1}")


def test_rotary_angles_in_fp32_are_none():
    transformers = pytest.importorskip("transformers")

    class Language(Task):
        def loss(self, x, y):
            return self.net(torch.ones(2, 8, dtype=torch.long)).last_hidden_state.float().square().mean()

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=8, num_hidden_layers=1, use_cache=False, **sizes)
    assert "fp32" not in causes(lambda: Language(transformers.Qwen2Model(config)), precision="bf16-mixed")


def test_too_many_threads(monkeypatch):
    monkeypatch.setattr(summary, "usable_cores", lambda: 1)
    torch.set_num_threads(3)
    try:
        assert "OMP_NUM_THREADS=1" in causes(Task)["too many threads"]
    finally:
        torch.set_num_threads(1)


def test_a_line_that_dynamo_cannot_trace():
    class Broken(Block):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.tanh()

    line = Broken.forward.__code__.co_firstlineno + 2
    assert f"line {line} of test_causes.py" in causes(lambda: Task(ConvNet(Broken)), "aot_eager")["left to eager"]


def test_an_operator_that_inductor_has_no_code_for(device):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)[:, :1] + torch.histc(x, 2)[0] / 400)

    found = causes(lambda: Task(Counting(1, 2)), "inductor", target=Target(device))
    assert found["left to eager"] == "the backend does not compile histc"


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_run_in_fp32_on_a_gpu(device):
    assert list(causes(Task, target=Target(device))) == ["fp32"]


def test_a_warning_does_not_cut_a_block_and_is_still_issued():
    class Warns(Block):
        def forward(self, x):
            x = super().forward(x)
            warnings.warn("slow path", UserWarning, stacklevel=1)
            return x.tanh()

    net = accelerate(ConvNet(Warns), backend="aot_eager")
    with pytest.warns(UserWarning, match="slow path"):
        for _ in range(4):
            net(torch.ones(1, 3, 6, 6))
    assert report(net).regions[0].compiled_blocks == 2 and not report(net).causes
