"""What each private name of torch is relied on for. A new torch that changes one fails here, and says which."""

import copy
import logging
import operator
import os
import pickle
import sys
import uuid
from functools import partial
from pathlib import Path

import lightning
import pytest
import sympy
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath._compat import (
    aot_cache,
    apex,
    autograd,
    cuda,
    dispatch,
    distributed,
    dynamo,
    fabric,
    features,
    fsdp,
    inductor,
    modules,
    optim,
    profiler,
    rnn,
    tensorboard,
    tensors,
    torchmetrics,
)
from lightning_fastpath.core.observer import ObserverMode
from lightning_fastpath.core.patching import swapped
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.errors import ConfigError

aten = torch.ops.aten


def test_a_name_that_torch_lacks_is_found(monkeypatch):
    assert features.first_missing() is None
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    assert features.first_missing() == "torch._C._storage_Use_Count"


class Recorder(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def ops_of(function):
    with Recorder() as recorder:
        function()
    return recorder.ops


def traced(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)(*args)
    return graphs


def test_backward_passes_are_told_apart():
    seen, x = [], torch.ones(1, requires_grad=True)

    def loss():
        y = x * 2
        y.register_hook(lambda _: seen.append((autograd.in_backward(), autograd.in_accumulating_backward())))
        return y.sum()

    loss().backward()
    torch.autograd.grad(loss(), x)
    loss().backward(inputs=[x])
    assert seen == [(True, True), (True, False), (True, False)]
    assert not autograd.in_backward() and not autograd.in_accumulating_backward()


def test_a_tensors_hooks_are_listed():
    x = torch.ones(1, requires_grad=True)
    assert not autograd.gradient_hooks(x) and not autograd.post_accumulate_hooks(x)
    x.register_hook(print), x.register_post_accumulate_grad_hook(repr)
    assert [*autograd.gradient_hooks(x).values(), *autograd.post_accumulate_hooks(x).values()] == [print, repr]


def test_saved_tensor_hooks_and_transforms_are_noticed():
    seen = []
    assert not autograd.has_saved_tensor_hooks() and not autograd.in_function_transform()
    with torch.autograd.graph.save_on_cpu():
        seen.append(autograd.has_saved_tensor_hooks())
    with torch.autograd.forward_ad.dual_level():
        seen.append(autograd.in_function_transform())
    torch.vmap(lambda x: seen.append(autograd.in_function_transform()) or x)(torch.ones(2))
    assert seen == [True] * 3


def test_the_native_apply_makes_a_node():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    x = torch.ones((), requires_grad=True)
    autograd.native_apply(Triple)(x).backward()
    assert x.grad == 3


def test_a_dispatch_mode_is_noticed_and_sees_operators_with_schemas():
    with Recorder() as recorder:
        assert dispatch.has_dispatch_mode()
        torch.ones(1).add_(1)
    assert not dispatch.has_dispatch_mode() and all(isinstance(op, dispatch.OpOverload) for op in recorder.ops)
    first = dispatch.schema_arguments(recorder.ops[-1])[0]
    assert (first.name, first.alias_info.is_write) == ("self", True)
    assert isinstance(torch.ops.higher_order.cond, dispatch.HigherOrderOperator)


def test_operators_without_a_public_name_are_those_that_eager_issues():
    x, index = torch.ones(1, 1, 2, 2), torch.zeros(1, 1, dtype=torch.long)
    assert ops_of(torch.ones(()).item) == [dispatch.READ_SCALAR] and ops_of(x.half) == [dispatch.TO_COPY]
    assert ops_of(lambda: F.conv2d(x, x))[0].overloadpacket in dispatch.CONVOLUTIONS
    weight = torch.ones(2, 2, requires_grad=True)
    for embed in (F.embedding, F.embedding_bag):
        assert {op.overloadpacket for op in ops_of(partial(embed, index, weight))} & set(dispatch.EMBEDDINGS)
    attend = partial(F.scaled_dot_product_attention, x, x, x)
    assert dispatch.MATH_ATTENTION_SOFTMAX not in ops_of(attend)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert dispatch.MATH_ATTENTION_SOFTMAX in ops_of(attend)
    assert all(torch.equal(silu(x.clone()), F.silu(x)) for silu in dispatch.NATIVE_SILUS)


def test_torch_function_can_be_switched_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return "overridden"

    x = torch.ones(3).as_subclass(Loud)
    assert x.dim() == "overridden"
    for switch in (dispatch.DisableTorchFunction, dispatch.DisableTorchFunctionSubclass):
        with switch():
            assert x.dim() == 1


def test_pytrees_open_the_built_in_containers():
    tree = {"a": [1, (2.0,)]}
    assert dispatch.tree_leaves(tree) == [1, 2.0] and dispatch.tree_map(str, tree) == {"a": ["1", ("2.0",)]}
    assert dispatch.tree_map_only(int, str, tree) == {"a": ["1", (2.0,)]}


def test_a_tensors_memory_and_holders_are_seen():
    x = torch.ones(2, 4)
    version, users, storage_users = tensors.version(x), tensors.use_count(x), tensors.storage_use_count(x)
    view = x.add_(1)[1]
    assert tensors.version(x) > version and tensors.is_view(view) and not tensors.is_view(x)
    assert tensors.use_count(x) > users and tensors.storage_use_count(x) > storage_users
    assert tensors.storage_id(view) == tensors.storage_id(x) != tensors.storage_id(x.clone())
    assert tensors.is_dense(x.t()) and not tensors.is_dense(x[:, ::2])


def test_copy_on_write_lasts_until_any_write_and_survives_reading_the_address():
    x = torch.ones(4)
    address = tensors.read_only_address(x)
    tensors.mark_copy_on_write(x)
    assert tensors.read_only_address(x) == address != tensors.read_only_address(x[1:])
    assert x.sum() == 4 and tensors.is_copy_on_write(x)
    x.data.mul_(2)
    assert not tensors.is_copy_on_write(x)


def test_a_non_owning_storage_shares_memory_and_holds_nothing(device):
    x = torch.ones(4, device=device)
    storage = x.untyped_storage()
    users = tensors.storage_use_count(x)
    alias = x.new_empty(0).set_(tensors.non_owning_storage(storage))
    x.add_(1)
    assert alias.tolist() == [2] * 4 and tensors.storage_use_count(x) == users


def test_a_wrapper_subclass_has_metadata_and_no_values():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)

    x = tensors.make_wrapper_subclass(Wrapper, (2, 3), strides=(1, 2), dtype=torch.half, device="cpu")
    assert (type(x), x.shape, x.stride(), x.dtype) == (Wrapper, (2, 3), (1, 2), torch.half)


