"""Trains each scenario with and without FastPath, on every rank: ``python -m tests.integrations.ranks HOW``."""

import datetime
import os
import sys
import uuid
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import strategies
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_fastpath import FastPath, accelerate, backends
from lightning_fastpath.api import report
from lightning_fastpath.cudagraphs import stages
from lightning_fastpath.metrics.timing import StepClock
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.entry import CacheEntry
from lightning_fastpath.tune.ab_test import ABTest
from lightning_fastpath.workers import pool
from tests import simulated_graphs
from tests.integrations import replicas
from tests.integrations.test_ddp_flags import Unused
from tests.integrations.test_ddp_visits import Shared
from tests.runtime.test_faults import BACKENDS
from tests.training import (
    Block,
    ConvNet,
    Scalars,
    Target,
    Task,
    batches,
    fit,
    skip_the_ab_test,
    skip_the_interpreted_layout_kernel,
)

TIMEOUT = datetime.timedelta(seconds=120)  # a rank that misses a collective fails instead of hanging


class CpuFSDP(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return fsdp.FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class Ranks:
    def __init__(self, engine, how):
        self.engine, self.how, self.rank = engine, how, int(os.environ.get("LOCAL_RANK", 0))
        self.target = Target("cpu" if how == "gloo" else "cuda", graphs=engine == "ddp")
        self.count = 1 if how == "nccl" else 2

    def strategy(self, **options):
        if self.engine == "fsdp2":
            sizes = {"data_parallel_size": self.count, "tensor_parallel_size": 1}
            return strategies.ModelParallelStrategy(**{**sizes, **options}, timeout=TIMEOUT)
        if self.engine == "fsdp":
            kind = CpuFSDP if self.how == "gloo" else strategies.FSDPStrategy
            return kind(**{"auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy({Block}), **options}, timeout=TIMEOUT)
        if self.how == "gloo-on-one-gpu":
            options |= {"parallel_devices": [torch.device("cuda", 0)] * 2, "process_group_backend": "gloo"}
        return strategies.DDPStrategy(**options, timeout=TIMEOUT)

    def compare(self, make_model, options=None, sizes=(4,) * 8, engine=None, tolerance=2e-5, **arguments):
        def make():
            model = make_model()
            if self.engine == "fsdp2" and "configure_model" not in vars(type(model)):
                model.__class__ = type("Sharded", (type(model),), {"configure_model": shard})
            return model

        own = [(x + self.rank, y) for x, y in batches(sizes)]
        fastpath = FastPath(**{"backend": "aot_eager", "channels_last": True, **(options or {})})
        plain, fast = [
            fit(
                make,
                plugin,
                self.target,
                torch.utils.data.DataLoader(own, batch_size=None),
                strategy=self.strategy(**(engine or {})),
                devices=2 if self.how == "gloo" else 1,
                use_distributed_sampler=False,
                **arguments,
            )
            for plugin in (None, fastpath)
        ]
        assert fast.trainer.world_size == self.count
        for read in (lambda model: model.losses, own_weights):
            torch.testing.assert_close(read(fast.model), read(plain.model), rtol=tolerance, atol=tolerance)
        if self.engine == "ddp":
            replicas.assert_equal(own_weights(fast.model))
        return fast

    @property
    def region(self):
        return "net" if self.engine == "ddp" else "net.blocks.1"


def shard(task):
    for unit in (*task.net.blocks, task.net):
        fsdp.fully_shard(unit, mesh=task.device_mesh["data_parallel"])


def own_weights(model):
    return [(each.to_local() if isinstance(each, DTensor) else each).detach().cpu() for each in model.parameters()]


def accumulating(ranks):
    logger = Scalars()
    fast = ranks.compare(Task, {"strict": True}, [4] * 12, accumulate_grad_batches=2, logger=logger)
    fast.assert_fast(ranks.target, ranks.region)
    assert fast.rewrites["channels_last"] > 0 and fast.region(ranks.region)["compiled_blocks"] > 0
    times, rates = logger.series("fastpath/step_time_ms"), logger.series("fastpath/samples_per_sec")
    samples = [round(time * rate / 1e3) for (_, time), (_, rate) in zip(times, rates, strict=True)]
    assert samples == ([] if ranks.rank else [8 * ranks.count] * 6)


def one_rank_falls_back(ranks):
    faulty = ranks.rank == ranks.count - 1
    fast = ranks.compare(Task, {"backend": BACKENDS["wrong backward"][0]} if faulty else None)
    assert (fast.region(ranks.region)["status"], bool(fast.warnings)) == ("fallback" if faulty else "active", faulty)


def one_rank_sees_other_shapes(ranks):
    fast = ranks.compare(Task, sizes=[4] * 12 if ranks.rank else [4, 4, 4, 4, 3, 4, 5, 6, 7, 8, 9, 10])
    assert fast.region(ranks.region)["fast_calls"] == (10 if ranks.rank else 7)


def one_rank_takes_a_detour(ranks):
    batch = [None]

    class Counting(Task):
        def on_train_batch_start(self, _, index):
            batch[0] = index

    def failing_once(graph, example_inputs):
        return lambda *args: (1 / (ranks.rank or batch[0] != 6), graph(*args))[1]

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=failing_once)
    fast = ranks.compare(Counting, {"backend": backend, "cuda_graphs": False})
    assert ("ZeroDivisionError" in fast.skipped("some backward passes")) == (ranks.rank == 0)


def mixed_precision(ranks):
    mixed = (ranks.engine, ranks.how) != ("fsdp", "gloo")  # Lightning's FSDP has autocast only for CUDA
    fast = ranks.compare(Task, {"strict": True}, tolerance=2e-2, precision="bf16-mixed" if mixed else "bf16-true")
    assert fast.region(ranks.region)["dtype"] == "bfloat16" and fast.region(ranks.region)["fast_calls"] == 6


def blocks_of_two_widths_and_a_path(ranks):
    def make():
        net = ConvNet()
        net.blocks[0].norm, net.blocks[0].conv = nn.GroupNorm(4, 8), nn.Conv2d(8, 8, 1)
        return Task(net)

    fast = ranks.compare(make, {"regions": ["net.blocks.*"], "exclude": ["net.blocks.0.norm"], "strict": True})
    assert [region["path"] for region in fast.report["regions"]] == ["net.blocks.0.conv", "net.blocks.1"]
    fast.assert_fast(ranks.target, "net.blocks.1")


def checkpointed_activations_and_validation(ranks):
    class Dropping(Block):
        def forward(self, x):
            return nn.functional.dropout1d(super().forward(x).flatten(2), 0.2, self.training).view(x.shape)

    class Validated(Task):
        def validation_step(self, batch, batch_idx):
            self.losses.append(self.loss(*batch))

        def val_dataloader(self):
            return batches([3], side=5)

    def make():
        net = ConvNet(Dropping)
        for block in net.blocks:
            block.conv = checkpoint_wrapper(block.conv)
        return Validated(net)

    policy = {"auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy({Dropping})} if ranks.engine == "fsdp" else None
    options = {"strict": True, "cuda_graphs": False}
    fast = ranks.compare(make, options, engine=policy, tolerance=1e-4, val_check_interval=4)
    assert fast.region(ranks.region)["fast_calls"] == 6


def collectives_inside(ranks, from_step):
    """The late one is on a path that was never watched, and only rank 0 has gone over to code for any size."""

    class Averaging(ConvNet):
        def forward(self, x):
            if self.step >= from_step:
                self.total.copy_(x.sum())
                distributed.all_reduce(self.total)
            return super().forward(x) * self.total.cos()

    class Stepping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.step = from_step if batch_idx >= from_step else 0

    def make():
        net = Averaging()
        net.register_buffer("total", torch.zeros(()))
        return Stepping(net)

    fast = ranks.compare(make, sizes=[4] * 12 if ranks.rank else range(4, 16))
    assert len(fast.warnings) == 1 and "other ranks" in fast.warnings[0]
    assert any(region["fast_calls"] for region in fast.report["regions"]) or not ranks.rank


def unused_weights(ranks):
    class Branching(ConvNet):
        def features(self, x):
            return self.blocks[int(x.sum().item() * 100) % 2](self.stem(x))

    fast = ranks.compare(lambda: Task(Branching()), engine={"find_unused_parameters": True})
    assert sum(region["fast_calls"] for region in fast.report["regions"]) >= 5  # with graphs it is split


def buckets_leave_during_the_backward_pass(ranks):
    class Listening(Task):
        def on_fit_start(self):
            self.events = []
            self.trainer.model.register_comm_hook(None, self.reduce)

        def on_before_backward(self, loss):
            self.events.clear()

        def reduce(self, _, bucket):
            self.events.append("bucket")
            return distributed.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook(None, bucket)

    graph = simulated_graphs.Graph if ranks.how == "gloo" else torch.cuda.CUDAGraph
    models, replay = [], graph.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "replay", lambda self: (models[-1].events.append("graph"), replay(self)))
        engine = {"bucket_cap_mb": 1e-3, "gradient_as_bucket_view": True, "static_graph": True}
        fast = ranks.compare(lambda: models.append(Listening()) or models[-1], engine=engine)
    fast.assert_fast(ranks.target)
    assert "graph bucket graph bucket graph" in " ".join(fast.model.events).replace("bucket bucket", "bucket")


def buffers_bucket_views_and_a_compressing_hook(ranks):
    class Compressing(Task):
        def on_fit_start(self):
            hook = distributed.algorithms.ddp_comm_hooks.default_hooks.fp16_compress_hook
            self.trainer.model.register_comm_hook(None, hook)

        def on_train_batch_end(self, *_):
            self.losses.append(self.net[1].running_mean.clone())

    def make():
        return Compressing(nn.Sequential(nn.Conv2d(3, 4, 6), nn.BatchNorm2d(4, eps=0.1), nn.Flatten(), nn.Linear(4, 2)))

    for broadcasts in (True, False):
        engine = {"broadcast_buffers": broadcasts, "gradient_as_bucket_view": True}
        arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "tolerance": 1e-3}
        ranks.compare(make, {"backend": "eager"}, engine=engine, **arguments).assert_fast(ranks.target)


def one_rank_is_eager_where_ddp_counts_visits(ranks):
    options = {"backend": "eager", "regions": [] if ranks.rank else ["net"]}
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "bucket_cap_mb": 1e-5}
    for net, engine, reason in [
        (Unused, {"static_graph": True}, None),
        (Shared, {"static_graph": True}, "static_graph"),
        (Unused, skipping, "skip_all_reduce_unused_params"),
    ]:
        fast = ranks.compare(lambda net=net: Task(net()), options, engine=engine, tolerance=1e-4)
        if not ranks.rank:
            assert reason in fast.region()["reason"] if reason else fast.region()["fast_calls"] >= 4


