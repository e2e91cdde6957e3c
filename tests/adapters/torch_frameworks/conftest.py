"""maskrcnn-benchmark and detectron2 are not on PyPI.

Their tests run on `framework_stubs.py`, or on the real code if FASTLOAD_MASKRCNN_BENCHMARK or
FASTLOAD_DETECTRON2 names a checkout. The real code needs `tools/stack.sh detectron2`.
"""

import pytest
import torch


@pytest.fixture(params=["meta", "cuda:0"])
def device(request, monkeypatch):
    """Without a GPU, "meta" at least shows which tensors move."""
    if request.param != "meta" and not torch.cuda.is_available():
        pytest.skip("no CUDA")
    monkeypatch.setattr("fastload.transfer.prefetcher.resolve_device", torch.device)
    return torch.device(request.param)
