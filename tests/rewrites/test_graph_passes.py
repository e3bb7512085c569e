"""Each pass on a graph that Dynamo has traced, against the same code in eager."""

import pytest
import torch
from torch.nn import functional as F

from lightning_fastpath.backends.inductor import has_unaligned_batched_matmuls
from lightning_fastpath.compile.subgraphs import Subgraph, compile_subgraph
from lightning_fastpath.rewrites.attention import reshape_attention
from lightning_fastpath.rewrites.batched_casts import pack_casts
from lightning_fastpath.rewrites.gated_activation import fuse_gates
from lightning_fastpath.rewrites.group_norm.graph import fuse_group_norms
from lightning_fastpath.rewrites.group_norm.kernel_choice import TRITON
from lightning_fastpath.rewrites.sibling_linears import join_linears


def rewritten(graph_pass, function, *inputs, tolerance=1e-5):
    """Assert the same output and gradients, and return the pass's counts and code."""
    found = {}

    def backend(graph, example_inputs):
        subgraph = Subgraph.from_dynamo(graph, example_inputs, __file__)
        compiled = compile_subgraph(subgraph, torch._dynamo.lookup_backend("aot_eager"), [graph_pass])
        found.update(counts=dict(compiled.counts), code=graph.code)
        return compiled.run

    torch._dynamo.reset()
    actual, expected = (
        torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*inputs),
        function(*inputs),
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    pairs = [(actual, expected)]
    if expected.requires_grad:
        direction = torch.randn_like(expected)
        pairs += zip(*(torch.autograd.grad(output, inputs, direction) for output in (actual, expected)), strict=True)
    for got, wanted in pairs:
        assert (got - wanted).float().norm() <= tolerance * wanted.float().norm()
    return found["counts"], found["code"]


GATES = {
    "geglu": (lambda a, b: a * F.gelu(b), 1),
    "swiglu, gate first": (lambda a, b: F.silu(a) * b, 1),
    "approximate": (lambda a, b: a * F.gelu(b, approximate="tanh"), 0),
    "gate read twice": (lambda a, b: a * F.gelu(b) + b, 0),
    "value read twice": (lambda a, b: a * F.gelu(b) + a, 0),
    "sum": (lambda a, b: a + F.gelu(b), 0),
}


@pytest.mark.parametrize("kind", GATES)
def test_a_gate_is_fused_only_where_it_is_exactly_one(kernel_device, kind):
    combine, fused = GATES[kind]
    x = torch.randn(3, 5, 600, device=kernel_device, requires_grad=True)
    counts, _ = rewritten(fuse_gates, lambda x: combine(*(x * 2).chunk(2, dim=-1)), x)
    assert counts.get("gated_activation", 0) == fused


@pytest.mark.parametrize(
    ("queries", "width", "trained", "options", "form"),
    [
        (1024, 8, True, {}, "attention_split_queries"),
        (1024, 8, True, {"scale": 0.1}, "attention_split_queries"),
        (1024, 8, True, {"is_causal": True}, None),
        (64, 8, True, {}, None),
        (16, 264, False, {}, "attention_wide_heads"),
        (16, 264, True, {}, None),
    ],
)
def test_attention_changes_form_only_for_awkward_shapes(device, queries, width, trained, options, form):
    shapes = [(2, length, 2, width) for length in (queries, 7, 7)]
    operands = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=trained) for shape in shapes]

    def attend(*operands):
        return (
            F.scaled_dot_product_attention(*[each.transpose(1, 2) for each in operands], **options)
            .transpose(1, 2)
            .flatten(2)
        )

    counts, _ = rewritten(reshape_attention, attend, *operands, tolerance=1e-2)
    assert counts == ({form: 1} if form else {})


