"""The ways to train a workload. Each returns the module to fit and the arguments that it adds to the Trainer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_fastpath
from benchmarks.base import Batch, Part, Workload
from lightning_fastpath.errors import ConfigError

Setup = tuple[L.LightningModule, dict[str, Any]]


class Unavailable(ConfigError):
    """This peer cannot run here."""


def eager(workload: Workload) -> Setup:
    return workload.module, {}


def fastpath(workload: Workload, **options: Any) -> Setup:
    plugin = lightning_fastpath.FastPath(**{"wait_for_compiler": True, **options})  # loaded in no other peer's process
    return workload.module, {"plugins": [plugin]}


def apex(workload: Workload) -> Setup:
    _use_apex_norms(_to_channels_last(workload.module))
    return _with_fused_adamw(workload.module), {}


def compiled(workload: Workload) -> Setup:
    _compile_parts(workload)
    return _with_fused_adamw(workload.module), {}


def compiled_graphs(workload: Workload) -> Setup:
    _to_channels_last(workload.module)
    _compile_parts(workload, with_graphs=lambda part: part.graphs)
    return _with_fused_adamw(workload.module), {"callbacks": [_NewGraphStep()]}


def tuned(workload: Workload) -> Setup:
    """Channels-last only where it is faster, and graphs only for the parts whose shapes are fixed."""
    if workload.channels_last:
        _to_channels_last(workload.module)
    _compile_parts(workload, with_graphs=lambda part: part.graphs and not part.dynamic)
    return _with_fused_adamw(workload.module), {"callbacks": [_NewGraphStep()]}


def expert(workload: Workload) -> Setup:
    if not torch.cuda.is_available():
        raise Unavailable("a CUDA graph needs a GPU")
    if workload.varies:
        raise Unavailable("a CUDA graph needs fixed sizes")
    if not hasattr(workload.module, "loss"):
        raise Unavailable("its step is more than one loss and one update")
    _use_apex_norms(_to_channels_last(workload.module))
    _compile_parts(workload)
    return _WholeStepGraph(workload.module, workload.clip), {"benchmark": True, "gradient_clip_val": None}


def liger(workload: Workload, compiles: bool = False, **kernels: bool) -> Setup:
    """``kernels`` are Liger's own switches. Its fused head keeps no logits, so only the layers are left to compile."""
    try:
        from liger_kernel import transformers as patches
    except ImportError as error:
        raise Unavailable("needs Liger: pip install liger-kernel") from error
    models = (each for each in workload.module.modules() if type(each).__name__.endswith("ForCausalLM"))
    model = next((each for each in models if hasattr(type(each), "base_model_prefix")), None)
    patch = model and getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}", None)
    if not patch:
        raise Unavailable("Liger has no kernels for this model")
    patch(model=model, **kernels)
    if not compiles:
        return _with_fused_adamw(workload.module), {}
    path = next(path for path, each in workload.module.named_modules() if each is model.base_model)
    return tuned(replace(workload, parts=(Part(path, dynamic=workload.varies),)))


PEERS: dict[str, Callable[[Workload], Setup]] = {
    "eager": eager,
    "apex": apex,
    "compile": compiled,
    "compile-graphs": compiled_graphs,
    "tuned": tuned,
    "expert": expert,
    "liger": liger,
    "liger-logits": partial(liger, cross_entropy=True, fused_linear_cross_entropy=False),
    "liger-compile": partial(liger, compiles=True),
    "liger-head-compile": partial(liger, compiles=True, rope=False, rms_norm=False, swiglu=False),
    "fastpath": fastpath,
    "fastpath-two-tiers": partial(fastpath, wait_for_compiler=False),
    "fastpath-workers": partial(fastpath, wait_for_compiler=False, backend="inductor"),
    "fastpath-no-compiler": partial(fastpath, backend="eager"),
    "fastpath-unlogged": partial(fastpath, throughput=False),
    "fastpath-no-graphs": partial(fastpath, cuda_graphs=False),
    "fastpath-cpp-wrapper": partial(fastpath, backend_options={"cpp_wrapper": True}),
    "fastpath-thunder": partial(fastpath, backend="thunder"),
}


