"""Real NeMo, through the Hydra scripts in examples/. `make test-nemo` builds its environments and runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.training import ROOT

ENVIRONMENTS = os.environ.get("NEMO_ENVIRONMENTS")
pytestmark = pytest.mark.skipif(not ENVIRONMENTS, reason="run by `make test-nemo`")
ONLY_FOR_TESTS = ("TRITON_INTERPRET", "TORCHINDUCTOR_VEC_ISA_OK")  # the scripts run as they do for users
# In the plain run's process, because NeMo takes long to import.
TRAIN_THEN_RESTORE = """
import os, runpy, sys
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
sys.modules.update({name: None for name in sys.modules if name.startswith("lightning_fastpath")})
import torch
from nemo.collections.asr.models import EncDecCTCModel
fast, plain = (EncDecCTCModel.restore_from(f"{run}/conformer.nemo", map_location="cpu") for run in ("fast", "plain"))
torch.testing.assert_close(fast.decoder.state_dict(), plain.decoder.state_dict(), rtol=0, atol=1e-3)
"""


def python(environment, *arguments, **extra):
    command = [Path(ENVIRONMENTS, environment, "bin/python"), *arguments]
    variables = {name: value for name, value in os.environ.items() if name not in ONLY_FOR_TESTS}
    run = subprocess.run(command, env={**variables, "OMP_NUM_THREADS": "1", **extra}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


def train_both_ways(environment, script, loss, *overrides, plain_through=()):
    """Gives the regions that ran fast, by path."""
    runs = {}
    for name, extra in (("fast", overrides), ("plain", ["++model.fastpath=false"])):
        python(
            environment,
            *(plain_through if name == "plain" else ()),
            ROOT / "examples/nemo" / script,
            f"+exp_manager.explicit_log_dir={Path(name).resolve()}",
            *extra,
        )
        runs[name] = json.loads(Path(name, "summary.json").read_text())
    losses, expected = runs["fast"]["scalars"][loss], runs["plain"]["scalars"][loss]
    assert len(losses) >= 12 and losses == pytest.approx(expected, rel=2e-3)
    assert len(runs["fast"]["scalars"]["fastpath/step_time_ms"]) == len(losses)
    assert runs["plain"]["report"] is None and "fastpath/step_time_ms" not in runs["plain"]["scalars"]
    regions = runs["fast"]["report"]["regions"]
    return {each["path"]: each for each in regions if each["status"] == "active" and each["fast_calls"]}


def test_a_conformer_trains_as_before_and_its_nemo_file_restores_without_the_package():
    regions = train_both_ways(
        "nemo3", "conformer.py", "train_loss", "++model.fastpath=true", plain_through=["-c", TRAIN_THEN_RESTORE]
    )
    assert {path: region["backend"] for path, region in regions.items()} == {
        "encoder": "inductor",
        "decoder": "inductor",
    }


def test_stable_diffusion_trains_as_before_with_options_from_a_mapping():
    regions = train_both_ways(
        "nemo2", "stable_diffusion.py", "reduced_train_loss", "++model.fastpath.backend=aot_eager"
    )
    assert set(regions) == {"model.encode_first_stage", "model.cond_stage_model.transformer", "model.apply_model"}
    assert all(region["compiled_blocks"] > 1 for region in regions.values())


def test_nemos_own_inductor_keeps_the_unet_and_a_ready_config_sets_the_rest():
    ready = ["--config-dir", ROOT / "configs", "+fastpath=no_compiler"]
    overrides = ["model.inductor=true", "trainer.max_steps=10", f"+exp_manager.explicit_log_dir={Path.cwd()}"]
    python("nemo2", ROOT / "examples/nemo/stable_diffusion.py", *ready, *overrides, TORCH_COMPILE_DISABLE="1")
    report = json.loads(Path("summary.json").read_text())["report"]
    active = {each["path"]: each["backend"] for each in report["regions"] if each["status"] == "active"}
    assert active["model.encode_first_stage"] == "eager" and not any("apply_model" in path for path in active)
    assert any("diffusion_model" in row["path"] and "compiled it" in row["reason"] for row in report["skipped"])
