"""Unmasked attention for two kinds of shape on which the fused kernels leave most of a GPU idle."""

import torch
from torch import Tensor
from torch.nn import functional as F


def split_queries(query: Tensor, key: Tensor, value: Tensor, scale: float | None, pieces: int) -> Tensor:
    """Runs pieces of the queries as further samples. The fused backward pass is parallel only over keys and samples."""
    samples, heads, length, _ = query.shape

    def as_samples(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).transpose(1, 2)

    queries = query.transpose(1, 2).unflatten(1, (pieces, length // pieces))
    keys, values = (tensor.transpose(1, 2).unsqueeze(1).expand(-1, pieces, -1, -1, -1) for tensor in (key, value))
    result = F.scaled_dot_product_attention(as_samples(queries), as_samples(keys), as_samples(values), scale=scale)
    return result.transpose(1, 2).reshape(samples, length, heads, -1).transpose(1, 2)


@torch.library.custom_op("fastpath::scores", mutates_args=())
def scores(query: Tensor, key: Tensor) -> Tensor:
    """The products of 16-bit queries and keys, kept in fp32 as a fused kernel keeps them."""
    if query.is_cuda:
        return torch.bmm(query, key.transpose(1, 2), out_dtype=torch.float32)
    return torch.bmm(query.float(), key.transpose(1, 2).float())


scores.register_fake(lambda query, key: query.new_empty((*query.shape[:2], key.shape[1]), dtype=torch.float32))


def wide_heads(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """As two matrix products, without a backward pass. Only the slowest fused kernel takes heads wider than 256."""
    scaled = scores(query.flatten(0, 1), key.flatten(0, 1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return torch.bmm(scaled.softmax(-1).to(value.dtype), value.flatten(0, 1)).unflatten(0, query.shape[:2])


_OPERANDS = "Tensor query, Tensor key, Tensor value, float? scale"
torch.library.define("fastpath::split_queries", f"({_OPERANDS}, int pieces) -> Tensor")
torch.library.impl("fastpath::split_queries", "CompositeImplicitAutograd", split_queries)
torch.library.define("fastpath::wide_heads", f"({_OPERANDS}) -> Tensor")
torch.library.impl("fastpath::wide_heads", "CompositeImplicitAutograd", wide_heads)
