import importlib
import json
import os
import re
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest.mock import Mock

import lightning as L
import pytest
import torch

from lightning_fastpath import backends
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.bench.workloads import PER_VARIANT
from lightning_fastpath.integrations.lightning.progress import Progress
from lightning_fastpath.runs import Run
from lightning_fastpath.tune.parts import Parts
from lightning_fastpath.workers import pool
from tests.cli.records import run
from tests.training import ROOT, Task, prepare_target

pytest.importorskip("diffusers")

RESULTS = ROOT / "benchmarks/results"
HAND_TUNING = "hand_tuning_h200.json"
OWN_PEERS = """
import lightning as L
import torch


class ByHand(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.automatic_optimization = torch.nn.Linear(2, 2), False

    def configure_optimizers(self):
        pass

    def training_step(self, batch, batch_idx):
        (loss := self.net.weight.sum()).backward()
        return loss.detach()


def by_hand(workload):
    return ByHand(), {"gradient_clip_val": None}


def broken(workload):
    raise KeyError("weights")
"""


def test_a_run_saves_a_record_that_compare_and_report_read(tmp_path, capsys):
    (own := tmp_path / "own.py").write_text(OWN_PEERS)
    peers, path = ["fastpath-no-compiler", f"{own}:by_hand", f"{own}:broken"], tmp_path / "results.json"
    arguments = ["--workloads", "tiny", "--peers", *peers, "--rounds", "3", "--output", path, "--caches", tmp_path]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, text=True)
    assert "| tiny | broken | not run: KeyError: 'weights'" in printed
    assert (tmp_path / "tiny.fastpath-no-compiler/TORCHINDUCTOR_CACHE_DIR").is_dir()
    record = Run.load(path)
    fast, by_hand = record.variants
    assert len(fast.step_ms) == 3 and record.environment["torch"] and record.environment["diffusers"]
    assert [region["status"] for region in fast.report["regions"]] == ["active"] * 3
    assert fast.phases_ms["backward"] and (by_hand.phases_ms, by_hand.report) == ({}, None)
    warm_up = record.settings[PER_VARIANT][fast.name]
    assert len(warm_up["losses"]) == 4 and warm_up["warm_up_memory_gib"] > 0

    status, out, _ = run(capsys, "compare", f"{path}:fastpath-no-compiler", f"{path}:by_hand")
    assert status == 0 and "tiny/fastpath-no-compiler -> tiny/by_hand: " in out
    status, out, _ = run(capsys, "report", path)
    assert status == 0 and "Step times of tiny" in out and "tiny/broken" in out and "losses" not in out


def grouped(names, memory_gib, like=None):
    from benchmarks.packing import Packing
    from benchmarks.suite import peer_job

    groups = Packing(memory_gib, like).grouped([peer_job("f.py", *name.split("/")) for name in names.split()])
    return [" ".join(job.name for job in group) for group in groups]


def test_a_workloads_peers_are_grouped_by_memory():
    assert grouped("sd/a sd/b sd/c tiny/a tiny/b tiny/c", 79) == ["sd/a sd/b", "sd/c", "tiny/a tiny/b tiny/c"]


def test_a_record_gives_the_groups_and_the_memory_of_each_peer():
    record, peers = Run.load(RESULTS / HAND_TUNING), "sd/fastpath sd/expert sd/compile-graphs sd/eager"
    assert grouped(peers, 79, record) == grouped(peers, 999, record) == peers.rsplit(" ", 1)
    assert grouped(peers, 60, record) == ["sd/fastpath sd/expert", "sd/compile-graphs", "sd/eager"]


@pytest.fixture
def jobs_of(monkeypatch):
    from benchmarks import __main__ as command

    def names(*words):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, words)])
        monkeypatch.setattr(command, "run_and_save", started := Mock(return_value=Run.load(RESULTS / HAND_TUNING)))
        command.main()
        return [job.name for job in started.call_args.args[1]]

    return names


