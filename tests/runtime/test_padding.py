from lightning_fastpath.cudagraphs.breaks import OtherValues
from lightning_fastpath.runtime import padding, prepare
from tests.training import Task, batches, compare, prepare_target


def test_padding_is_advised_only_where_it_adds_little():
    lengths = str(padding.advice([[(4, length)] for length in range(65, 129)], 9.0, 3.0))
    assert "Padding dimension 1 of input 0 to a multiple of 8 would add 4%" in lengths
    folded = padding.advice([[(period, 36 // period)] for period in (2, 3, 12, 18)], 9.0, 3.0)
    assert "seldom come back" in str(folded) and "Padding" not in str(folded)


def test_a_timed_call_that_reads_other_values_still_has_a_time(monkeypatch):
    def reading_others(*_):
        raise OtherValues

    times, advice = [], padding.advice
    monkeypatch.setattr(prepare, "run_sample", reading_others)
    monkeypatch.setattr(padding, "advice", lambda seen, *ms: times.extend(ms) or advice(seen, *ms))
    compare(Task, prepare_target("simulated", monkeypatch), {"backend": "eager"}, data=batches(range(2, 14)))
    assert times and min(times) > 0
