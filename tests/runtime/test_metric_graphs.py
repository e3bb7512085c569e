"""torchmetrics' forward from a graph gives eager's values, to the bit."""

import copy

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs.entry import CUDAGraphEntry
from lightning_fastpath.runtime import policy
from tests.training import Scalars, Task, fit, prepare_target

CLASSES = {"task": "multiclass", "num_classes": 4}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    monkeypatch.setattr(policy, "METRIC_STEPS", 0)
    monkeypatch.setattr(policy, "graph_gains", lambda eager_ms, graph_ms: True)
    return prepare_target(request.param, monkeypatch)


class Scored(Task):
    def __init__(self, metric, arguments=lambda logits, labels: (logits, labels)):
        super().__init__(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)))
        self.metric, self.arguments, self.seen = metric, arguments, []

    def loss(self, x, labels):
        logits = self.net(x)
        self.score(logits, labels)
        return F.cross_entropy(logits, labels)

    def score(self, logits, labels):
        self.seen.append(value := self.metric(*self.arguments(logits, labels)))
        if isinstance(value, dict):
            self.log_dict(self.metric, on_step=True, on_epoch=True)
        elif value.dim() == 0:
            self.log("score", self.metric, on_step=True, on_epoch=True)
        metrics = (each for each in self.metric.modules() if isinstance(each, tm.Metric))
        self.seen += [(copy.deepcopy(each.metric_state), each.update_count) for each in metrics]


def labelled(sizes):
    generator = torch.Generator().manual_seed(1)
    pairs = [(torch.randn(n, 8, generator=generator), torch.randint(4, (n,), generator=generator)) for n in sizes]
    return torch.utils.data.DataLoader(pairs, batch_size=None)


def metrics_replayed(make, target, options=None, sizes=(16,) * 13 + (5,), **arguments):
    """After asserting that the step has seen and logged the same as in eager."""
    runs = []
    for plugin in (None, FastPath(backend="eager", optimizer=False, throughput=False, **options or {})):
        logger = Scalars()
        run = fit(make, plugin, target, labelled(sizes), max_epochs=3, logger=logger, log_every_n_steps=1, **arguments)
        runs.append((run.model.seen, logger.rows))
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=0, equal_nan=True)
    assert not run.warnings and "forward" not in vars(run.model.metric)
    return run.rewrites.get("metric_graphs", 0)


def binary(logits, labels):
    return logits[:, 0].detach().sigmoid(), labels % 2


class Hits(tm.Metric):
    full_state_update = False

    def __init__(self, merge="sum"):
        super().__init__()
        self.weight = 1.0
        self.add_state("hits", torch.zeros(()), merge)

    def update(self, logits, labels):
        self.hits += self.weight * (logits.argmax(1) == labels).sum()

    def compute(self):
        return self.hits


def collection():
    return tm.MetricCollection([tm.Accuracy(**CLASSES), tm.Precision(**CLASSES), tm.Recall(**CLASSES)])


@pytest.mark.parametrize(
    ("make", "replayed"),
    [
        pytest.param(lambda: Scored(tm.Accuracy(**CLASSES)), 1, id="accuracy"),
        pytest.param(lambda: Scored(tm.F1Score("binary", validate_args=False), binary), 1, id="binary F1"),
        pytest.param(lambda: Scored(collection()), 3, id="collection"),
        pytest.param(lambda: Scored(Hits()), 1, id="the user's own"),
        pytest.param(lambda: Scored(Hits("max")), 1, id="a maximum"),
        pytest.param(lambda: Scored(tm.MeanSquaredError(), lambda x, y: (x[:, 0].detach(), y.float())), 1, id="MSE"),
        pytest.param(lambda: Scored(tm.MeanSquaredError(), lambda x, y: (x[:, 0], y.float())), 0, id="differentiable"),
        pytest.param(lambda: Scored(Hits("mean")), 0, id="a running mean"),
        pytest.param(lambda: Scored(tm.AUROC("binary"), binary), 0, id="lists"),
    ],
)
def test_values_states_and_logs_are_eagers(target, make, replayed):
    assert metrics_replayed(make, target) == replayed


@pytest.mark.parametrize(
    ("make", "replayed"),
    [
        pytest.param(lambda: Scored(tm.F1Score(**CLASSES, average="macro")), 1, id="bincount"),
        pytest.param(lambda: Scored(tm.Accuracy(**CLASSES, ignore_index=0)), 0, id="a mask"),
        pytest.param(lambda: Scored(tm.Accuracy("binary"), binary), 1, id="checks of values"),
        pytest.param(lambda: Scored(tm.ConfusionMatrix(**CLASSES)), 1, id="a matrix"),
        pytest.param(lambda: Scored(tm.MeanMetric(), lambda x, y: (x.detach().mean(),)), 1, id="a check for NaN"),
    ],
)
def test_so_are_those_of_metrics_that_read_values(target, make, replayed):
    assert metrics_replayed(make, target, precision="bf16-mixed") == replayed


