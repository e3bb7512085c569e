import itertools
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from lightning_fastpath.bench import jobs, profile, rounds, worker
from lightning_fastpath.bench.process import WorkerError
from lightning_fastpath.bench.stats.kernel_names import ranked_changes
from lightning_fastpath.option_text import parse_assignments
from lightning_fastpath.runs import Kernel, Run
from lightning_fastpath.runtime.audit import Auditor
from tests.cli import fake_workers, models
from tests.cli.records import assert_refused, measurement, record, run
from tests.training import ROOT, prepare_target

MODELS = models.__file__
SHORT = ("--rounds", 3, "--steps", 2, "--threads", 1)


def test_bench_measures_real_fits_in_turns(capsys, device):
    words = ("--variant", "backend=eager,cuda_graphs=false", "--set", "diary=diary.txt", "--set", "batch_size=6")
    status, out, error = run(
        capsys, "bench", f"{MODELS}:sleeper", *words, *SHORT, "--device", device, "--html", "a.html"
    )
    assert (status, error) == (0, "")
    (path,) = Path("runs").iterdir()
    saved = Run.load(path)
    eager, fast = saved.variants
    assert (eager.name, eager.report, fast.name) == ("eager", None, "backend=eager,cuda_graphs=false")
    assert [region["path"] for region in fast.report["regions"]] == ["net"]
    assert saved.environment["threads"] == 1
    assert (saved.environment["driver"] is not None) == (device == "cuda")
    for each in saved.variants:
        assert (len(each.step_ms), each.samples_per_step) == (3, 6)
        assert each.peak_memory_gib > 0
        assert any(kernel.name.startswith("aten::") for kernel in each.kernels) == (device == "cpu")
        assert sum(kernel.ms for kernel in each.kernels) > 0
    assert str(path) in out and "against eager" in out and "<svg" in Path("a.html").read_text()
    # Warm-up A B, rounds A B, B A, A B, profiles A B. A round is one step to settle and two that count.
    turns = [len(list(steps)) for _, steps in itertools.groupby(Path("diary.txt").read_text().split())]
    assert turns[2:6] == [3, 6, 6, 3] and len(turns) == 8


def test_a_sweep_keeps_the_points_that_ran_and_the_earlier_record(capsys):
    earlier = record(measurement(1))
    earlier.save("out.json")
    words = ("--vary", "batch_size=2,8", "--out", "out.json", *SHORT)
    status, out, error = run(capsys, "sweep", f"{MODELS}:crashes_when_large", *words)
    assert status == 2
    assert error.startswith("fastpath: eager@8: its process ended with status 7") and error.count("\n") == 1
    assert Run.load("out.json") == earlier
    saved = Run.load(out.rpartition("Saved ")[2].strip())
    assert (saved.swept, [(each.value, each.samples_per_step) for each in saved.variants]) == ("batch_size", [(2, 2)])


def test_fastpaths_named_ranges_are_neither_kernels_nor_operators():
    def names(device):
        times = {"self_cpu_time_total": 1, "device_time_total": 1, "count": 1, "is_user_annotation": False}
        events = [SimpleNamespace(key=key, device_type=DeviceType.CUDA, **times) for key in ("mm", "FastPath: net")]
        profiled = SimpleNamespace(key_averages=lambda: events)
        return [kernel.name for kernel in profile.kernel_times(profiled, torch.device(device), 1)]

    assert (names("cpu"), names("cuda")) == (["mm", "(Python between operators)"], ["mm"])


class Script:
    """Stands in for the pipes of a worker, which saves starting a process."""

    def __init__(self, *requests):
        self.requests, self.answers = iter(("warm up", *requests, "finish")), []

    def exchange(self, answer):
        self.answers.append(answer)
        time.sleep(0.2)  # another variant's turn
        return next(self.requests)


@pytest.fixture
def train(monkeypatch, tmp_path):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that the worker's seed is gone before the next test
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def train(function, *requests, file=MODELS, **fields):
        script = Script(*requests)
        final = worker.train(jobs.Job(str(file), function, **{"steps": 2, **fields}), str(tmp_path), script.exchange)
        return final.get("error") or script.answers[2:]

    return train


def test_the_early_audits_pass_before_the_rounds(train, monkeypatch):
    Path("small.py").write_text("from tests.training import *\ndef small(): return Task(), batches([4] * 200)\n")
    prepare_target("simulated", monkeypatch)
    monkeypatch.setattr(Auditor, "audit", lambda *_: audited.append(time.perf_counter()))
    monkeypatch.setattr(profile, "yardstick_ms", lambda: rounds_began.append(time.perf_counter()) or 1.0)
    audited, rounds_began = [], []
    train("small", "round", file=Path("small.py").resolve(), options={"backend": "eager"}, device="cpu")
    assert len(audited) == 6 and audited[-1] < rounds_began[0]


@pytest.mark.parametrize(("function", "passes"), [("sleeper", 1), ("manual", 2)])
def test_each_phase_gets_its_own_time(train, device, function, passes):
    answers = train(function, "round", "round", "round", device=device)
    expected = {
        "forward": models.FORWARD_MS * passes,
        "backward": models.BACKWARD_MS * passes,
        "optimizer": models.OPTIMIZER_MS * passes,
        "data_wait": models.LOADER_MS,
    }
    # A busy machine only adds time, so a span that went to the wrong phase leaves another short.
    for phase, ms in expected.items():
        assert median(answer["phases_ms"][phase] for answer in answers) > ms * 0.9, phase
    assert min(sum(answer["phases_ms"].values()) for answer in answers) < sum(expected.values()) * 1.9


