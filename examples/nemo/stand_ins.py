"""What NeMo 2.4's Stable Diffusion imports or assumes, where only PyPI's wheels are at hand.

NVIDIA's container has all of it. Import this before NeMo.
"""

import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

import torch
import transformers
from torch import Tensor, nn


class TextEncoder(nn.Module):
    """CLIP's text model with random weights, which takes a caption's bytes as its tokens."""

    def __init__(self, width: int = 768, layers: int = 12, max_length: int = 77, **_: object) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(width // 64, 1)}
        self.transformer = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, num_hidden_layers=layers))
        self.max_length = max_length

    def forward(self, captions: list[str]) -> Tensor:
        tokens = [list(caption.encode()[: self.max_length].ljust(self.max_length)) for caption in captions]
        return self.transformer(input_ids=torch.tensor(tokens).to(self.transformer.device)).last_hidden_state

    def encode(self, captions: list[str]) -> Tensor:
        return self(captions)


class GroupNorm(nn.GroupNorm):
    """In place of APEX's."""

    def __init__(self, *args: Any, act: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x.contiguous())  # torch's CPU backward can crash on channels-last
        return (nn.functional.silu(y) if self.act else y).to(x.dtype)


def _module(name: str, **attributes: object) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


def _skip_init(package: str) -> None:
    """Its ``__init__`` would import every model of the collection."""
    _module(package, __path__=list(importlib.util.find_spec(package).submodule_search_locations))


os.environ.setdefault("NVIDIA_PYTORCH_VERSION", "25.01")
type(transformers).TRANSFORMERS_CACHE = ""  # on the class, because the module replaces itself as it loads
if not torch.cuda.is_available():
    Tensor.cuda = nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.set_device = lambda device: None
    torch.cuda.current_device = lambda: "cpu"

import nemo.core  # noqa: E402, F401 (before the stand-in for APEX, which it would take for the real one)

for package in ("", ".data", ".models", ".models.language_modeling"):
    _skip_init(f"nemo.collections.nlp{package}")
for name, unused in {
    "data.common.webdataset": "WebDatasetCommon",
    "data.neva.neva_dataset": "process_image",
}.items():
    _module(f"nemo.collections.multimodal.{name}", **{unused: type(unused, (), {})})
_module(
    "nemo.collections.multimodal.modules.stable_diffusion.encoders.modules",
    FrozenCLIPEmbedder=TextEncoder,
    LoraWrapper=type("LoraWrapper", (), {}),
)

from nemo.collections.nlp.parts import nlp_overrides  # noqa: E402

if not torch.cuda.is_available():
    from megatron.core.pipeline_parallel import schedules

    def _zeros(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        return torch.zeros(*args, **kwargs)

    schedules.torch = types.SimpleNamespace(**{**vars(torch), "zeros": _zeros})  # it counts tokens on "cuda"
nlp_overrides.HAVE_APEX = True  # it asks for APEX, but one-device training calls none of what it imports
if not importlib.util.find_spec("group_norm_cuda"):
    _module("apex.contrib.group_norm", GroupNorm=GroupNorm)
