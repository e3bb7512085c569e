"""Small models from diffusers, transformers and vit-pytorch."""

import pytest
import torch
from torch.nn import functional as F

from lightning_fastpath.partition import blocks
from lightning_fastpath.rewrites.padded_heads import PaddedHeads, pad_heads
from tests.training import Target, Task, apply_on_any_device, batches, compare

COMPILED = {"backend": "aot_eager"}


def loader(make_batch, steps=6):
    torch.manual_seed(1)
    return torch.utils.data.DataLoader([make_batch() for _ in range(steps)], batch_size=None)


def diffusion(checkpointing=False):
    pytest.importorskip("diffusers")
    from examples.latent_diffusion import build, model_config

    model, _ = build(model_config("tiny").model)
    if checkpointing:
        model.unet.enable_gradient_checkpointing()
    model.losses = []
    model.on_train_batch_end = lambda outputs, *_: model.losses.append(outputs["loss"])
    model.configure_optimizers = lambda: torch.optim.SGD(model.unet.parameters(), lr=0.05)
    return model


def photographs():
    return loader(lambda: {"image": torch.randn(1, 3, 8, 8), "tokens": torch.randint(256, (1, 7))}, steps=4)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_latent_diffusion_gets_every_rewrite(kernel_device, monkeypatch, backend):
    from tests import simulated_graphs

    if kernel_device == "cpu":
        simulated_graphs.install(monkeypatch)
    target = Target(kernel_device, graphs=True)
    options = {"backend": backend, "strict": True}
    if kernel_device == "cpu":
        options |= {"regions": [{"path": "vae", "group_norm": "triton"}, "text_encoder", "unet"]}
    fast = compare(diffusion, target, options, 2e-2, data=photographs(), precision="bf16-mixed")
    for path in ("vae.encode", "text_encoder", "unet"):
        fast.assert_fast(target, path)
        assert fast.region(path)["dtype"] == "bfloat16"
        assert (fast.region(path)["compiled_blocks"] > 1) == (backend != "eager")
    norms, pairs = (10, 9) if kernel_device == "cpu" else (31, 24)
    assert (fast.rewrites["group_norm"], fast.rewrites["group_norm_silu"]) == (norms, pairs)
    assert fast.rewrites["frozen_weights"] > 0 and fast.rewrites["batched_casts"] > 0


def test_latent_diffusion_with_gradient_checkpointing(device):
    fast = compare(lambda: diffusion(checkpointing=True), Target(device), COMPILED, 1e-4, data=photographs())
    fast.assert_fast(Target(device, graphs=device == "cuda"), "unet")


def test_a_language_model_with_dropout(target):
    transformers = pytest.importorskip("transformers")

    class Language(Task):
        def loss(self, tokens):
            return self.net(tokens, labels=tokens, use_cache=False).loss

    def make():
        config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
        return Language(transformers.GPT2LMHeadModel(config).train())

    fast = compare(make, target, COMPILED, 1e-4, data=loader(lambda: [torch.randint(50, (2, 16))]))
    fast.assert_fast(target)
    assert fast.region()["compiled_blocks"] == 2


def test_a_vision_transformer_with_dropout(target):
    deepvit = pytest.importorskip("vit_pytorch.deepvit")

    class Vision(Task):
        def loss(self, x, y):
            return F.cross_entropy(self.net(x), y.argmax(1))

    def make():
        sizes = {"image_size": 6, "patch_size": 2, "num_classes": 2, "dim": 16, "depth": 2, "heads": 4, "mlp_dim": 16}
        return Vision(deepvit.DeepViT(**sizes, dim_head=8, dropout=0.1, emb_dropout=0.1))

    compare(make, target, {"backend": "auto"} if target.accelerator == "cuda" else COMPILED, 2e-4).assert_fast(target)


def test_a_language_models_head_and_loss_are_compiled_around_its_blocks(target, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(blocks, "LARGE_HEAD", 1 << 14)
    apply_on_any_device(monkeypatch, PaddedHeads, pad_heads)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 2051, "use_cache": False}
    graphs = []

    class Language(Task):
        def __init__(self):
            super().__init__(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).train())

        def loss(self, x, y):
            tokens = (x.flatten(1)[:, :8].abs() * 500).long()
            return self.net(tokens, labels=tokens).loss

    def recording(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run = compare(Language, target, {"backend": recording}, tolerance=2e-2, precision="bf16-mixed")
    run.assert_fast(target)
    assert (run.region()["compiled_blocks"], run.rewrites["padded_heads"]) == (3, 1)
    assert sum("cross_entropy" in code and "linear" in code for code in graphs) == 1
    assert sum(code.count("scaled_dot_product_attention(") for code in graphs) == 1
    assert not run.cause("left to eager")
    assert any("is_causal = True" in code for code in graphs)  # in a CUDA graph too, and not a mask written out


def segformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(hidden_dropout_prob=0.1, **sizes))


def raft_encoder():
    raft = pytest.importorskip("torchvision.models.optical_flow.raft")
    return raft.FeatureEncoder(layers=(8,) * 5, norm_layer=torch.nn.InstanceNorm2d)


@pytest.mark.parametrize(("make", "side", "norms"), [(segformer, 64, None), (raft_encoder, 16, 15)])
def test_dropout_and_instance_norms_keep_a_net_channels_last(kernel_device, make, side, norms):
    class Dense(Task):
        def loss(self, x, y):
            return self.net(x)[0].square().mean() / 1000

    options = {**COMPILED, "channels_last": True, "group_norm": "triton"}
    target = Target(kernel_device, graphs=kernel_device == "cuda")
    fast = compare(lambda: Dense(make().train()), target, options, 1e-3, data=batches([2] * 3, side))
    fast.assert_fast(target)
    assert fast.rewrites["channels_last"] and fast.rewrites.get("group_norm") == norms
