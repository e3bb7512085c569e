"""A graph waits for each value that the host reads, unless that value cannot change."""

import ctypes

import pytest
import torch

from lightning_fastpath.analysis.call import CallInputs, analyze_call
from lightning_fastpath.core.method import Method
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from tests import simulated_graphs
from tests.training import ConvNet, Task, batches, compare

GRAPHS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]


def asking(question):
    class Asks(ConvNet):
        def forward(self, x):
            return super().forward(x) * (1 + question(x))

    return lambda: Task(Asks())


def reads_data(question):
    x = torch.randn(4, 3, 6, 6)
    inputs = CallInputs.of((x,), {}, x.device)
    return analyze_call(Method(asking(question)().net, "forward"), "net", inputs)[1].effects.reads_data


def counted(x):
    return torch.arange(len(x), device=x.device)


def written_in_place(x):
    return int(counted(x).add_(x[:, 0, 0, 0] > 0).sum())


def written_through_a_view(x):
    numbers = counted(x)
    numbers[1:].copy_(x[1:, 0, 0, 0] > 0)
    return int(numbers.sum())


def written_unseen(x):
    flag = torch.zeros(1, dtype=torch.uint8)
    sign = (x[:1, 0, 0, 0] > 0).to(torch.uint8)
    ctypes.memmove(flag.data_ptr(), sign.data_ptr(), 1)
    return int(flag)


@pytest.mark.parametrize("target", GRAPHS, indirect=True)
@pytest.mark.parametrize(
    "question",
    [
        lambda x: int(counted(x).sum()) / 10,
        lambda x: bool((counted(x).diff() != 1).any()),
        lambda x: sum(torch.arange(len(x)).tolist()) / 10,
    ],
    ids=["number", "false", "list"],
)
def test_a_value_that_follows_from_the_sizes_is_no_obstacle(target, question):
    assert not reads_data(question)
    compare(asking(question), target, data=batches([4] * 4 + [3] * 4)).assert_fast(target)


@pytest.mark.parametrize("target", GRAPHS, indirect=True)
@pytest.mark.parametrize(
    "question",
    [
        lambda x: int((counted(x) > x[:, 0, 0, 0]).sum()) / 10,
        lambda x: int(torch.randint(2, (), device=x.device)),
        lambda x: sum(int(each) for each in counted(x)) / 10,
        lambda x: written_in_place(x) / 10,
        lambda x: written_through_a_view(x) / 10,
    ],
    ids=["data", "random", "one line with many values", "in place", "view"],
)
def test_any_other_value_is_read_in_every_step(target, question):
    assert reads_data(question)
    assert any(region["fast_calls"] for region in compare(asking(question), target).report["regions"])


def test_a_tensor_whose_address_was_handed_out_is_not_constant():
    assert reads_data(written_unseen)


def test_a_replay_stops_if_a_constant_has_changed_after_all():
    def read(tensor):
        return int(tensor)

    flag, place = torch.tensor(3), (read.__code__, read.__code__.co_firstlineno + 1)
    with simulated_graphs.recording(None, None) as tape, CaptureConstants(values={place: 3}).on_values():
        assert read(flag) == 3
    tape.graphs[0].replay()
    flag += 1
    with pytest.raises(RuntimeError, match="took for constant"):
        tape.graphs[0].replay()


@pytest.mark.parametrize("target", GRAPHS, indirect=True)
def test_code_that_has_a_way_around_its_read_is_told_of_the_capture(target, monkeypatch):
    if target.accelerator == "cpu":
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def question(x):
        return 0 if torch.cuda.is_current_stream_capturing() else int(x.isnan().sum())

    compare(asking(question), target).assert_fast(target)


def test_a_list_of_values_that_follow_from_the_data_is_a_read():
    assert reads_data(lambda x: sum(counted(x).add_(x[:, 0, 0, 0] > 0).tolist()))
