import itertools
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.rounds import Schedule
from tests.cli import fake_workers, models

pipeline = pytest.importorskip("benchmarks.pipeline")
DIARIST = Job(models.__file__, "own_trainer", {"diary": "diary.txt"}, steps=1, has_own_trainer=True, caches="cold")


def test_processes_compile_first_and_then_end_their_warm_up_alone():
    (results,) = pipeline.measure_groups([[DIARIST, DIARIST]], Schedule(3, profile=False), 2, bool)
    (found,) = results.measurements
    assert (found.processes, len(found.step_ms), found.kernels, results.failures) == (2, 6, (), ())
    steps = Path("diary.txt").read_text().splitlines()
    assert found.report == {"steps": len(steps) / 2}
    assert len({line.partition(" ")[2] for line in steps}) == 2  # caches
    assert list(Counter(steps[:8]).values()) == [4, 4]
    # Five more steps to warm up and four to size a round, and then rounds of two steps: A B, B A, A B.
    assert [len(list(turn)) for _, turn in itertools.groupby(steps[8:])] == [9, 9, 2, 4, 4, 2]


def test_a_group_and_its_compilers_stand_still_while_another_is_timed():
    slow = replace(DIARIST, function="with_a_compiler", name="slow")
    quick = replace(DIARIST, function="beside_a_compiler", name="quick")
    so_far = pipeline.measure_groups([[slow], [quick]], Schedule(3, profile=False), 2, bool)
    assert [each.name for each in next(so_far).measurements] == ["quick"]
    lines = Path("diary.txt").read_text().splitlines()
    steps = [index for index, line in enumerate(lines) if line != models.COMPILING]
    assert models.COMPILING in lines[steps[0] : steps[3]] and models.COMPILING not in lines[steps[5] : steps[-1]]
    Path("diary.txt.done").touch()  # which the compiler can only see if it runs again
    (results,) = so_far
    assert [(each.name, len(each.step_ms)) for each in results.measurements] == [("slow", 3), ("quick", 3)]


@pytest.fixture
def alive(monkeypatch):
    """Workers without processes. Gives the names of those that were alive after each start."""

    def failing(job, request):
        if job.function == request:
            raise KeyError(request)

    names, history = fake_workers.install(monkeypatch, failing)
    monkeypatch.setattr(pipeline, "suspended", lambda pids: ExitStack())
    yield history
    assert not names


@pytest.mark.parametrize(
    ("parallel", "room", "first"), [(1, 9, "ab"), (3, 9, "abf"), (9, 3, "abf"), (9, 1, "ab"), (6, 6, "abcdef")]
)
def test_groups_start_when_there_are_cores_and_memory_for_them(alive, parallel, room, first):
    groups = [[Job("f.py", "f", name=name) for name in names] for names in ("ab", "cde", "f")]
    *_, results = pipeline.measure_groups(groups, Schedule(2, profile=False), parallel, lambda jobs: len(jobs) <= room)
    assert alive[len(first) - 1] == first and sorted(each.name for each in results.measurements) == list("abcdef")
    assert max(map(len, alive)) == max(min(parallel, room), 3)  # a group that is too large runs by itself


@pytest.mark.parametrize("request_that_fails", ["compile", "round"])
def test_an_error_of_the_harness_ends_all_processes(alive, request_that_fails):
    groups = [[Job("f.py", request_that_fails, name="a")], [Job("f.py", "f", name="b")]]
    with pytest.raises(KeyError, match=request_that_fails):
        list(pipeline.measure_groups(groups, Schedule(2, profile=False), 2, bool))