def test_batches_that_were_loaded_between_rounds_do_not_hide_a_slow_loader(train):
    answers = train("slow_loader", "round", "round", "round")
    assert median(sum(answer["phases_ms"].values()) for answer in answers) > models.SLOW_LOADER_MS * 0.8


def test_a_pytorch_lightning_module_gets_its_own_trainer(train):
    pytest.importorskip("pytorch_lightning")
    (answer,) = train("other_namespace", "round", options={"backend": "eager"})
    assert answer["samples"] == 4


def test_a_slower_layer_norm_backward_comes_first(train, device):
    pytest.importorskip("vit_pytorch")

    def kernels(repeats):
        fields = {"arguments": {"norm_repeats": repeats, "batch_size": 2}, "device": device, "steps": 1}
        (answer,) = train("deepvit", "profile", file=ROOT / "examples/diagnosis.py", **fields)
        return [Kernel(**kernel) for kernel in answer["profiles"][-1]]

    first = ranked_changes(kernels(1), kernels(100), slower=True)[0]
    assert any(part in first.name for part in ("layer_norm_backward", "layer_norm_grad", "GammaBeta"))
    assert first.after.calls > 50 * first.before.calls > 0


@pytest.mark.parametrize(
    ("function", "fields", "message"),
    [
        ("sleepr", {}, "Did you mean 'sleeper'"),
        ("sleeper", {"arguments": {"image_size": 3}}, "Cannot call sleeper(batch_size, diary)"),
        ("sleeper", {"options": {"backnd": "eager"}}, "Did you mean 'backend'"),
        ("only_a_module", {}, "returned (Sleeper). Return a LightningModule and a DataLoader"),
        ("raises", {}, f"KeyError: 'weights' at {MODELS}:"),
        ("spent_loader", {}, "ran out of batches"),
    ],
)
def test_a_worker_says_what_is_wrong(train, function, fields, message):
    assert message in train(function, **fields)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", MODELS], "Write FILE.py:FUNCTION"),
        (["bench", "missing.py:build"], "no file missing.py"),
        (["bench", "*", "--variant", "fastpth"], "Did you mean 'fastpath'"),
        (["bench", "*", "--variant", "missing.yaml"], "Cannot read"),
        (["bench", "*", "--set", "size"], "KEY=VALUE"),
        (["bench", "*", "--set", "size=[1"], "cannot read the value"),
        (["bench", "*", "--rounds", "1"], "at least 3"),
        (["bench", "*", "--precision", "bf17"], "bf16-mixed"),
        (["bench", "*", "--out", "notes.txt"], "is not a run record"),
        (["bench", "*", "--out", "notes.txt/run.json"], "is not a folder"),
        (["bench", "*", "--html", "notes.txt"], "would replace"),
        (["sweep", "*", "--vary", "batchsize=1,2"], "Did you mean 'batch_size'"),
        (["sweep", "*", "--vary", "threads=4..2"], "cannot take '4..2'"),
        (["sweep", "*", "--vary", "threads=1..999999999"], "from 2 to 64"),
        (["sweep", "*", "--vary", "threads=1,2", "--threads", "2"], "both fixed and varied"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(capsys, monkeypatch, words, message):
    monkeypatch.delattr(rounds, "measure")
    Path("notes.txt").write_text("mine")
    assert_refused(capsys, *(f"{MODELS}:sleeper" if word == "*" else word for word in words), saying=message)
    assert Path("notes.txt").read_text() == "mine"


def test_variants_and_values_mean_what_they_seem_to():
    Path("mine.yaml").write_bytes("\ufeffmodel:\r\n  fastpath:\r\n    verify: off\r\n".encode())
    texts = ["eager", "eager", "compile-graphs", "regions=[a,b], exclude=*.gate,verify=False", "mine.yaml"]
    _, again, compiled, typed, mine = jobs.with_variants(jobs.Job("f.py", "f"), texts)
    assert (again.name, again.options, compiled.compile_mode) == ("eager-2", None, "reduce-overhead")
    assert typed.options == {"regions": ["a", "b"], "exclude": "*.gate", "verify": False}
    assert (mine.name, mine.options) == ("mine", {"verify": False})
    assert parse_assignments(["lr=1e-3", "size=full"], "--set") == {"lr": 0.001, "size": "full"}
    assert jobs.parse_sweep("image-size=8..24:8, 4") == ("image_size", [4, 8, 16, 24])
    assert jobs.at_value(again, "threads", 3) == replace(again, threads=3, value=3)


def test_groups_and_fresh_processes_follow_each_other_and_a_failed_profile_keeps_the_times(monkeypatch):
    def without_a_profiler(job, request):
        if request == "profile":
            raise WorkerError(job.label, "no profiler.")

    _, history = fake_workers.install(monkeypatch, without_a_profiler)
    results = rounds.measure([jobs.Job("f.py", "f", name=name) for name in "abc"], rounds.Schedule(2), 2, 2)
    found = [(each.step_ms, each.group, each.processes) for each in results.measurements]
    assert found == [((1, 1, 4, 4), 0, 2), ((2, 2, 5, 5), 0, 2), ((3, 3, 6, 6), 1, 2)]
    assert max(map(len, history)) == 2
    assert "times are kept" in str(results.failures[0])