def test_operators_on_lists_keep_dtypes(device):
    originals = [torch.full((2,), 3, device=device)]
    copies = tensors.foreach_mul(originals, True)
    tensors.foreach_add_(originals, 1)
    assert (copies[0].tolist(), copies[0].dtype, originals[0].tolist()) == ([3, 3], torch.int64, [4, 4])
    tensors.foreach_copy_(halves := [torch.empty(2, dtype=torch.half, device=device)], [originals[0].float()])
    assert halves[0].tolist() == [4, 4]


def test_an_asynchronous_assertion_fails_with_its_message():
    tensors.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="ours"):
        tensors.assert_async(torch.tensor(False), "ours")


def events_of(function):
    events = []
    sys.setprofile(lambda frame, event, value: events.append((event, frame.f_code, frame.f_locals.get("self"), value)))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events


def test_dlpack_goes_through_a_known_function():
    called = {value.__name__ for event, _, _, value in events_of(torch.ones(1).__dlpack__) if event == "c_call"}
    assert called & set(tensors.DLPACK_EXPORTS)


def test_a_modules_tables_are_in_its_dict():
    norm = nn.BatchNorm1d(2)
    outer = nn.Sequential(norm)
    assert modules.parameter_table(norm) is vars(norm)[modules.PARAMETERS] and "weight" in modules.parameter_table(norm)
    assert modules.module_table(outer) is vars(outer)[modules.MODULES] and modules.module_table(outer) == {"0": norm}
    assert "running_mean" in vars(norm)[modules.BUFFERS]
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(norm, f"register_{kind}_hook")(print)
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert modules.has_global_hooks()
    assert [len(vars(norm)[name]) for name in modules.HOOKS] == [1] * 4 and not modules.has_global_hooks()


def test_each_call_of_a_module_runs_one_known_frame():
    net = nn.Sequential(nn.ReLU())
    events = events_of(lambda: net(torch.ones(1)))
    assert [owner for event, code, owner, _ in events if (event, code) == ("call", modules.MODULE_CALL)] == [
        net,
        net[0],
    ]