def test_a_record_names_the_peers_of_each_workload(jobs_of):
    variants = Run.load(RESULTS / HAND_TUNING).variants
    names = jobs_of("--like", RESULTS / HAND_TUNING)
    assert sorted(names) == sorted(each.name for each in variants)
    groups = {each.name: each.group for each in variants}
    assert names == sorted(names, key=groups.get)
    assert names[:5] == ["llama/liger", "llama/eager", "sd/fastpath", "sd/expert", "sd/compile-graphs"]
    only_vit = jobs_of("--like", RESULTS / HAND_TUNING, "--workloads", "vit")
    assert only_vit == ["vit/fastpath", "vit/compile-graphs", "vit/eager"]
    assert jobs_of("--workloads", "vit", "dit", "vit", "--peers", "eager") == ["vit/eager", "dit/eager"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing.json"], "Cannot read the run file"),
        ([RESULTS / "overhead.json"], "which is not built in here. Run the command that made it"),
        ([ROOT / "tests/released/63e9f2f/fastpath-run.json"], "which is not built in here"),
        ([RESULTS / HAND_TUNING, "--workloads", "vit", "dino"], "The record has no dino."),
        ([RESULTS / HAND_TUNING, "--peers", "eager"], "not allowed with argument --like"),
    ],
)
def test_a_record_that_cannot_be_repeated_is_refused(jobs_of, capsys, words, message):
    with pytest.raises(SystemExit):
        jobs_of("--like", *words)
    assert message in capsys.readouterr().err


def test_compare_pairs_two_peers_or_two_runs_by_workload(capsys, tmp_path):
    def titles(before, after):
        status, out, _ = run(capsys, "compare", tmp_path / before, tmp_path / after)
        assert status == 0
        return re.findall(r"^(.*): (faster|slower|within noise),", out, re.MULTILINE)

    whole = Run.load(RESULTS / HAND_TUNING)
    for name, workloads, factor in (("before", ("sd/", "vit/"), 2), ("after", ("sd/", "llama/"), 1)):
        chosen = (each for each in whole.variants if each.name.startswith(workloads))
        variants = tuple(replace(each, step_ms=tuple(factor * ms for ms in each.step_ms)) for each in chosen)
        replace(whole, variants=variants).save(tmp_path / f"{name}.json")
    assert titles("after.json:sd/eager", "after.json:sd/fastpath") == [("sd/eager -> sd/fastpath", "faster")]
    assert sorted(titles("after.json:eager", "after.json:fastpath")) == [
        (f"{name}/eager -> {name}/fastpath", "faster") for name in ("llama", "sd")
    ]
    assert titles("before.json:fastpath", "after.json:fastpath") == [("sd/fastpath", "faster")]
    peers = ("eager", "apex", "compile-graphs", "expert", "fastpath")
    assert {name for name, _ in titles("before.json:sd", "after.json")} == {f"sd/{peer}" for peer in peers}


@pytest.mark.parametrize(
    "name", [path.name for start in ("hand_tuning", "vae", "sd_train") for path in sorted(RESULTS.glob(f"{start}*"))]
)
def test_report_gives_each_recorded_workload_its_own_table(capsys, name):
    status, out, _ = run(capsys, "report", RESULTS / name)
    workloads = {each.name.partition("/")[0] for each in Run.load(RESULTS / name).variants}
    assert status == 0 and set(re.findall(r"Step times of (\S+)", out)) == workloads


def recorded(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("names", "page"),
    [
        (["hand_tuning_h200"], "benchmarks"),
        (["sd2_h100", "lora_8b_h100"], "benchmarks"),
        (["changing_sizes_h200"], "benchmarks"),
        (["everyday_h100_1", "everyday_h100_2", "everyday_h100_3", "everyday_h200"], "everyday"),
        (["projects_h100", "projects_h200_1", "projects_h200_2", "projects_h200_3"], "everyday"),
        (["evaluation_h200"], "evaluation"),
        (["loops_h200"], "other-loops"),
        (["tutorial_h200"], "benchmarks"),
        (["vae_encoder"], "thunder"),
    ],
)
def test_the_manual_shows_the_recorded_figures(names, page):
    from benchmarks.__main__ import table

    assert table(*(Run.load(RESULTS / f"{name}.json") for name in names)) in (ROOT / f"docs/{page}.md").read_text()