def tensor_parallel(ranks):
    class Parallel(Task):
        def configure_model(self):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net.head, self.device_mesh["tensor_parallel"], plan)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, foreach=False)

    def make():
        net = ConvNet()
        net.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        return Parallel(net)

    logger = Scalars()
    fast = ranks.compare(make, engine={"data_parallel_size": 1, "tensor_parallel_size": ranks.count}, logger=logger)
    if ranks.rank == 0:  # the ranks share one batch of four
        row = next(row for _, row in logger.rows if "fastpath/step_time_ms" in row)
        assert row["fastpath/samples_per_sec"] * row["fastpath/step_time_ms"] == pytest.approx(4000)
    assert fast.region("net.features")["fast_calls"] > 0 and fast.region()["status"] == "fallback"


def flattened_weights(ranks):
    class Flat(Task):
        def configure_optimizers(self):
            return torch.optim.SGD(self.trainer.model.parameters(), lr=0.05)

    fast = ranks.compare(Flat, engine={"use_orig_params": False})
    assert len(fast.warnings) == 1 and "use_orig_params" in fast.warnings[0]


def ranks_judge_the_race_differently(ranks):
    """On rank 0 a fast call takes time off the clock. On the other it gains nothing."""
    now, run, logger = [0.0], CacheEntry._run, Scalars()

    class Ticking(Task):
        def on_after_backward(self):
            now[0] += 0.1

    def faster(self, *args):
        now[0] -= 0.01 * (ranks.rank == 0)
        return run(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepClock, "_mark", lambda self: now[0])
        patch.setattr(CacheEntry, "_run", faster)
        patch.setitem(backends.BACKENDS, "inductor", lambda options: lambda graph, inputs: graph.forward)
        engine = {"static_graph": True} if ranks.engine == "ddp" else None
        options = {"backend": "auto", "channels_last": "auto", "optimizer": False}
        fast = ranks.compare(Ticking, options, engine=engine, sizes=[4] * 60, tolerance=1e-3, logger=logger)
    assert fast.region(ranks.region)["status"] == ("fallback" if ranks.rank else "active")
    if ranks.rank == 0:
        assert logger.series("fastpath/samples_per_sec")[0][1] == pytest.approx(40 * ranks.count)