def test_compiled_modules_are_recognised():
    plain, in_place = nn.ReLU(), nn.ReLU()
    in_place.compile()
    assert list(map(modules.is_precompiled, (plain, in_place, torch.compile(nn.ReLU())))) == [False, True, True]
    assert modules.uncompiled(torch.compile(plain)) is modules.uncompiled(plain) is plain


@pytest.mark.parametrize(("cls", "dimensions"), [(nn.Conv2d, 4), (nn.Conv3d, 5)])
def test_a_mixin_sees_a_convolutions_operands(cls, dimensions):
    class Doubling(modules.ConvolutionMixin, cls):
        def fastpath_convolve(self, input, weight, bias):
            return super().fastpath_convolve(input, 2 * weight, None)

    layer = Doubling(1, 1, 1)
    assert layer(torch.ones([1] * dimensions)).item() == 2 * layer.weight.item()


def stepped(cls, **options):
    weight = nn.Parameter(torch.ones(4))
    weight.grad = torch.full((4,), 0.5)
    return weight, cls([weight], lr=0.1, **options)


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_an_optimizer_updates_only_what_it_has_gathered(cls):
    (weight, optimizer), gathered = stepped(cls), []

    def gather_elsewhere(group, *lists):
        gathered.extend([] for _ in lists)
        optim.gather(optimizer, group, *gathered)

    optim.replace_gather(optimizer, gather_elsewhere)
    optimizer.step()
    assert weight.eq(1).all() and gathered[0][0] is weight and gathered[1][0] is weight.grad
    assert len(gathered) == (3 if cls is torch.optim.SGD else 6)
    pickle.dumps(optimizer), copy.deepcopy(optimizer)  # a local function would not pickle
    optim.restore_gather(optimizer)
    optimizer.step()
    assert weight.lt(1).all()


def test_a_compiled_step_gathers_for_itself():
    weight, optimizer = stepped(torch.optim.SGD)
    optim.replace_gather(optimizer, lambda *_: pytest.fail("it would be called once, and never again"))
    torch.compile(optimizer.step, backend="eager")()
    assert weight.lt(1).all()


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_the_fused_adam_is_the_optimizers(cls):
    (expected, optimizer), (weight, _) = stepped(cls, weight_decay=0.5), stepped(cls)
    optimizer.step()
    numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-8}
    lists = [weight.detach()], [weight.grad], [torch.zeros(4)], [torch.zeros(4)], [], [torch.ones(())]
    optim.fused_adam(cls is torch.optim.AdamW)(*lists, **numbers, amsgrad=False, maximize=False)
    torch.testing.assert_close(weight, expected)


def test_every_kind_of_step_hook_is_counted():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    _, optimizer = stepped(torch.optim.SGD)
    optimizer.register_step_pre_hook(print), optimizer.register_step_post_hook(print)
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(print):
        assert optim.step_hook_count(optimizer) == 4


def test_the_scaler_backs_off_for_an_overflow_that_is_put_in_its_table():
    (weight, optimizer), scaler = stepped(torch.optim.SGD), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum())
    assert optim.loss_scale(scaler).item() == 8
    optim.found_inf_by_device(scaler, optimizer)[weight.device] = torch.ones(())
    scaler.update()
    assert scaler.get_scale() == 4


def test_a_named_range_is_in_a_profile_and_issues_no_operator():
    def work():
        with profiler.named_range("work"):
            pass

    assert profiler.named_range("one") is profiler.named_range("another")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert not ops_of(work)
    assert "FastPath: work" in {event.key for event in profile.key_averages()}


def test_dynamo_takes_our_settings_and_gives_them_back():
    from lightning_fastpath.compile.blocks import AOT_AUTOGRAD

    config = torch._dynamo.config
    before = config.specialize_float, dynamo.ignored_logging_functions()
    first, second, third = dynamo.patches({"specialize_float": True, "ignore_logging_functions": {print}}, AOT_AUTOGRAD)
    with first, second, third:
        pass
    with first, second, third:
        assert config.specialize_float and dynamo.ignored_logging_functions() == {print}
        dynamo.stop_specializing_floats()
        assert not config.specialize_float
    assert (config.specialize_float, dynamo.ignored_logging_functions()) == before


