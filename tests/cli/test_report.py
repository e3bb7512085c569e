from html.parser import HTMLParser
from pathlib import Path

import pytest

from lightning_fastpath.bench.stats.cliffs import find_cliffs
from lightning_fastpath.runs import Measurement, Run
from tests.cli.records import assert_refused, measurement, record, run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def shown(capsys, saved):
    saved.save("run.json")
    assert run(capsys, "report", "run.json", "--html", "pages/run.html")[0] == 0
    status, text, _ = run(capsys, "report", "run.json")
    assert status == 0
    return text, Page("pages/run.html")


def test_a_fit_shows_its_times_summary_causes_and_decisions(capsys):
    report = {
        "regions": [{"path": "unet", "status": "fallback", "reason": "it was slower"}],
        "rewrites": [{"name": "group_norm", "count": 83}],
        "skipped": [{"path": "vae", "what": "cuda_graphs", "reason": "there is no GPU"}],
        "causes": [{"path": "", "what": "data loader", "reason": "half of a step is waiting"}],
        "summary": {"speed_up": 1.25, "paid_off_at_step": None},
    }
    steps = Measurement("fastpath", (8.0,) * 20_000, 4, phases_ms={"data_wait": (3.0,) * 20_000}, report=report)
    text, page = shown(capsys, record(steps, command="fit"))
    for expected in ("8.00 ± 0.00", "500 ± 0", "3.00", "it was slower", "group_norm x83", "no GPU", "half of", "1.25"):
        assert expected in text and expected in page.text
    assert "paid off" not in text
    assert "the rest of the step: 5.00 ms" in page.text
    assert Path("pages/run.html").stat().st_size < 20_000


def test_a_fallback_reads_from_top_to_bottom_and_ends_with_its_fix(capsys):
    row = {"paths": ["a", "b"], "code": "value-read", "reason": "it reads", "line": None, "fix": "Use where"}
    text, page = shown(capsys, record(measurement(1, report={"fallbacks": [row]})))
    assert "fallback  [value-read] in a, b\n  why       it reads\n  fix       Use where" in text
    assert "[value-read] in a, bwhyit readsfixUse where" in page.text


def test_a_long_list_of_fallbacks_is_cut(capsys):
    rows = [{"paths": [f"part{index}"], "code": "value-read"} for index in range(43)]
    text, _ = shown(capsys, record(measurement(1, report={"fallbacks": rows})))
    assert text.count("[value-read]") == 40 and "... and 3 more in the record." in text


@pytest.mark.parametrize("swept", [None, "threads"])
def test_a_users_text_stays_text_and_the_page_loads_nothing(capsys, swept):
    name = '"></title><script src=x></script>\x1b[2J\ud800'
    report = {"causes": [{"reason": name}], "summary": {name: name}}
    fields = {"kernels": {name: 1}, "report": report, "phases_ms": {"forward": (1.0,)}}
    points = [measurement(value, name, value=value, **fields) for value in (1, 2)]
    text, page = shown(capsys, record(*points, name=name, swept=swept, device=name))
    assert "<script src=x>" in text and "<script src=x>" in page.text
    assert "\x1b" not in text
    assert "svg" in page.tags and "script" not in page.tags
    assert not page.attributes & {"src", "href"}


@pytest.mark.parametrize("swept", [None, "batch_size"])
@pytest.mark.parametrize("times", [(), (1.0,), (0.0,) * 4, (1e-300, 1e15, 0.0)])
def test_a_sparse_or_odd_record_still_shows(capsys, times, swept):
    report = {"regions": 3, "skipped": [None], "summary": []}
    points = [Measurement("odd", times, 2, phases_ms={"forward": times}, report=report, value=n) for n in (1, 2)]
    text, page = shown(capsys, record(*points, swept=swept))
    assert "odd" in text and "odd" in page.text


def test_the_page_does_not_replace_the_record(capsys):
    saved = record(measurement(1))
    saved.save("run.json")
    assert_refused(capsys, "report", "run.json", "--html", "./run.json", saying="would replace")
    assert_refused(capsys, "report", "run.json", "--html", ".", saying="not a regular file")
    assert Run.load("run.json") == saved


def sweep(swept, step_ms):
    points = [
        measurement(ms, kernels={"conv": ms - 1, "norm": 1}, value=value, group=0) for value, ms in step_ms.items()
    ]
    return record(*points, command="sweep", swept=swept)


@pytest.mark.parametrize(
    ("swept", "step_ms", "expected"),
    [
        ("image_size", {110: 10, 111: 10.2, 112: 14, 113: 14, 114: 10}, [112, 114]),
        ("image_size", {64: 10, 128: 40, 256: 240}, [256]),
        ("batch_size", {1: 10, 2: 11, 4: 22, 8: 60, 16: 40}, [8, 16]),
        ("threads", {1: 20, 2: 10, 4: 10, 8: 15}, [8]),
    ],
)
def test_a_cliff_is_a_jump_that_the_work_does_not_explain(swept, step_ms, expected):
    assert [cliff.after.value for cliff in find_cliffs(sweep(swept, step_ms))] == expected


def test_a_noisy_jump_is_no_cliff(capsys):
    points = (
        measurement(10, value=110, group=0),
        Measurement("eager", (8.0, 9.0, 25.0, 9.0, 20.0) * 2, value=111, group=0),
    )
    assert "No cliff" in shown(capsys, record(*points, command="sweep", swept="image_size"))[0]


def test_a_cliff_comes_with_the_operators_that_changed(capsys):
    text, page = shown(capsys, sweep("threads", {1: 20, 2: 10, 4: 15}))
    after = text.partition("Cliff in eager from threads 2 to 4")[2]
    assert "+50.0%" in after and "Too many threads" in after
    assert after.index("conv") < after.index("norm")
    assert page.tags.count("circle") == 4  # three points and the ring around one