@pytest.mark.parametrize(
    ("trained", "shared", "moved"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_a_frozen_convolutions_bias_moves_into_the_norm_that_alone_reads_it(kernel_device, trained, shared, moved):
    def block(x, weight, bias):
        h = F.conv2d(x, weight, bias)
        return F.group_norm(h, 2) + (h if shared else 0)

    shapes = [(2, 4, 5, 5), (8, 4, 1, 1), (8,)]
    inputs = [torch.randn(shape, device=kernel_device, requires_grad=trained) for shape in shapes]
    counts, code = rewritten(lambda graph: fuse_group_norms(TRITON, graph), block, *inputs)
    assert counts == {"group_norm": 1} and ("l_weight_, None)" in code) == moved


@pytest.mark.parametrize(
    ("biased", "written_between", "joined"), [(True, False, 3), (False, False, 3), (True, True, 2)]
)
def test_linear_layers_are_not_joined_across_a_write(device, biased, written_between, joined):
    def project(x, *parameters):
        parts, other = [], x.detach().clone()
        for index in range(3):
            parts.append(F.linear(x, parameters[index], parameters[3 + index] if biased else None).view(2, 5, 2, -1))
            if written_between and index == 0:
                other.add_(1)
        return parts[0] * parts[1] + parts[2]

    shapes = [(2, 5, 6), *[(8, 6)] * 3, *[(8,)] * (3 * biased)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert rewritten(join_linears, project, *inputs)[0] == {"sibling_linears": joined}


@pytest.mark.parametrize(
    ("tokens", "dtype", "padded"), [(65, torch.bfloat16, True), (64, torch.bfloat16, False), (65, torch.float32, False)]
)
def test_batched_products_are_padded_only_where_their_rows_are_unaligned(tokens, dtype, padded):
    found = []

    def backend(graph, _):
        found.append(has_unaligned_batched_matmuls(graph, "meta"))
        return graph

    torch._dynamo.reset()
    queries = torch.empty(16, 16, tokens, 8, dtype=dtype, device="meta")
    torch.compile(lambda q: (q @ q.mT).softmax(-1), backend=backend, dynamic=False)(queries)
    assert found == [padded]


def joined_and_packed(graph):
    return join_linears(graph) + pack_casts(graph)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_only_weights_that_autocast_alone_reads_are_cast_together(device, backend):
    shapes = dict.fromkeys(("query", "key", "plain", "idle", "tied", "twice", "fp32", "without grad"), (8, 8))
    shapes.update({"bias": (8,), "head": (3, 8), "unaligned": (3,)})
    parameters = {name: torch.nn.Parameter(torch.randn(shape, device=device)) for name, shape in shapes.items()}
    counts = {}

    def function(x, w):
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            with torch.no_grad():
                scale = F.linear(x, w["without grad"])
            query, key = (F.linear(x, w[name], None).view(*x.shape[:2], 2, 4) for name in ("query", "key"))
            F.linear(x, w["idle"])
            y = F.linear((query * key).flatten(2), w["plain"], w["bias"]) * scale
            y = y + F.linear(x, w["tied"]) * w["tied"][0] + F.linear(F.linear(x, w["twice"]), w["twice"])
            with torch.autocast(device, enabled=False):
                y = F.linear(y.float(), w["fp32"])
            return F.linear(y, w["head"], w["unaligned"])

    def compiler(graph, example_inputs):
        counts.update(joined_and_packed(graph))
        return torch._dynamo.lookup_backend(backend)(graph, example_inputs)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=compiler, dynamic=True, fullgraph=True)
    for length in (5, 9):
        x = torch.randn(3, length, 8, device=device)
        results = [
            (y := each(x, parameters), *torch.autograd.grad(y.sum(), [*parameters.values()], allow_unused=True))
            for each in (compiled, function)
        ]
        for got, wanted in zip(*results, strict=True):
            assert got is wanted is None or (
                got.dtype == wanted.dtype and (got - wanted).norm() <= 0.02 * wanted.norm()
            )
    assert counts == {"sibling_linears": 2, "batched_casts": 6}  # query, key, plain, idle, bias and head