def test_a_logger_call_with_constant_arguments_can_be_made_while_it_is_traced():
    lines = []

    class Listing(logging.Logger):
        def chosen(self, text, value):
            lines.append((text, value))

        def other(self, text):
            lines.append(text)

    def logs(x):
        x = x.sin()
        logger.chosen("width", value=len(x))
        x = x.cos()
        logger.chosen("sum", x.sum())
        x = x.exp()
        logger.other("other")
        return x.log()

    logger = Listing("model")
    with dynamo.logging_while_tracing({Listing.chosen}):
        first, *others = traced(logs, torch.zeros(2))
    assert "sin" in first.code and "cos" in first.code and len(others) == 2
    assert set(lines[:-2]) == {("width", 2)} and lines[-2:] == [("sum", 2), "other"]  # a break restarts the trace


def test_dynamo_times_its_guards_unless_it_is_told_not_to(monkeypatch):
    timed = []
    monkeypatch.setattr(torch._dynamo.guards, "profile_guard_manager", lambda *_: timed.append(1) or 1.0)
    with dynamo.without_timing_guards():
        assert traced(lambda x: x.sin(), torch.zeros(1)) and not timed
    assert traced(lambda x: x.cos(), torch.zeros(1)) and timed


def test_a_graph_names_its_break_and_keeps_its_generated_code():
    def breaking(x):
        with torch.autocast("cpu"):
            x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    first, second = traced(breaking, torch.zeros(1))
    assert dynamo.graph_break(first).lineno == breaking.__code__.co_firstlineno + 3 and not dynamo.graph_break(second)
    assert {dynamo.ENTER_AUTOCAST, dynamo.EXIT_AUTOCAST} <= {node.target for node in first.graph.nodes}
    dynamo.generate_forward(second)
    forward = second.forward
    second.graph.find_nodes(op="call_method", target="cos")[0].target = "sin"
    second.recompile()
    assert forward(torch.zeros(1))[0] == 1


def test_a_traced_graph_shows_grad_modes_its_writes_and_which_tensors_share_memory():
    def writing(x, weight):
        with torch.no_grad():
            x.view(-1).add_(weight)
        return x * weight

    (graph,) = traced(writing, torch.zeros(1), torch.zeros(1).add_(1))
    assert dynamo.SET_GRAD_ENABLED in {node.target for node in graph.graph.nodes}
    nodes = (node for node in graph.graph.nodes if node.op == "placeholder" or node.target == "view")
    x, weight, view = (node.meta["example_value"] for node in nodes)
    assert [tensors.version(each) for each in (x, weight, view)] == [1, 0, 1]
    assert tensors.storage_id(x) == tensors.storage_id(view) != tensors.storage_id(weight)


def test_a_backend_runs_under_a_fake_mode_and_may_signal():
    modes = []

    def backend(graph, inputs):
        modes.append(dynamo.detect_fake_mode())
        if len(modes) == 1:
            raise signal
        return dynamo.lookup_backend("aot_eager")(graph, inputs)

    signal = torch._dynamo.exc.TensorifyScalarRestartAnalysis()
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2 and len(modes) == 2
    assert dynamo.is_signal(signal) and not dynamo.is_signal(RuntimeError())
    assert sys.modules[type(modes[0]).__module__].log is logging.getLogger(dynamo.FAKE_TENSOR_LOGGER)


def test_inductor_compiles_with_our_options(monkeypatch, tmp_path):
    from lightning_fastpath.backends.inductor import DEFAULTS

    assert set(DEFAULTS) | {"force_shape_pad"} <= set(inductor.option_names())
    assert inductor.modes()["reduce-overhead"] == {"triton.cudagraphs": True}
    backend = partial(inductor.compile_graph, options=DEFAULTS)
    assert torch.compile(lambda x: x @ x, backend=backend)(torch.ones(2, 2)).eq(2).all()
    assert inductor.has_no_lowering(aten.histc.default) and not inductor.has_no_lowering(aten.relu.default)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "cache")
    assert inductor.cache_folder().endswith("cache")
    with inductor.caching_in(str(tmp_path / "other")):
        assert inductor.cache_folder().endswith("other")
        assert [os.path.relpath(each, tmp_path) for each in inductor.triton_folders(1)] == [
            "other/triton/all",
            "other/triton/1",
        ]


