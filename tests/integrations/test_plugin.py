import functools
import importlib
import json
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as builtin

from lightning_fastpath import FastPath, FastPathStrategy
from lightning_fastpath.errors import ConfigError
from tests.training import QUIET, ConvNet, Task, assert_same_weights, batches, fit

CPU_QUIET = {**QUIET, "accelerator": "cpu", "max_epochs": 1}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return pytest.importorskip(request.param)


def module_in(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = ConvNet()

        def training_step(self, batch, batch_idx):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    return Model()


@pytest.mark.parametrize("route", ["plugins", "callbacks", "both", "strategy", "barebones", "subclass"])
def test_every_route_is_active_in_both_namespaces(pl, route):
    fastpath = (FastPathStrategy if route == "strategy" else FastPath)(backend="eager")
    arguments = {
        "callbacks": {"callbacks": [fastpath]},
        "both": {"plugins": [fastpath], "callbacks": [fastpath]},
        "strategy": {"strategy": fastpath},
        "barebones": {"plugins": fastpath, "barebones": True},
    }.get(route, {"plugins": [fastpath]})
    trainer_class = type("Custom", (pl.Trainer,), {}) if route == "subclass" else pl.Trainer
    plain, fast = module_in(pl), module_in(pl)
    pl.Trainer(**CPU_QUIET).fit(plain, batches())
    trainer_class(**CPU_QUIET, **arguments).fit(fast, batches())
    assert_same_weights(fast, plain)
    assert fastpath.report().regions[0].fast_calls == 6


@pytest.mark.parametrize("sync_batchnorm", [True, False])
@pytest.mark.parametrize("route", ["plugins", "strategy"])
def test_it_takes_nothing_from_the_user(pl, route, sync_batchnorm):
    checkpoint_io = importlib.import_module(f"{pl.__name__}.plugins.io").TorchCheckpointIO()
    environment = importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()
    ours = {"strategy": FastPathStrategy()} if route == "strategy" else {"strategy": "ddp"}
    plugins = [checkpoint_io, environment, *([FastPath()] if route == "plugins" else [])]
    trainer = pl.Trainer(
        **CPU_QUIET, **ours, devices=2, precision="bf16-mixed", sync_batchnorm=sync_batchnorm, plugins=plugins
    )
    strategy = trainer.strategy
    assert isinstance(strategy, pl.strategies.DDPStrategy) and strategy.world_size == 2 and strategy.launcher
    assert strategy.checkpoint_io is checkpoint_io and strategy.cluster_environment is environment
    assert trainer.precision == "bf16-mixed"
    assert type(strategy._layer_sync) is (pl.plugins.TorchSyncBatchNorm if sync_batchnorm else type(None))
    assert sum(isinstance(callback, FastPath) for callback in trainer.callbacks) == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda init: functools.partialmethod(init, max_epochs=3),
        lambda init: lambda self, **arguments: init(self, max_epochs=3, **arguments),
    ],
    ids=["partialmethod", "function"],
)
def test_a_library_may_wrap_the_trainers_constructor(pl, wrap, monkeypatch):
    monkeypatch.setattr(pl.Trainer, "__init__", wrap(pl.Trainer.__init__))
    arguments, fastpath = {"accelerator": "cpu", **QUIET}, FastPath()
    assert pl.Trainer(**arguments).max_epochs == 3
    assert fastpath in pl.Trainer(**arguments, plugins=[fastpath]).callbacks


def test_the_strategy_is_the_users_own_object_and_can_be_pickled(pl):
    strategy = FastPathStrategy()
    trainer = pl.Trainer(**CPU_QUIET, strategy=strategy)
    assert trainer.strategy is strategy and isinstance(strategy, pl.strategies.SingleDeviceStrategy)
    assert isinstance(pickle.loads(pickle.dumps(trainer)).strategy, FastPathStrategy)


def test_it_does_not_leak_into_a_later_trainer_through_a_shared_list():
    shared = [builtin.Timer()]
    L.Trainer(**CPU_QUIET, plugins=[FastPath()], callbacks=shared)
    assert not any(isinstance(callback, FastPath) for callback in L.Trainer(**CPU_QUIET, callbacks=shared).callbacks)


def test_two_fastpaths_are_refused():
    with pytest.raises(ConfigError, match="two FastPaths"):
        L.Trainer(**CPU_QUIET, plugins=[FastPath()], callbacks=[FastPath()])


def test_one_plugin_and_one_model_serve_fit_test_predict_and_fit_again(target):
    class Full(Task):
        def test_step(self, batch, batch_idx):
            self.log("test", self.loss(*batch))

        def predict_step(self, batch):
            return self.net(batch[0])

    def cycle(fastpath):
        first = fit(Full, fastpath, target)
        score = first.trainer.test(first.model, batches(side=9), verbose=False)[0]["test"]
        prediction = first.trainer.predict(first.model, batches([1]))
        return fit(lambda: first.model, fastpath, target), score, prediction

    (fast, *results), (plain, *expected) = cycle(FastPath(backend="eager")), cycle(None)
    fast.assert_fast(target)
    assert_same_weights(fast.model, plain.model)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def test_the_table_is_printed_once_and_the_report_is_json(capsys):
    fast = fit(Task, FastPath(backend="eager"))
    printed = capsys.readouterr().out
    assert printed.count("compiled blocks") == printed.count("agreement:") == 1
    assert "net     active  eager    float32" in printed and "skipped cuda_graphs in net: they need a CUDA" in printed
    assert json.loads(json.dumps(fast.report)) == fast.report


def test_a_run_that_ends_during_warm_up_says_so(capsys):
    fit(Task, FastPath(), max_steps=2)
    assert "not yet been called often enough" in capsys.readouterr().out


def test_no_compiler_setting_outlives_the_run():
    def settings():
        configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config)
        return [config.get_config_copy() for config in configs], torch.cuda.is_current_stream_capturing

    fastpath = FastPath(regions=["net"], backend="aot_eager")
    importlib.import_module("torch._inductor.config")
    before = settings()
    fit(Task, fastpath).assert_fast()
    assert settings() == before


def test_lightning_cli_builds_it_from_yaml(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    entry = {"class_path": "lightning_fastpath.FastPath", "init_args": {"backend": "eager", "regions": ["net"]}}
    monkeypatch.setattr("sys.argv", ["train"])
    for key in ("plugins", "callbacks"):
        (tmp_path / "config.yaml").write_text(json.dumps({"trainer": {**CPU_QUIET, key: [entry]}}))
        cli = LightningCLI(Task, args=["--config", "config.yaml"], run=False, save_config_callback=None)
        cli.trainer.fit(cli.model, batches())
        (fastpath,) = [callback for callback in cli.trainer.callbacks if isinstance(callback, FastPath)]
        assert fastpath.report().regions[0].fast_calls == 6