def test_the_page_on_start_up_shows_the_recorded_fits():
    from benchmarks.start_up import final_tiers, table

    records = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("start_up_*.json"))]
    tables = table(*records), final_tiers(Run.load(RESULTS / "final_tiers_h200.json"))
    assert all(each in (ROOT / "docs/start-up.md").read_text() for each in tables)


def test_the_manual_shows_each_step_beside_its_kernels():
    for each in Run.load(RESULTS / "kernels_h200.json").variants:
        step_ms, kernel_ms = statistics.median(each.step_ms), sum(kernel.ms for kernel in each.kernels)
        name, host_ms = each.name.partition("/")[0], statistics.median(each.host_ms)
        row = f"| {name} | {step_ms:.1f} | {kernel_ms:.1f} | {host_ms:.0f} |"
        assert row in (ROOT / "docs/benchmarks.md").read_text()


def test_the_nemo_page_shows_both_precisions():
    from benchmarks.sd_train import table

    runs = (Run.load(RESULTS / f"sd_train_{precision}.json") for precision in ("16", "bf16"))
    assert table(*runs) in (ROOT / "docs/nemo.md").read_text()


def test_the_manual_shows_the_overhead():
    from benchmarks.overhead import table

    assert table(Run.load(RESULTS / "overhead.json")) in (ROOT / "docs/throughput.md").read_text()


def test_the_readme_shows_the_figures_of_its_chart(tmp_path):
    from benchmarks import chart

    times = chart.step_times([RESULTS / HAND_TUNING])
    assert all(table in (ROOT / "README.md").read_text() for table in (chart.table(times), chart.everyday_table()))
    chart.plot(times, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("endurance", "same-results"),
        ("group_norm", "group-norm"),
        ("optimizer_step", "optimizer"),
        ("planning", "internals/architecture"),
        ("overlap", "many-devices"),
    ],
)
def test_each_smaller_benchmark_has_its_table_in_the_manual(name, page):
    assert importlib.import_module(f"benchmarks.{name}").table(recorded(name)) in (ROOT / f"docs/{page}.md").read_text()


EVERYDAY = ["lora", "lora-any", "moe", "whisper", "wav2vec2", "detr", "faster-rcnn", "dino", "dcgan", "lstm", "gnn"]
STANDARD = ["tutorial", "bert", "clip", "dit", "qwen", "llama", "convnext", "efficientnet", "vit", "deeplab", "unet3d"]


def small_workload(name):
    from benchmarks import everyday, records, standard

    for library in ("peft", "scipy", "timm", "torch_geometric"):
        pytest.importorskip(library)
    torch.manual_seed(0)
    return (everyday.EVERYDAY | standard.STANDARD | records.RECORDS)[name](small=True)


@pytest.mark.parametrize("name", [*EVERYDAY, *STANDARD, "sd2", "lora-8b"])
def test_a_small_workload_trains(name):
    from benchmarks.batches import batches_of

    workload = small_workload(name)
    module = workload.module
    assert all(part.modules(module) for part in workload.parts)
    trainer = L.Trainer(
        accelerator="cpu", precision=workload.precision, max_epochs=1, limit_train_batches=2, barebones=True
    )
    before = [parameter.detach().clone() for parameter in trainer.precision_plugin.convert_module(module).parameters()]
    trainer.fit(module, batches_of(workload, torch.device("cpu")))
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert not all(map(torch.equal, before, module.parameters()))