@pytest.fixture
def process_group():
    assert not distributed.is_distributed() and distributed.collectives_so_far() == 0
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_collectives_are_counted_and_have_known_namespaces(process_group):
    from torch.distributed import _functional_collectives as functional

    x, before = torch.ones(1), distributed.collectives_so_far()
    ops = ops_of(lambda: (torch.distributed.all_reduce(x), functional.all_reduce(x, "sum", [0]).sum()))
    assert distributed.is_distributed() and distributed.collectives_so_far() == before + 2
    assert {op.namespace for op in ops} >= set(dispatch.COLLECTIVE_NAMESPACES)


def test_ddp_is_known_inside_its_forward_and_by_the_weight_that_it_hooks(process_group):
    net, seen = nn.Linear(2, 2), []
    net.register_forward_hook(lambda *_: seen.append(distributed.active_ddp()))
    delay = {"delay_all_reduce_named_params": [("bias", net.bias)], "param_to_hook_all_reduce": net.weight}
    ddp = nn.parallel.DistributedDataParallel(net, **delay)
    ddp(torch.ones(2))
    assert seen == [ddp] and distributed.active_ddp() is None
    assert distributed.starts_delayed_all_reduce(net.weight) and not distributed.starts_delayed_all_reduce(net.bias)


@pytest.mark.parametrize("keeps_parameters", [True, False])
def test_fsdps_wrappers_are_seen_through(process_group, keeps_parameters):
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer = nn.Linear(2, 2, bias=False)
    assert not fsdp.is_sharded(layer)
    wrapped = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=keeps_parameters)
    root = nn.Sequential(wrapped)
    assert fsdp.unwrapped(wrapped) is layer and list(fsdp.named_children(root)) == [("0", layer)]
    assert fsdp.modules_by_path(root) == {"": root, "0": layer} and fsdp.submodule(root, "0") is layer
    assert fsdp.find_submodule(root, "1") is None and fsdp.holds_units(root) and fsdp.is_sharded(layer)
    assert fsdp.has_flat_parameters(root) != keeps_parameters


def test_fsdp2s_parameters_are_plain_during_a_call_and_its_hook_is_known(process_group):
    from torch.distributed.fsdp import fully_shard

    class Looking(nn.Linear):
        def forward(self, x):
            self.seen = [type(holder[name]) for holder, name in fsdp.weight_slots(self)]
            return x @ self.weight

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    layer = fully_shard(Looking(2, 2, bias=False), mesh=mesh)
    hooks = autograd.gradient_hooks(layer(torch.ones(1, 2))).values()
    assert layer.seen == [nn.Parameter] and fsdp.is_sharded(layer) and fsdp.holds_units(nn.Sequential(layer))
    assert list(map(fsdp.is_fsdp_hook, [*hooks, print])) == [True, False]


def test_a_missing_apex_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    with pytest.raises(ConfigError, match="APEX_CUDA_EXT"):
        apex.require_apex("optimizer", "cuda")


def pool_of(tensor):
    segments = torch.cuda.memory_snapshot()
    (found,) = [each for each in segments if 0 <= tensor.data_ptr() - each["address"] < each["total_size"]]
    return tuple(found["segment_pool_id"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_a_side_stream_is_noticed(name):
    assert not cuda.is_on_side_stream(torch.device(name))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert cuda.is_on_side_stream(torch.device(name))


@pytest.mark.gpu
def test_allocations_go_to_a_pool_and_come_back():
    pool, index = torch.cuda.graph_pool_handle(), torch.cuda.current_device()
    with cuda.allocating_from(pool, index):
        inside = torch.ones(4, device="cuda")
    assert (pool_of(inside), pool_of(torch.ones(4, device="cuda"))) == (tuple(pool), (0, 0))
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, other := torch.cuda.graph_pool_handle())
    with cuda.borrowing(pool, index):
        assert pool_of(torch.ones(4, device="cuda")) == tuple(pool)
    cuda.leave_capture_pool(other, index)
    assert pool_of(torch.ones(4, device="cuda")) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [torch.Tensor.item, lambda x: x + torch.ones(1).cuda()])
def test_a_refused_synchronization_is_recognised(wait):
    x = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError) as refusal, capture.recording(x.device, capture.new_pool()):
        wait(x + 1)
    assert cuda.is_refused_synchronization(refusal.value) and not cuda.is_refused_synchronization(RuntimeError())
    assert (x + torch.rand_like(x)).item() >= 1


