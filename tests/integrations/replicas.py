"""Scenarios for ``ranks``: the last rank would choose another optimizer kernel, and the replicas stay bitwise equal."""

import types
from dataclasses import replace

import lightning as L
import pytest
import torch
from torch import distributed, nn

from lightning_fastpath import FastPath
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.metrics.timing import StepClock
from lightning_fastpath.optim import group_guard
from lightning_fastpath.optim.optimizers import Optimizers
from lightning_fastpath.runtime.tuning import TuningPolicy
from lightning_fastpath.tune import plans
from tests.optim import simulated_apex
from tests.training import Task, assert_same_weights, batches, fit


class Replica(Task):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 4), nn.Flatten()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2**-7, eps=1e-3)


def assert_equal(weights):
    replicas = [None] * distributed.get_world_size()
    distributed.all_gather_object(replicas, [weight.detach().cpu() for weight in weights])
    torch.testing.assert_close(replicas[0], replicas[-1], rtol=0, atol=0)


def train(ranks, model=Replica, steps=6, callbacks=list, **options):
    """Returns the FastPath run, whose replicas are bitwise equal and whose weights are eager's."""
    own = torch.utils.data.DataLoader([(x + ranks.rank, y) for x, y in batches([4] * steps)], batch_size=None)
    plain, fast = [
        fit(
            model,
            plugin,
            ranks.target,
            own,
            callbacks=callbacks,
            strategy=ranks.strategy(),
            devices=2 if ranks.how == "gloo" else 1,
            use_distributed_sampler=False,
            gradient_clip_val=0.05,
        )
        for plugin in (None, FastPath(**{"regions": [], **options}))
    ]
    assert_equal(list(fast.model.net.parameters()))
    assert_same_weights(fast.model, plain.model, 1e-4)
    return fast


def assert_fused(fast):
    assert fast.rewrites["fused_optimizer"] == 1


def assert_declined(fast, ranks):
    assert "fused_optimizer" not in fast.rewrites
    assert ("another rank" in fast.skipped("fused_optimizer")) == (ranks.rank == 0)


def only_one_ranks_clock_favours_the_optimizer(ranks):
    now, switch, is_off = [0.0], Optimizers.switch_off, [False]

    class Ticking(Replica):
        def on_after_backward(self):
            now[0] += 0.1 if ranks.rank or is_off[0] else 0.05

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepClock, "_mark", lambda self: now[0])
        patch.setattr(Optimizers, "switch_off", lambda self, off: (is_off.insert(0, off), switch(self, off)))
        assert_fused(train(ranks, Ticking, steps=60))


def one_rank_has_other_options(ranks):
    assert_declined(train(ranks, optimizer=False if ranks.rank else "auto"), ranks)


def one_rank_has_another_plan(ranks):
    path = f"plan{ranks.rank}.json"
    plan = plans.SavedPlan("", {}, (), None, TuningPolicy().fuses_optimizer)
    (replace(plan, fused_optimizer=False) if ranks.rank else plan).save(path)
    assert_declined(train(ranks, plan=path), ranks)


def one_rank_forbids_fusing(ranks):
    class Forbidding(Replica):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), eps=1e-3, foreach=False, fused=False if ranks.rank else None)

    assert_declined(train(ranks, Forbidding), ranks)


def our_kernel_would_not_serve_one_rank(ranks):
    class Logging(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if ranks.rank and batch_idx == 3:
                trainer.optimizers[0].register_step_post_hook(lambda *_: None)

    for lack in ("Triton", "the self-check", "an unobserved step"):
        with pytest.MonkeyPatch.context() as patch:
            has_triton = not (ranks.rank and lack == "Triton")
            patch.setattr(group_guard, "kernels", types.SimpleNamespace(on_gpu=lambda _, has=has_triton: has))
            if ranks.rank and lack == "the self-check":
                patch.setattr(group_guard, "fault_on", lambda _: Code.WRONG_UPDATE())
            fast = train(ranks, callbacks=(lambda: [Logging()]) if lack == "an unobserved step" else list)
        assert_fused(fast)
        assert "all ranks" in fast.skipped("our optimizer kernel")


def one_ranks_group_stops_being_eligible(ranks, **options):
    class Drifting(Replica):
        def on_train_start(self):
            self.own = [nn.Parameter(torch.ones(2, dtype=kind, device=self.device)) for kind in (None, torch.complex64)]
            self.trainer.optimizers[0].param_groups[0]["params"] += self.own  # DDP does not know them

        def on_before_optimizer_step(self, optimizer):
            group, state = optimizer.param_groups[0], optimizer.state[self.net[0].weight]
            group["lr"] = torch.tensor(2**-7) if ranks.rank and self.global_step == 1 else 2**-7
            if ranks.rank and self.global_step == 4:
                state["exp_avg"] = state["exp_avg"].contiguous(memory_format=torch.channels_last)
            for step, weight in enumerate(self.own, start=2):
                weight.grad = torch.zeros_like(weight) if ranks.rank and self.global_step == step else None

    fast = train(ranks, Drifting, **options)
    assert_fused(fast)
    assert bool(fast.skipped("fused_optimizer for some updates")) == bool(ranks.rank)


def one_rank_starts_a_momentum_late(ranks):
    class Late(Replica):
        def configure_optimizers(self):
            self.own = [nn.Parameter(torch.ones(2, device=self.device))]
            return torch.optim.SGD(
                [*self.parameters(), *self.own], lr=0.3, momentum=0.9, dampening=0.3, weight_decay=0.1
            )

        def on_before_optimizer_step(self, optimizer):
            self.own[0].grad = torch.zeros_like(self.own[0]) if self.global_step >= 3 * ranks.rank else None

    assert_fused(train(ranks, Late))


def apex_runs_on_all_ranks_or_on_none(ranks):
    if ranks.how == "gloo":
        with pytest.MonkeyPatch.context() as patch:
            simulated_apex.install(patch)
            assert "another rank" in train(ranks, optimizer="auto" if ranks.rank else "apex").skipped("fused_optimizer")
            one_ranks_group_stops_being_eligible(ranks, optimizer="apex")


def a_trainer_of_one_rank_asks_no_other(ranks):
    if ranks.rank:
        assert_fused(fit(Replica, FastPath(regions=[]), ranks.target))
    distributed.barrier()


SCENARIOS = [
    only_one_ranks_clock_favours_the_optimizer,
    one_rank_has_other_options,
    one_rank_has_another_plan,
    one_rank_forbids_fusing,
    our_kernel_would_not_serve_one_rank,
    one_ranks_group_stops_being_eligible,
    one_rank_starts_a_momentum_late,
    apex_runs_on_all_ranks_or_on_none,
    a_trainer_of_one_rank_asks_no_other,
]
