"""Everyday models, built the way their libraries build them. A ``small`` one has the same code, and suits a CPU."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch, Part, Supervised, Workload
from benchmarks.everyday_modules import Dcgan, Dino, Forecaster, GraphClassifier
from benchmarks.inputs import draw, own_loss, padding_mask

_IGNORED = -100  # the label that transformers' losses leave out


def lora(small: bool = False, multiple: int = 32) -> Workload:
    """With a ``multiple`` of 1, each batch is as long as its longest text, so lengths recur only by chance."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Qwen2Config

    words, width, inner, layers, heads = (128, 32, 64, 2, 4) if small else (151936, 896, 4864, 24, 14)
    config = Qwen2Config(
        vocab_size=words, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    adapters = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    module = Supervised(get_peft_model(model, adapters), own_loss)
    shortest, longest = (32, 96) if small else (128, 512)

    def padded_to(length: int) -> Batch:
        mask = padding_mask(4, length // 4, draw(length - multiple + 1, length), length)
        tokens = torch.randint(1, words, mask.shape) * mask
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, _IGNORED)}

    parts = (Part("model.base_model.model.model.layers.*", dynamic=True, graphs=False),)
    if multiple == 1:
        return Workload(module, parts, lambda: padded_to(draw(shortest, longest)), batches=8, varies=True, recurs=False)
    lengths = range(shortest, longest + 1, multiple)
    shuffled = itertools.cycle([lengths[index] for index in torch.randperm(len(lengths)).tolist()])
    return Workload(module, parts, lambda: padded_to(next(shuffled)), batches=len(lengths), varies=True)


def moe(small: bool = False) -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    words, width, layers, experts, length = (128, 32, 2, 4, 16) if small else (32000, 512, 8, 8, 512)
    config = MixtralConfig(
        vocab_size=words, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers,
        num_attention_heads=8, num_key_value_heads=2, num_local_experts=experts, output_router_logits=True,
        use_cache=False,
    )  # fmt: skip

    def make_batch() -> Batch:
        tokens = torch.randint(words, (4, length))
        return {"input_ids": tokens, "labels": tokens.clone()}

    parts = (Part("model.model.layers.*"),)
    return Workload(Supervised(MixtralForCausalLM(config), own_loss), parts, make_batch, batches=16)


def whisper(small: bool = False) -> Workload:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    words, width, layers, heads, frames = (128, 32, 2, 2, 60) if small else (51865, 512, 6, 8, 3000)
    clips, fewest, most = (2, 4, 12) if small else (16, 20, 90)
    config = WhisperConfig(
        vocab_size=words, d_model=width, encoder_layers=layers, decoder_layers=layers, encoder_attention_heads=heads,
        decoder_attention_heads=heads, encoder_ffn_dim=4 * width, decoder_ffn_dim=4 * width,
        max_source_positions=frames // 2, pad_token_id=0, bos_token_id=0, eos_token_id=0, decoder_start_token_id=1,
        begin_suppress_tokens=None, use_cache=False,
    )  # fmt: skip

    def make_batch() -> Batch:
        labels = _labels(clips, fewest, draw(fewest, most), words)
        return {"input_features": torch.randn(clips, config.num_mel_bins, frames), "labels": labels}

    # By layer, since the draw for layer drop breaks the graph in the loop over them.
    parts = (Part("model.model.encoder.layers.*"), Part("model.model.decoder.layers.*", dynamic=True, graphs=False))
    module = Supervised(WhisperForConditionalGeneration(config), own_loss)
    return Workload(module, parts, make_batch, batches=16, varies=True)