@pytest.mark.gpu
@pytest.mark.parametrize("call", [torch.cuda.synchronize, torch.cuda.empty_cache, torch.accelerator.synchronize])
def test_device_wide_calls_go_through_the_listed_functions(call, monkeypatch):
    torch.cuda.init()
    seen = []
    for holder, name in cuda.device_wide_calls():
        monkeypatch.setitem(holder, name, lambda *_: seen.append(1))
    call()
    assert seen


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
def test_the_allocator_is_known_without_a_device(monkeypatch):
    assert cuda.other_allocator() is None
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert cuda.other_allocator() == "no caching"


def test_a_custom_backward_can_be_wrapped_and_knows_its_pass():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    seen, y = [], Double.apply(torch.ones((), requires_grad=True))

    def wrapper(gradient):
        seen.append((autograd.backward_pass_id(), autograd.keeps_graph()))
        return gradient

    vars(y.grad_fn).update(dict.fromkeys(autograd.NODE_ENTRIES, wrapper))
    y.backward(retain_graph=True)
    y.backward()
    assert autograd.function_of(y.grad_fn) is Double
    assert [keeps for _, keeps in seen] == [True, False] and seen[0][0] != seen[1][0]


def test_a_default_device_is_the_only_function_mode_that_does_not_count():
    assert (dispatch.has_function_mode(), dispatch.default_device()) == (False, None)
    with torch.device("meta"):
        assert (dispatch.has_function_mode(), dispatch.default_device()) == (False, torch.device("meta"))
        with torch.overrides.BaseTorchFunctionMode():
            assert dispatch.has_function_mode()


def test_a_factorization_checks_its_result_by_an_operator_of_its_own():
    with Recorder() as recorder:
        torch.linalg.inv(torch.eye(2))
    assert dispatch.LINALG_CHECK in recorder.ops


def test_compiling_leaves_distributions_checking_their_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()
    assert dynamo.compile_function(lambda x: x + 1, backend="eager")(torch.ones(())) == 2
    assert dynamo.distributions_validate()
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)


def test_a_modules_calls_can_be_wrapped_without_a_hook():
    layer = nn.Identity()
    holder, name, wrapper = modules.around_call(layer, lambda call, x: call(x) + 1)
    holder[name] = wrapper
    assert layer(1) == 2 and not layer._forward_hooks


def test_torchs_own_marks_on_a_tensor_are_told_from_the_users():
    torch._dynamo.mark_static_address(x := torch.ones(2, 2))
    torch._dynamo.mark_dynamic(x, 0)
    assert vars(x) and all(name.startswith(tensors.OWN_MARKS) for name in vars(x))
    assert getattr(x.add_(1), tensors.VERSION) == 1


def test_the_logger_of_breaks_that_a_backend_asks_for():
    assert torch._dynamo.exc.log is logging.getLogger(dynamo.GRAPH_BREAK_LOGGER)