def test_each_round_has_new_batches_whatever_the_length_of_the_warm_up(monkeypatch, tmp_path):
    from benchmarks import training

    def sizes_in_rounds(warm_up_steps):
        sizes, rounds, requests = [], [], iter(["round", "round", "finish"])

        class Sizes(L.Callback):
            def on_train_batch_start(self, trainer, module, batch, batch_idx):
                sizes.append((batch.num_nodes, batch.num_edges))

        def exchange(answer):
            if "losses" in answer:
                assert len(answer["losses"]) == warm_up_steps
            else:
                rounds.append(sizes[-stopwatch.round_steps :])
            return next(requests)

        monkeypatch.setitem(training.WORKLOADS, "gnn", lambda: replace(small_workload("gnn"), batches=3))
        monkeypatch.setitem(training.PEERS, "eager", lambda workload: (workload.module, {"callbacks": [Sizes()]}))
        monkeypatch.setattr(training, "warm_up_steps", lambda workload: warm_up_steps)
        stopwatch = Stopwatch(exchange, None)
        training.fit(stopwatch, str(tmp_path), "gnn", "eager", None)
        return rounds

    first, second = sizes_in_rounds(warm_up_steps=5)
    assert len({*first, *second}) == 6 and sizes_in_rounds(warm_up_steps=18) == [first, second]


@pytest.mark.workers
def test_the_workers_peer_reaches_its_final_tier_beside_the_others(monkeypatch, tmp_path):
    from benchmarks import training
    from benchmarks.base import Supervised, Workload

    def exchange(answer):
        report = stopwatch.plugin_report()
        blocks.append(report and report["regions"][0]["compiled_blocks"])
        return next(requests)

    prepare_target("simulated", monkeypatch)
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    module = Supervised(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), lambda net, x: net(x).sum())
    monkeypatch.setitem(training.WORKLOADS, "tiny", lambda: Workload(module, (), lambda: torch.randn(2, 4)))
    blocks, requests, stopwatch = [], iter(["compile", "warm up", "finish"]), Stopwatch(exchange, 2)
    stopwatch.wait_for_start()
    training.fit(stopwatch, str(tmp_path), "tiny", "fastpath-workers", None)
    assert blocks == [None, 1, 1]


def test_the_peers_give_a_3d_net_channels_last_volumes(monkeypatch):
    from benchmarks import peers

    monkeypatch.setattr(peers, "_compile_parts", lambda *_, **__: None)
    weight = peers.compiled_graphs(small_workload("unet3d"))[0].model.up[0][0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last_3d) and not weight.is_contiguous()


def test_the_tuned_peer_keeps_the_settings_of_two_optimizers(monkeypatch):
    from benchmarks import peers

    monkeypatch.setattr(peers, "_compile_parts", lambda *_, **__: None)  # it sets the compiler's globals
    module, _ = peers.tuned(small_workload("dcgan"))
    settings = [(each.defaults["fused"], each.defaults["betas"]) for each in module.configure_optimizers()]
    assert settings == [(True, (0.5, 0.999))] * 2


