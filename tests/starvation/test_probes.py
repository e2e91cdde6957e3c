"""A torch that lacks one of the names that the probes use still trains, and is still measured."""

from functools import reduce

import pytest
import torch

from fastload import StarvationDetector
from fastload.starvation.live import loop_timer, probes


class WithoutAttribute:
    """A view of `target` from which the dotted `path` is missing. Assignments stay in the view."""

    def __init__(self, target, path):
        self._target, (self._name, _, remainder) = target, path.partition(".")
        if remainder and hasattr(target, self._name):
            setattr(self, self._name, WithoutAttribute(getattr(target, self._name), remainder))

    def __getattr__(self, name):
        if name == self._name:
            raise AttributeError(name)
        return getattr(self._target, name)


@pytest.mark.parametrize(
    "paths",
    [
        "compiler.is_dynamo_compiling compiler.is_compiling _utils.is_compiling",
        "_C._current_graph_task_id",
        "_C._dynamo",
        "autograd.Variable._execution_engine",
        "distributed.ProcessGroup distributed.Work distributed._broadcast_coalesced",
    ],
)
def test_a_missing_name_disables_only_its_probe(paths, monkeypatch, tmp_path):
    backward = torch.autograd.backward
    monkeypatch.setattr(torch.autograd, "backward", getattr(backward, "__wrapped__", backward))
    monkeypatch.setattr(probes, "_COLLECTIVES", ())  # Earlier tests may have wrapped them already.
    monkeypatch.setattr(loop_timer, "get_rank_and_world_size", lambda: (0, 2))
    monkeypatch.setattr(probes, "_wrapped_collectives", set())
    incomplete_torch = reduce(WithoutAttribute, paths.split(), torch)
    monkeypatch.setattr(probes, "sys", type("sys", (), {"modules": {"torch": incomplete_torch}}))
    weight = torch.ones(4, requires_grad=True)
    for scale in (detector := StarvationDetector([1, 2, 3], trace=tmp_path)):
        incomplete_torch.autograd.backward((scale * weight).sum())
    assert incomplete_torch.autograd.backward.is_timed
    assert weight.grad.tolist() == [6] * 4
    assert (detector.report().steps, detector.report().notes) == (3, [])