class Listing(ObserverMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def note(self, op, args, kwargs, result):
        self.operators.append(op)


def test_operators_that_involve_the_host_are_seen_by_these_names(device):
    x, ends = torch.ones(4, 4, device=device), torch.tensor([4], dtype=torch.int32, device=device)
    with Listing() as seen:
        x[x[:, 0] > 0] = x * 2
        nn.utils.rnn.pack_padded_sequence(x, [4, 4, 4, 4])
        F.grouped_mm(x, x[None], offs=ends)
        with dispatch.without_modes():
            x.sin()
    assert {dispatch.PACK_SEQUENCES, dispatch.GROUPED_MATMUL} <= set(seen.operators)
    assert set(dispatch.INDEXED_WRITES) & set(seen.operators) and aten.sin.default not in seen.operators


def test_a_literal_can_be_made_to_start_on_the_host(device):
    with Listing() as seen, dispatch.literals_start_on_host():
        torch.tensor([1.0], device=device)
    assert seen.operators == [aten.lift_fresh.default] + [dispatch.TO_COPY] * (device != "cpu")
    assert not torch._C._only_lift_cpu_tensors()


def test_a_compiled_checkpoint_saves_a_random_state_and_draws_from_it_again(device):
    x = torch.ones(9, device=device)
    state, drawn = dispatch.SAVE_RANDOM_STATE(aten.rand_like.default, x)
    assert torch.equal(dispatch.WITH_RANDOM_STATE(state, aten.rand_like.default, x), drawn)


def test_a_modules_buffers_and_backward_hooks_are_in_these_tables():
    layer = nn.BatchNorm1d(2)
    layer.register_full_backward_hook(print), layer.register_full_backward_pre_hook(print)
    assert modules.buffer_table(layer)["running_var"] is layer.running_var
    assert [len(vars(layer)[name]) for name in modules.BACKWARD_HOOKS] == [1, 1]


def test_an_rnn_computes_on_stand_ins_and_leaves_flat_weights_where_they_are(device):
    layer = nn.GRU(4, 4).to(device)
    stand_ins = {id(each): nn.Parameter(each.detach()) for each in layer.parameters()}
    table, address = modules.parameter_table(layer), layer.weight_hh_l0.data_ptr()
    swaps = [(table, name, stand_ins[id(each)]) for name, each in table.items()]
    with swapped([*swaps, *rnn.weight_list_swaps(layer, stand_ins), rnn.KEEP_FLAT_WEIGHTS]), Listing() as seen:
        lists = [vars(layer)[name] for name in rnn.WEIGHT_LISTS]
        layer.flatten_parameters()
        layer(torch.ones(2, 4, device=device))[0].sum().backward()
        assert all(vars(layer)[name] is each for name, each in zip(rnn.WEIGHT_LISTS, lists, strict=True))
    assert all(each.grad is not None for each in stand_ins.values()) and layer.weight_hh_l0.grad is None
    assert stand_ins[id(layer.weight_hh_l0)].data_ptr() == address
    assert (rnn.CUDNN_RNN in seen.operators) == (device == "cuda")


def test_a_compiled_functions_node_can_be_told_from_a_checkpoints():
    x = torch.ones(2, requires_grad=True)
    assert autograd.is_compiled(dynamo.compile_function(lambda x: x.sin(), backend="aot_eager")(x).grad_fn)
    assert not autograd.is_compiled(torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True).grad_fn)


def test_a_checkpoints_nodes_have_packed_tensors():
    x = torch.ones(2, requires_grad=True)
    packed = torch.utils.checkpoint.checkpoint(lambda x: x.sin()[torch.tensor([0])], x, use_reentrant=False).grad_fn
    assert autograd.has_packed_tensors(packed) and autograd.has_packed_tensors(packed.next_functions[0][0])
    assert not any(autograd.has_packed_tensors(each.grad_fn) for each in (x.sin(), x + 1, x[torch.tensor([0])], x * 2))


def test_compiled_code_can_retain_its_graph_once():
    x = torch.ones(4, 4, requires_grad=True)
    compiled = dynamo.compile_function(lambda x: (x @ x).relu() @ x, backend="aot_eager")
    compiled(x).sum().backward()
    with pytest.raises(RuntimeError, match="donated"):
        compiled(x).sum().backward(retain_graph=True)
    with dynamo.retaining_once():
        (output := compiled(x)).sum().backward(retain_graph=True)
    assert output.grad_fn.saved_tensors and not autograd.has_packed_tensors(output.grad_fn)


def test_a_graph_that_is_not_cached_is_noticed_and_can_be_cached_under_its_key():
    """A worker's part is played by this process."""
    seen = []

    def backend(graph, inputs):
        try:
            with aot_cache.offering_misses(lambda miss: not seen.append((miss, graph)) and len(seen) == 1):
                return inductor.compile_graph(graph, inputs, {})
        except aot_cache.Taken:
            return graph.forward

    def run():
        torch._dynamo.reset()
        return torch.compile(lambda x: x.mm(x), backend=backend, dynamic=False)(torch.ones(3, 3))

    with torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):
        run()
        ((miss, graph),) = seen
        assert isinstance(miss, aot_cache.Miss)
        assert miss.key and [each.shape for each in miss.inputs] == [(3, 3)] and miss.static_inputs == []
        assert not miss.is_damaged
        with aot_cache.caching_as(miss.key, []) as mode:
            inductor.compile_graph(graph, [mode.from_tensor(torch.ones(3, 3), static_shapes=True)], {})
        assert run().eq(3).all() and len(seen) == 1
    with torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):  # this one is not taken
        assert run().eq(3).all() and run().eq(3).all() and len(seen) == 2


