"""``model.fastpath`` in a model's own config, as NeMo's have."""

import pickle

import lightning as L
import pytest
from omegaconf import OmegaConf
from torch import nn

from lightning_fastpath import FastPath
from lightning_fastpath.errors import ConfigError, FastPathWarning
from tests.training import QUIET, ConvNet, Task, assert_same_weights, batches, fit


class Configured(Task):
    def __init__(self, *overrides):
        super().__init__()
        self.cfg = OmegaConf.from_dotlist(["lr=1", *overrides])
        OmegaConf.set_struct(self.cfg, True)


def fastpaths(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, FastPath)]


@pytest.mark.parametrize("value", ["true", "True", "'true'", "on", "1", "{}"])
def test_a_true_key_turns_it_on(value):
    run = fit(lambda: Configured(f"fastpath={value}"), max_steps=2)
    assert [region.path for region in fastpaths(run.trainer)[0].report().regions] == ["net"]


@pytest.mark.parametrize("overrides", [[], ["fastpath=false"], ["fastpath='off'"], ["fastpath=null"]], ids=str)
def test_a_false_key_or_none_does_nothing(overrides):
    assert fit(lambda: Configured(*overrides)).trainer.callbacks == []


def test_a_mapping_sets_options_and_a_path_is_found_under_the_inner_model():
    class Nested(Configured):
        def __init__(self, *overrides):
            super().__init__(*overrides)
            del self.net
            self.model = nn.ModuleDict({"net": ConvNet()})

        def loss(self, x, y):
            return self.model.net(x).square().mean()

    run = fit(lambda: Nested("fastpath.backend=aot_eager", "fastpath.regions=[net.features]"))
    (region,) = fastpaths(run.trainer)[0].report().regions
    assert (region.path, region.backend, region.fast_calls) == ("model.net.features", "aot_eager", 6)
    assert_same_weights(run.model, fit(Nested).model)


@pytest.mark.parametrize(("override", "message"), [("fastpath.bakend=x", "'backend'"), ("fastpath=ture", "mapping")])
def test_a_wrong_override_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        fit(lambda: Configured(override))


@pytest.mark.parametrize("section", ["fastpath=null", "fastpath.verify=false"])
def test_an_option_that_lacks_its_indent_is_refused(section):
    with pytest.raises(ConfigError, match=r"`exclude` is outside `model\.fastpath`"):
        fit(lambda: Configured(section, "exclude=[net]"))


def test_the_models_own_options_are_left_to_it():
    run = fit(lambda: Configured("channels_last=true", "optimizer=???", "fastpath.backend=eager"), max_steps=1)
    assert fastpaths(run.trainer)[0]._options == FastPath(backend="eager")._options


def test_the_scripts_own_fastpath_wins():
    own = FastPath(backend="eager")
    assert fastpaths(fit(lambda: Configured("fastpath=true"), own).trainer) == [own]


def test_a_trainer_can_be_pickled_and_forgets_the_key_of_an_earlier_model():
    trainer = pickle.loads(pickle.dumps(L.Trainer(**QUIET, accelerator="cpu", max_epochs=1)))
    trainer.fit(Configured("fastpath.backend=eager"), batches())
    assert fastpaths(trainer)[0].report().regions[0].fast_calls == 6
    trainer.fit(Task(), batches())
    assert not fastpaths(trainer)


def test_a_step_that_nemo_captures_whole_is_left_to_it():
    with pytest.warns(FastPathWarning, match="capture_cudagraph_iters"):
        trainer = L.Trainer(**QUIET, accelerator="cpu", max_epochs=1)
        trainer.fit(Configured("fastpath=true", "capture_cudagraph_iters=15"), batches())
    assert not fastpaths(trainer)[0].report().regions
