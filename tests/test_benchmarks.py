import importlib
import json
import subprocess
import sys

import pytest

from tests.training import ROOT

pytest.importorskip("diffusers")


def test_a_run_saves_its_windows_and_the_report(tmp_path):
    arguments = ["--workloads", "tiny", "--peers", "fastpath-no-compiler", "--output", tmp_path / "results.json"]
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments, "--caches", tmp_path], cwd=ROOT, check=True)
    assert (tmp_path / "tiny.fastpath-no-compiler/TORCHINDUCTOR_CACHE_DIR").is_dir()
    record = json.loads((tmp_path / "results.json").read_text())
    (row,) = record["results"]
    assert len(row["windows_ms"]) == 5 and record["environment"]["torch"]
    assert [region["status"] for region in row["report"]["regions"]] == ["active"] * 3


def test_a_warm_up_does_not_count_the_time_that_it_was_suspended():
    from benchmarks.scheduler import without_pauses

    result = {"warm_up_s": 12, "compiling_span": (10, 20)}
    assert without_pauses(result, [(0, 5), (8, 11), (13, 15), (19, 30), (31, 32)]) == {"warm_up_s": 8}


def recorded(name):
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


H200 = ["h200_first", "h200_second"]


@pytest.mark.parametrize(
    ("names", "page"),
    [
        (H200, "benchmarks"),
        *(([name], "benchmarks") for name in ("h200_warm_up", "h200_cold", "h100", "h100_warm_up")),
        (["vae_encoder"], "thunder"),
    ],
)
def test_the_manual_shows_the_recorded_figures(names, page):
    from benchmarks.__main__ import table

    rows = [row for name in names for row in recorded(name)["results"]]
    assert table(rows) in (ROOT / f"docs/{page}.md").read_text()


def test_the_nemo_page_shows_both_precisions():
    from benchmarks.sd_train import table

    rows = recorded("sd_train_16")["results"] + recorded("sd_train_bf16")["results"]
    assert table({"results": rows}) in (ROOT / "docs/nemo.md").read_text()


def test_the_manual_shows_the_overhead_on_a_gpu_too():
    from benchmarks.overhead import table

    assert table(recorded("overhead_gpu")) in (ROOT / "docs/tuning.md").read_text()


def test_the_readme_shows_the_figures_of_its_chart(tmp_path):
    from benchmarks import chart

    times = chart.step_times(ROOT / f"benchmarks/results/{name}.json" for name in H200)
    assert chart.table(times) in (ROOT / "README.md").read_text()
    chart.plot(times, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("endurance", "benchmarks"),
        ("group_norm", "group-norm"),
        ("optimizer_step", "optimizer"),
        ("overhead", "tuning"),
        ("planning", "benchmarks"),
        ("overlap", "many-devices"),
    ],
)
def test_each_smaller_benchmark_has_its_table_in_the_manual(name, page):
    assert importlib.import_module(f"benchmarks.{name}").table(recorded(name)) in (ROOT / f"docs/{page}.md").read_text()