def test_code_for_other_sizes_is_not_taken_for_damage():
    misses = []

    def backend(graph, inputs):
        with aot_cache.offering_misses(misses.append):
            return inductor.compile_graph(graph, inputs, {})

    def run(size):
        torch._dynamo.reset()
        torch.compile(lambda x: x[:4].mm(x.T), backend=backend, dynamic=True)(torch.ones(size, 7))

    with torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):
        run(3), run(9)
        assert [miss.is_damaged for miss in misses] == [False, False] and misses[0].key == misses[1].key
        for path in Path(inductor.cache_folder(), "aotautograd", misses[0].key).iterdir():
            os.truncate(path, 100)
        run(9)
    assert misses[2].is_damaged


def test_a_size_can_be_made_again_from_its_expression():
    symbol = sympy.Symbol("s", integer=True, positive=True)
    with aot_cache.caching_as("key", []) as mode:
        size = aot_cache.evaluate(2 * symbol + 1, {symbol: aot_cache.new_size(mode, symbol, 5)})
        assert aot_cache.new_size(mode, sympy.Symbol("n", integer=True), 0).node.expr.free_symbols
    assert size.node.hint == 11 and len(size.node.expr.free_symbols) == 1


def test_settings_can_be_taken_to_another_process():
    saved, switches = aot_cache.saved_settings(), aot_cache.kernel_switches()
    with torch._inductor.config.patch(fallback_random=True), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        aot_cache.load_settings(saved)
        aot_cache.set_kernel_switches(switches)
        assert not torch._inductor.config.fallback_random and torch.backends.cuda.flash_sdp_enabled()


def test_fabrics_wrapper_and_its_hook_are_recognised():
    net = nn.Linear(2, 2)
    wrapper = lightning.Fabric(accelerator="cpu").setup(net)
    assert fabric.unwrapped(wrapper) is net is fabric.unwrapped(net)
    (hook,) = wrapper(torch.ones(2))._backward_hooks.values()
    assert fabric.is_fabric_hook(hook) and hook(torch.ones(2)) is None and not fabric.is_fabric_hook(partial(print))


def test_bytes_are_appended_to_tensorboards_file_behind_what_was_queued(tmp_path):
    board = pytest.importorskip("torch.utils.tensorboard").SummaryWriter(str(tmp_path))
    board.add_scalar("queued", 1.0)
    tensorboard.append_records(board.file_writer, b"the end")
    board.close()
    (file,) = tmp_path.glob("events.*")
    assert b"queued" in file.read_bytes() and file.read_bytes().endswith(b"the end")


def test_operators_are_found_by_their_names():
    for op in (torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.ops.higher_order.tag_activation_checkpoint):
        assert operator.attrgetter(aot_cache.operator_name(op))(torch.ops) is op
    assert aot_cache.operator_name(torch.add) is None


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_selective_checkpoint_is_told_from_a_plain_one(is_selective):
    found, policy = [], partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [])
    options = {"use_reentrant": False, **({"context_fn": policy} if is_selective else {})}

    def backend(graph, inputs):
        found.extend(map(aot_cache.has_checkpoint_policy, graph.children()))
        return lambda *inputs: inputs

    torch._dynamo.reset()
    function = torch.compile(lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, **options), backend=backend)
    function(torch.ones(2, requires_grad=True))
    assert found == [is_selective]


def test_an_additive_metrics_forward_assigns_only_its_states_and_results_and_ignores_its_count():
    import torchmetrics as library

    plain, ours = (library.Accuracy("multiclass", num_classes=3) for _ in range(2))
    for _ in range(3):
        batch = torch.randn(8, 3), torch.randint(3, (8,))
        ours.compute() if ours.update_called else None
        with torchmetrics.as_first_call(ours):
            before, value = dict(vars(ours)), ours(*batch)
            assigned = {name for name, each in vars(ours).items() if each is not before[name]}
        assert assigned == {*torchmetrics.state_names(ours), *torchmetrics.RESULTS} and value == plain(*batch)
    assert ours.update_count == 3 and ours.compute() == plain.compute() and torchmetrics.is_additive(ours)

    averaging, syncing = library.SumMetric(), library.SumMetric(dist_sync_on_step=True)
    averaging.add_state("mean", torch.zeros(()), "mean")
    others = averaging, syncing, library.AUROC("binary"), library.MaxMetric(), plain + ours, nn.Identity()
    assert torchmetrics.is_additive(library.SumMetric()) and not any(map(torchmetrics.is_additive, others))
