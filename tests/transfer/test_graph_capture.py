"""The lock between graph captures and DALI, with a class in place of CUDAGraph. tests/gpu has real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from fastload.transfer.graph_capture import exclude_graph_capture, install_capture_lock


@pytest.fixture
def graph():
    class Graph:
        def capture_begin(self, fails=False):
            if fails:
                raise RuntimeError("capture_begin failed")

        def capture_end(self, fails=False):
            if fails:
                raise RuntimeError("capture_end failed")

    install_capture_lock(Graph)
    return Graph()


def run_exclusive_work():
    with exclude_graph_capture():
        return threading.get_ident()


@pytest.mark.parametrize("fails", [False, True])
def test_background_work_waits_for_the_end_of_a_capture(graph, fails):
    with ThreadPoolExecutor(1) as executor:
        graph.capture_begin()
        is_blocked = not wait([future := executor.submit(run_exclusive_work)], 0.2).done
        assert run_exclusive_work() == threading.get_ident()  # The capturing thread must not deadlock.
        with suppress(RuntimeError):
            graph.capture_end(fails)
        assert is_blocked
        assert future.result(10) != threading.get_ident()


def test_a_capture_waits_for_background_work(graph):
    with ThreadPoolExecutor(1) as executor:
        with exclude_graph_capture():
            is_blocked = not wait([future := executor.submit(graph.capture_begin)], 0.2).done
        future.result(10)
    graph.capture_end()
    assert is_blocked


def test_a_capture_that_fails_to_begin_blocks_nothing(graph):
    with pytest.raises(RuntimeError, match="capture_begin failed"):
        graph.capture_begin(fails=True)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(run_exclusive_work).result(10)
