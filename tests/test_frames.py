"""Long work does not map and unmap memory for its Python calls."""

import resource
import sys

import pytest

from lightning_fastpath.core.frames import with_deep_stack


@pytest.mark.skipif(not (3, 11) <= sys.version_info < (3, 14), reason="other releases keep their frames differently")
def test_calls_at_any_depth_fault_no_pages():
    def nested(calls):
        return calls and nested(calls - 1)

    def descend(depth):
        for _ in range(200):
            nested(3)  # deeper than one step down, so that some loop has the edge inside it
        return depth and descend(depth - 1)

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(5):
            descend(600)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert page_faults() > 500
    assert with_deep_stack(page_faults)() < 100
