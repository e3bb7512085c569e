import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_fastpath.bench.stats.kernel_names import ranked_changes
from lightning_fastpath.runs import Kernel, Measurement
from tests.cli.records import assert_refused, measurement, record, run

NORM = "void at::native::(anonymous namespace)::GammaBetaBackwardCUDAKernel<{}>(long, long, float const*)"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<{}, at::native::{}, std::array<char*, 3ul> >(int)"


@pytest.fixture
def regression():
    record(measurement(10, kernels={"gemm": 7, NORM.format("float"): 1, "copy": 2}), cudnn=9).save("a.json")
    slower = measurement(12, kernels={"gemm": 7.5, NORM.format("float, 32u, true"): 4, "copy": 0.5})
    record(slower, cudnn=9, torch="2.14").save("b.json")


def test_a_regression_is_traced_to_its_kernel_and_its_environment(regression, capsys):
    status, out, _ = run(capsys, "compare", "a.json", "b.json")
    lines = [line.split() for line in out.splitlines()]
    assert status == 0
    assert out.startswith("eager: slower, +20.0%")
    ranked = [(line[0], line[-1]) for line in lines if "->" in line]
    assert ranked == [("+3.000", "GammaBetaBackwardCUDAKernel"), ("+0.500", "gemm"), ("-1.500", "copy")]
    assert ["torch", "2.11", "2.14"] in lines
    assert "cudnn" not in out


def test_a_speed_up_ranks_the_largest_saving_first(regression, capsys):
    status, out, _ = run(capsys, "compare", "b.json", "a.json", "--fail-above", "0")
    assert (status, out.split(",")[0]) == (0, "eager: faster")
    assert out.index("GammaBeta") < out.index("gemm") < out.index("copy")


@pytest.mark.parametrize(("limit", "status"), [("19", 1), ("5%", 1), ("21", 0)])
def test_it_fails_a_job_above_the_threshold(regression, capsys, limit, status):
    assert run(capsys, "compare", "a.json", "b.json", "--fail-above", limit)[0] == status


def test_noise_fails_no_job(regression, capsys):
    record(Measurement("eager", (8.0, 15.0, 9.0, 16.0))).save("noisy.json")
    status, out, _ = run(capsys, "compare", "a.json", "noisy.json", "--fail-above", "1")
    assert status == 0
    assert out.startswith("eager: within noise, +20.0%")


def test_compare_and_report_need_no_torch(regression):
    Path("torch.py").write_text("raise ImportError('torch is not installed')")  # `-m` looks in this folder first
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    for words, status in (("compare a.json b.json --fail-above 5", 1), ("report a.json --html a.html", 0)):
        command = [sys.executable, "-m", "lightning_fastpath", *words.split()]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == status
        assert done.stdout and "Traceback" not in done.stderr


def test_variants_are_matched_by_name_or_picked(capsys):
    record(measurement(10), measurement(5, "fastpath"), measurement(7, "compile")).save("a:1.json")
    record(measurement(5, "fastpath"), command="fit").save("logs/")
    out = run(capsys, "compare", "a:1.json", "logs")[1]
    assert out.startswith("fastpath: within noise")
    assert "In one run only: eager, compile" in out
    assert "how busy" not in out
    out = run(capsys, "compare", "a:1.json:eager", "logs")[1]
    assert out.startswith("eager -> fastpath: faster, -50.0%") and "how busy" in out
    assert_refused(capsys, "compare", "a:1.json:eagre", "logs", saying="Did you mean 'eager'")
    record(measurement(5, "other")).save("other.json")
    assert_refused(capsys, "compare", "a:1.json", "other.json", saying="RUN:VARIANT")


def test_a_changed_batch_size_is_pointed_out(capsys):
    record(measurement(10, samples_per_step=4)).save("a.json")
    record(measurement(15, samples_per_step=8)).save("b.json")
    assert "Per sample, the change is -25.0%" in run(capsys, "compare", "a.json", "b.json")[1]


def test_bad_input_is_refused_in_one_line(regression, capsys):
    record(Measurement("eager", (1.0,)), command="fit").save("short.json")
    assert_refused(capsys, "compare", "a.json", "short.json", saying="Train for longer")
    assert_refused(capsys, "compare", "a.json", "missing.json", saying="no such file")
    assert_refused(capsys, "compare", "a.json", "b.json", "--fail-above", "nan", saying="not a percentage")
    assert_refused(capsys, "compare", "a.json", saying="fastpath compare --help")
    assert_refused(capsys, saying="fastpath --help")


def changes(before, after):
    kernels = ([Kernel(name, ms) for name, ms in side.items()] for side in (before, after))
    return {each.name: each.ms for each in ranked_changes(*kernels, slower=True)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (NORM.format("float, float"), NORM.format("c10::BFloat16, float, 32u")),
        ("triton_red_fused_native_layer_norm_12", "triton_red_fused_native_layer_norm_7"),
        (ELEMENTWISE.format(4, "AddFunctor<float>"), ELEMENTWISE.format(8, "CUDAFunctor_add<float>")),
        ("sm90_xmma_gemm_bf16_tn_n_tilesize128x128x64_cublas", "sm90_xmma_gemm_bf16_tn_n_tilesize64x256x64_cublas"),
    ],
)
def test_a_kernel_is_recognised_under_a_new_name(old, new):
    assert list(changes({old: 1}, {new: 3}).values()) == [2]


def test_operations_that_share_a_launcher_stay_apart():
    add, fill = (ELEMENTWISE.format(4, functor) for functor in ("CUDAFunctor_add<float>", "FillFunctor<float>"))
    before = {add: 1, fill: 2, "aten::max_pool2d": 1}
    after = {add.replace("<4", "<8"): 4, fill: 1, "aten::max_pool3d": 1}
    assert changes(before, after) == {
        "vectorized_elementwise_kernel[CUDAFunctor_add]": 3,
        "vectorized_elementwise_kernel[FillFunctor]": -1,
        "aten::max_pool2d": -1,
        "aten::max_pool3d": 1,
    }