def ranks_swap_in_different_steps_and_start_the_ab_test_in_one(ranks):
    """The jobs come back undone, which leaves the compile to each trainer."""
    job, blocks, starts, start = Future(), [], [], ABTest._start

    class Watched(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if plugin := next((each for each in self.trainer.callbacks if isinstance(each, FastPath)), None):
                blocks.append(sum(region.compiled_blocks for region in plugin.report().regions))
                if batch_idx == (7 if ranks.rank else 19):
                    job.set_result(pool.Outcome.REFUSED)

    with pytest.MonkeyPatch.context() as patch, torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):
        patch.setattr(pool, "capacity", lambda *_: 1)
        patch.setattr(policy, "KERNEL_SECONDS", float("inf"))
        patch.setattr(pool.Workers, "submit", lambda *_: job)
        patch.setattr(ABTest, "_start", lambda test, facts: starts.append(test.steps) or start(test, facts))
        net = partial(nn.Sequential, nn.Flatten())
        options = {"backend": "inductor", "channels_last": "auto"}
        fast = ranks.compare(lambda: Watched(net(nn.Linear(108, 2))), options, [4] * 34, tolerance=2e-4)
    assert blocks.index(1) == (9 if ranks.rank else 21) and fast.region()["graph_replays"] == 32 and starts == [32]