LIGER = """
import sys, torch
from benchmarks import peers, workloads

def set_up(peer):
    torch.manual_seed(0)
    with torch.device(sys.argv[2]):
        workload = workloads.WORKLOADS[sys.argv[1]](small=True)
        module, batch = peers.PEERS[peer](workload)[0], workload.make_batch()
    return module, module.loss(batch) if sys.argv[2] == "cuda" else torch.zeros(())

peers._compile_parts = lambda workload, **_: print(*(part.path for part in workload.parts))
(_, expected), (module, found) = set_up("eager"), set_up("liger-compile")
torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)
print(sum(each.forward.__module__.startswith("liger") for each in module.modules()))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_liger_patches_the_model_inside_its_adapters_and_keeps_its_loss(device):
    """In a process of its own, since Liger patches transformers for good. Its kernels need a GPU."""
    pytest.importorskip("liger_kernel")
    printed = subprocess.check_output([sys.executable, "-c", LIGER, "lora-8b", device], cwd=ROOT, text=True)
    assert printed.split() == ["model.base_model.model.model", "8"]  # the head, five norms and two MLPs


def test_start_up_finds_the_stall_and_the_first_fast_steps_and_marks_a_projection(tmp_path):
    from benchmarks import start_up

    def run(lengths, eager_ms):
        measured = {"ends": list(accumulate(lengths)), "fit_s": sum(lengths) + 1, "final_tier_s": None, "report": None}
        return start_up.condensed(measured, 100, eager_ms)

    runs = {"eager": run([2] + [0.1] * 49, None), "fastpath": run([2, 0.3, 4] + [0.025] * 97, 100)}
    record = {"steps": 100, "workloads": {"clip": runs | {"tuned": {"error": "no memory"}}}}
    assert start_up.table(record).splitlines()[2:] == [
        "| clip | fastpath | 9.7 | about 12.9 | 0.75 | 4.0 | 6.3 |  | 25.0 |",
        "| clip | tuned | not run: no memory |  |  |  |  |  |  |",
    ]
    assert runs["fastpath"]["curve"].items() >= {"2": 2.3, "3": 6.3}.items()
    unsteady = {"ends": list(range(1, 50)), "fit_s": 50, "final_tier_s": None, "report": {"regions": []}}
    assert [start_up.condensed(unsteady, 100, None)[key] for key in ("fit_s", "step_ms")] == [None, None]
    start_up.plot(record, ["clip"], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_start_up_times_each_step_of_a_fit_whose_length_fastpath_knows(monkeypatch, tmp_path):
    from benchmarks import start_up, training

    known, left = [], Progress.batches_left
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(training.WORKLOADS, "lstm", partial(small_workload, "lstm"))
    monkeypatch.setitem(start_up.PEERS, "fastpath-two-tiers", start_up.PEERS["fastpath-no-compiler"])
    monkeypatch.setattr(Progress, "show", lambda self, text: known.append(left(self)))
    measured = start_up.measure("lstm", "fastpath", 6, 0, str(tmp_path), lambda: None)
    assert len(measured["ends"]) == 6 and measured["fit_s"] > measured["ends"][-1] >= measured["final_tier_s"] > 0
    assert known[:2] == [6, 5] and measured["report"]["regions"][0]["fast_calls"]


@pytest.mark.parametrize("loop", ["plain", "fabric", "hugging-face", "validate", "long-predict"])
def test_each_other_loop_gives_the_stopwatch_its_rounds(monkeypatch, tmp_path, loop):
    from benchmarks import loops

    answers, requests = [], iter(["round", "finish"])
    monkeypatch.setitem(backends.BACKENDS, "inductor", lambda options: None)
    monkeypatch.setitem(loops.WORKLOADS, "qwen", partial(small_workload, "qwen"))
    monkeypatch.setattr(loops, "_EVALUATION_WARM_UP", 4)
    for name in ("validation_step", "predict_step"):  # so that they are put back
        monkeypatch.setattr(loops.WORKLOADS["qwen"]().module.__class__, name, None)
    stopwatch = Stopwatch(lambda answer: answers.append(answer) or next(requests), 2)
    stopwatch.spare_steps = 4
    loops.fit(stopwatch, str(tmp_path), "qwen", f"{loop}-fastpath")
    assert stopwatch.is_done and len(answers[0]["losses"]) == 4 and answers[1]["samples"] == 4
    assert loop in ("validate", "long-predict") or stopwatch.plugin_report()["regions"][0]["fast_calls"]


@pytest.mark.ab_test
def test_no_ab_test_takes_the_fused_step_from_the_optimizers_benchmark(monkeypatch, request):
    from benchmarks import optimizer_step

    class Tokens(Task):
        def training_step(self, batch, batch_idx):
            return self.net(batch["tokens"]).square().mean()

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Parts, "switch_off", switch_off := Mock())
    event = Mock(**{"elapsed_time.return_value": 1.0})
    for name, stand_in in {"Event": event, "synchronize": Mock(), "_sleep": Mock()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    optimizer_step.measure(Tokens(torch.nn.Embedding(1000, 4)), "FastPath", "cpu")
    assert event.call_count > 2 * optimizer_step.TIMED_STEPS and not any(call.args[0] for call in switch_off.mock_calls)