def wav2vec2(small: bool = False) -> Workload:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {
        "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2,
        "conv_dim": (8,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2,
    }  # fmt: skip
    config = Wav2Vec2Config(ctc_loss_reduction="mean", **(sizes if small else {}))
    clips, shortest, longest = (2, 12_000, 24_000) if small else (8, 64_000, 160_000)  # at 16 kHz

    def make_batch() -> Batch:
        """The base model is trained on silence for padding, with no attention mask."""
        length = draw(shortest, longest)
        audio = torch.randn(clips, length) * padding_mask(clips, shortest, length, length)
        letters = length // 1300  # 12 a second
        return {"input_values": audio, "labels": _labels(clips, letters // 2, letters, config.vocab_size)}

    parts = (Part("model.wav2vec2.encoder.layers.*", dynamic=True, graphs=False),)
    module = Supervised(Wav2Vec2ForCTC(config), own_loss)
    return Workload(module, parts, make_batch, batches=12, varies=True, recurs=False)


def detr(small: bool = False) -> Workload:
    from transformers import DetrConfig, DetrForObjectDetection, TimmBackboneConfig

    sizes = {
        "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64,
        "num_queries": 16,
    }  # fmt: skip
    name, images, side = ("test_resnet", 2, 64) if small else ("resnet50", 4, 640)
    backbone = TimmBackboneConfig(backbone=name, out_indices=[1, 2, 3, 4], use_pretrained_backbone=False)
    config = DetrConfig(backbone_config=backbone, num_labels=91, **(sizes if small else {}))

    def target() -> dict[str, Tensor]:
        centres, extents, classes = _objects()
        return {"class_labels": classes, "boxes": torch.cat([centres, extents], 1)}

    def make_batch() -> Batch:
        return {
            "pixel_values": torch.randn(images, 3, side, side),
            "pixel_mask": torch.ones(images, side, side, dtype=torch.long),
            "labels": [target() for _ in range(images)],
        }

    module = Supervised(DetrForObjectDetection(config), own_loss)
    return Workload(module, (Part("model.model"),), make_batch, batches=8, varies=True, channels_last=True)


def faster_rcnn(small: bool = False) -> Workload:
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = _small_faster_rcnn() if small else fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    images, width = (2, 96) if small else (4, 640)

    def target(height: int) -> dict[str, Tensor]:
        centres, extents, classes = _objects()
        corners = torch.cat([centres - extents / 2, centres + extents / 2], 1)
        return {"boxes": corners * torch.tensor([width, height] * 2), "labels": classes}

    def make_batch() -> Batch:
        """Photos from 3:2 to 4:3, as COCO's are once grouped by shape. One is 3:2, so the padded size is fixed."""
        heights = [width * 2 // 3, *(draw(width * 2 // 3, width * 3 // 4) for _ in range(images - 1))]
        return {"images": [torch.rand(3, height, width) for height in heights], "targets": list(map(target, heights))}

    module = Supervised(model, lambda model, batch: sum(model(batch["images"], batch["targets"]).values()))
    return Workload(module, (Part("model.backbone"),), make_batch, batches=8, varies=True, channels_last=True)


def _small_faster_rcnn() -> nn.Module:
    import timm
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

    resnet = timm.create_model("test_resnet")
    stages = {f"layer{index + 1}": str(index) for index in range(4)}
    return FasterRCNN(
        BackboneWithFPN(resnet, stages, [stage["num_chs"] for stage in resnet.feature_info[1:]], 8),
        min_size=64, max_size=128, rpn_pre_nms_top_n_train=32, rpn_post_nms_top_n_train=32,
        box_head=TwoMLPHead(8 * 7 * 7, 16), box_predictor=FastRCNNPredictor(16, 91), box_batch_size_per_image=16,
    )  # fmt: skip


def dino(small: bool = False) -> Workload:
    import timm

    images, large, local = (2, 32, 16) if small else (32, 224, 96)
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2} if small else {}
    vit = timm.create_model("vit_small_patch16_224", img_size=large, dynamic_img_size=True, num_classes=0, **sizes)
    module = Dino(vit, *((32, 16, 64) if small else (2048, 256, 65536)))
    parts = (
        Part("student_backbone"),
        Part("student_head", graphs=False),  # it stores its normalized weight
        Part("teacher_backbone.blocks.*", graphs=False),  # its weights move, so each step would record new graphs
    )
    sides = [large] * 2 + [local] * 6
    return Workload(module, parts, lambda: {"views": [torch.randn(images, 3, side, side) for side in sides]}, batches=8)


def dcgan(small: bool = False) -> Workload:
    images, width = (4, 4) if small else (128, 64)
    # Compiled, the discriminator raises: its second call overwrites what its first has kept for the backward pass.
    parts = (Part("generator"),)
    # Nor channels-last: Inductor's code for the generator then stops at an assertion on strides.
    return Workload(Dcgan(width), parts, lambda: {"image": torch.rand(images, 3, 64, 64) * 2 - 1}, batches=16)


def lstm(small: bool = False) -> Workload:
    series, width, past, future = (4, 16, 8, 4) if small else (128, 128, 96, 24)

    def make_batch() -> Batch:
        shapes = {"past": (past, Forecaster.FEATURES), "future": (future, Forecaster.FEATURES), "target": (future,)}
        return {name: torch.randn(series, *shape) for name, shape in shapes.items()}

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch["past"], batch["future"]), batch["target"])

    parts = (Part("model.readout"),)  # Dynamo does not trace nn.LSTM
    return Workload(Supervised(Forecaster(width), loss), parts, make_batch, batches=16)


def gnn(small: bool = False) -> Workload:
    from torch_geometric import data

    graphs, width, layers = (8, 16, 2) if small else (128, 128, 5)

    def molecule() -> data.Data:
        atoms = draw(10, 40)
        bonds = torch.randint(atoms, (2, atoms + draw(0, 4)))
        features, label = torch.randn(atoms, GraphClassifier.FEATURES), torch.randint(GraphClassifier.CLASSES, (1,))
        return data.Data(x=features, edge_index=torch.cat([bonds, bonds.flip(0)], 1), y=label)

    def make_batch() -> Batch:
        with torch.device("cpu"):  # where a loader collates
            batch = data.Batch.from_data_list([molecule() for _ in range(graphs)])
        return batch.to(torch.empty(0).device)

    module = Supervised(GraphClassifier(width, layers), lambda model, batch: F.cross_entropy(model(batch), batch.y))
    parts = (Part("model.gin", dynamic=True, graphs=False),)
    return Workload(module, parts, make_batch, batches=32, varies=True, recurs=False)


def _labels(rows: int, shortest: int, longest: int, words: int) -> Tensor:
    mask = padding_mask(rows, shortest, longest, longest)
    return torch.randint(2, words, mask.shape).masked_fill(~mask, _IGNORED)


def _objects() -> tuple[Tensor, Tensor, Tensor]:
    """The centres, extents and classes of 1 to 12 boxes, in an image of size 1."""
    count = draw(1, 12)
    return 0.25 + 0.5 * torch.rand(count, 2), 0.1 + 0.4 * torch.rand(count, 2), torch.randint(1, 91, (count,))


EVERYDAY: dict[str, Callable[..., Workload]] = {  # each takes `small`
    "lora": lora,
    "lora-any": partial(lora, multiple=1),
    "moe": moe,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "detr": detr,
    "faster-rcnn": faster_rcnn,
    "dino": dino,
    "dcgan": dcgan,
    "lstm": lstm,
    "gnn": gnn,
}