def accelerate_asks_the_other_ranks_only_when_told_that_all_use_it(ranks):
    def train(options):
        torch.manual_seed(0)
        net = ConvNet().to(ranks.target.accelerator)
        wrapped = nn.parallel.DistributedDataParallel(net if options is None else accelerate(net, **options))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
        for x, _ in batches([4] * 18):
            wrapped(x.to(ranks.target.accelerator) + ranks.rank).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        replicas.assert_equal(own_weights(net))
        return net

    plain, alone = train(None), train(None if ranks.rank else {"backend": "eager"})
    together = train({"backend": "eager", "optimizer": "torch"})
    for each in (alone, together):
        torch.testing.assert_close(own_weights(each), own_weights(plain), rtol=1e-4, atol=1e-4)
    assert "fused_optimizer x1" in str(report(together)) and report(together).regions[0].graph_replays == 16
    if ranks.rank == 0:
        assert ("cannot tell" in str(report(alone))) == (ranks.count > 1)
        assert report(alone).regions[0].graph_replays == 16


COMMON = [
    ranks_judge_the_race_differently,
    accumulating,
    one_rank_falls_back,
    one_rank_sees_other_shapes,
    one_rank_takes_a_detour,
    mixed_precision,
    blocks_of_two_widths_and_a_path,
    checkpointed_activations_and_validation,
]
SCENARIOS = {
    "ddp": [
        *COMMON,
        partial(collectives_inside, from_step=0),
        partial(collectives_inside, from_step=9),
        unused_weights,
        accelerate_asks_the_other_ranks_only_when_told_that_all_use_it,
        buckets_leave_during_the_backward_pass,
        buffers_bucket_views_and_a_compressing_hook,
        one_rank_is_eager_where_ddp_counts_visits,
    ],
    "fsdp": [*COMMON, flattened_weights],
    "fsdp2": [*COMMON, tensor_parallel],
}
WITH_REPLICAS = [ranks_swap_in_different_steps_and_start_the_ab_test_in_one, *replicas.SCENARIOS]
TIMED = (ranks_judge_the_race_differently, replicas.only_one_ranks_clock_favours_the_optimizer)


def run(ranks):
    has_replicas = ranks.engine == "ddp" and ranks.count > 1
    for scenario in SCENARIOS[ranks.engine] + (WITH_REPLICAS if has_replicas else []):
        with pytest.MonkeyPatch.context() as patch:
            if (ranks.engine, ranks.how) == ("ddp", "gloo"):
                simulated_graphs.install(patch)
            patch.setattr(pool, "capacity", lambda *_: 0)
            if scenario not in TIMED:
                skip_the_ab_test(patch)
            if scenario is not mixed_precision:
                skip_the_interpreted_layout_kernel(patch)
            print(f"{ranks.engine}: {scenario}", file=sys.stderr)
            scenario(ranks)


def main(how):
    """All engines share the processes, whose imports take longer than most scenarios."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    stages.MIN_STAGE_BYTES = 1
    for engine in ["ddp"] if how == "gloo-on-one-gpu" else SCENARIOS:
        run(ranks := Ranks(engine, how))
    Path(f"passed{ranks.rank}").touch()
    distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