def test_so_are_those_of_top_k_whose_one_hot_reads_the_labels_only_on_a_cpu(target):
    replayed = metrics_replayed(lambda: Scored(tm.Accuracy(**CLASSES, top_k=2)), target, precision="bf16-mixed")
    assert replayed == (target.accelerator == "cuda")


def test_a_wrong_replay_would_show(target, monkeypatch):
    def copy_outputs(entry):
        outputs = original(entry)
        return [each + (not entry.backward_graphs and len(calls) > 8) for each in calls.append(1) or outputs]

    original, calls = CUDAGraphEntry._copy_outputs, []
    monkeypatch.setattr(CUDAGraphEntry, "_copy_outputs", copy_outputs)
    with pytest.raises(AssertionError, match="not equal"):
        metrics_replayed(lambda: Scored(Hits()), target)


@pytest.mark.parametrize("change", ["a setting", "a state", "a reset", "a compute", "an update", "a copy"])
def test_what_the_step_does_to_it_in_mid_run_counts(target, change):
    class Changing(Scored):
        def score(self, logits, labels):
            metric = self.metric
            match change if self.global_step in (22, 23) else None:
                case "a setting":
                    metric.weight = 3.0
                case "a state":
                    metric.hits += 100
                case "a reset":
                    metric.reset()
                case "a compute":
                    self.seen.append(metric.compute())
                case "an update":
                    metric.update(logits, labels)
                case "a copy":
                    self.seen.append(metric.clone()(logits, labels))
            super().score(logits, labels)
            self.seen.append(metric.compute())

    assert metrics_replayed(lambda: Changing(Hits()), target) == 1


def test_a_check_that_fails_late_still_raises(target):
    class Late(Scored):
        def score(self, logits, labels):
            try:
                self.seen.append(self.metric(logits[:, 0].sigmoid(), labels % (3 if self.global_step == 30 else 2)))
            except RuntimeError as error:
                self.seen.append(len(str(error)))

    assert metrics_replayed(lambda: Late(tm.Accuracy("binary")), target, sizes=(16,) * 14) == 1
    fast = fit(lambda: Late(tm.Accuracy("binary")), FastPath(backend="eager"), target, labelled((16,) * 32))
    assert [type(each) for each in fast.model.seen[-3:]] == [torch.Tensor, int, torch.Tensor]


def test_a_metric_beside_the_layers_of_a_region_leaves_it_its_graph(target):
    from benchmarks.standard import Tutorial

    data = [{"image": torch.randn(2, 3, 32, 32), "label": torch.tensor([1, 2])}] * 24
    fast = fit(Tutorial, FastPath(backend="eager"), target, torch.utils.data.DataLoader(data, batch_size=None))
    assert fast.rewrites["metric_graphs"] == 1 and fast.region("forward")["graph_replays"] == 22


def test_a_region_whose_guard_covers_the_metric_is_not_prepared_again(target):
    class Holding(nn.Linear):
        def forward(self, x):
            return super().forward(x) * len(list(self.children()))

    class Held(Task):
        def loss(self, x, labels):
            self.net.metric(logits := self.net(x), labels)
            return F.cross_entropy(logits, labels)

    def make():
        (net := Holding(8, 4)).metric = Hits()
        return Held(net)

    with_metrics, without = (
        fit(make, FastPath(backend="eager", **options), target, labelled((16,) * 30))
        for options in ({}, {"regions": ["net"]})
    )
    assert with_metrics.region()["graph_replays"] == without.region()["graph_replays"] > 20


@pytest.mark.parametrize("options", [{"exclude": ["metric"]}, {"regions": ["net"]}, {"cuda_graphs": False}])
def test_options_keep_it_in_eager(target, options):
    assert not metrics_replayed(lambda: Scored(Hits()), target, options)


@pytest.mark.parametrize("cause", ["a short run", "large inputs", "no gain", "changing sizes"])
def test_it_is_left_to_eager_where_a_graph_would_not_pay(target, monkeypatch, cause):
    match cause:
        case "a short run":
            monkeypatch.setattr(policy, "METRIC_STEPS", 42)
        case "large inputs":
            monkeypatch.setattr(policy, "MAX_METRIC_ELEMENTS", 16)
        case "no gain":
            monkeypatch.setattr(policy, "graph_gains", lambda eager_ms, graph_ms: False)
    sizes = range(3, 17) if cause == "changing sizes" else (16,) * 14
    assert not metrics_replayed(lambda: Scored(Hits()), target, sizes=sizes)