def _to_channels_last(module: nn.Module) -> nn.Module:
    has_volumes = any(each.dim() == 5 for each in module.parameters())
    return module.to(memory_format=torch.channels_last_3d if has_volumes else torch.channels_last)


def _compile_parts(workload: Workload, with_graphs: Callable[[Part], bool] = lambda part: False) -> None:
    torch._dynamo.config.specialize_float = True  # none of them changes, and symbolic ones slow it down
    if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # or transformers' layers stay eager
    for part in workload.parts:
        for module in part.modules(workload.module):
            module.compile(mode="reduce-overhead" if with_graphs(part) else "default", dynamic=part.dynamic)


def _adamw(module: nn.Module, **options: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=1e-4, fused=True, **options)


def _fused(optimizer: torch.optim.Optimizer) -> torch.optim.AdamW:
    (group,) = optimizer.param_groups
    settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
    return torch.optim.AdamW([p for p in group["params"] if p.requires_grad], fused=True, **settings)


def _with_fused_adamw(module: L.LightningModule) -> L.LightningModule:
    configure_unfused = module.configure_optimizers

    def configure() -> list[torch.optim.AdamW]:
        unfused = configure_unfused()
        return [_fused(each) for each in (unfused if isinstance(unfused, list) else [unfused])]

    def clip(optimizer: Any, gradient_clip_val: float | None = None, **_: Any) -> None:
        if gradient_clip_val:  # by hand, because Lightning refuses to clip for a fused optimizer
            nn.utils.clip_grad_norm_(module.parameters(), gradient_clip_val, foreach=True)

    module.configure_optimizers, module.configure_gradient_clipping = configure, clip
    return module


class _NewGraphStep(L.Callback):
    """Inductor's graphs replay only if nothing from the last step is still alive."""

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()


class _WholeStepGraph(L.LightningModule):
    """Forward, backward and update in one graph. All that is left to Lightning is to hand over the batch."""

    def __init__(self, inner: L.LightningModule, clip: float | None) -> None:
        super().__init__()
        self.inner, self.clip, self.automatic_optimization = inner, clip, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def configure_optimizers(self) -> None:
        self.adamw = _adamw(self.inner, capturable=True)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.graph is None:
            self.batch = {key: value.clone() for key, value in batch.items()}
            self._capture()
        for key, value in batch.items():
            self.batch[key].copy_(value)
        self.graph.replay()
        return self.last_loss

    def _step(self) -> Tensor:
        self.adamw.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = self.inner.loss(self.batch)
        with torch.autocast("cuda", enabled=False):
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.inner.parameters(), self.clip, foreach=True)
            self.adamw.step()
        return loss.detach()

    def _capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        self.adamw.zero_grad()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.last_loss = self._step()


class _SiluOfEmbedding(nn.Module):
    """A diffusers block has one activation for its maps, which APEX now does, and its time embedding."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x) if x.dim() == 2 else x


class _ChannelsLastInput(nn.Module):
    """APEX falls back to torch's norm, silently, on any other layout."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.contiguous(memory_format=torch.channels_last))


def _use_apex_norms(root: nn.Module) -> None:
    if not any(isinstance(module, nn.GroupNorm) for module in root.modules()):
        return
    try:
        from apex.contrib.group_norm import GroupNorm
    except ImportError as error:
        raise Unavailable("needs APEX's GroupNorm, built as github.com/NVIDIA/apex describes") from error
    activations = {"norm1": "nonlinearity", "norm2": "nonlinearity", "conv_norm_out": "conv_act", "norm": None}
    for module in list(root.modules()):
        for name, activation in activations.items():
            if isinstance(norm := getattr(module, name, None), nn.GroupNorm):
                fused = GroupNorm(norm.num_groups, norm.num_channels, norm.eps, act="silu" if activation else None)
                fused.weight, fused.bias = norm.weight, norm.bias
                setattr(module, name, _ChannelsLastInput(fused))
                if activation:
                    setattr(module, activation, _SiluOfEmbedding())
