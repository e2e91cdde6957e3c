import gc
import multiprocessing
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from generated_coco import CocoSource
from hypothesis import settings

from fastload import DetectionDataset

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import makes a network request.
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs of a shell ignore SIGINT.
# Without this, every worker that the fork server starts spends seconds on importing these modules.
multiprocessing.set_forkserver_preload(["torch", "torchvision.transforms.v2", "pytest", "hypothesis"])
# Conda's Python has no os.memfd_create, so fastload must not depend on it.
vars(os).pop("memfd_create", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection traverses all of torch's objects, which takes half a second.


def pytest_sessionfinish():
    # A DataLoader worker of the fork server does not notice that the test process has exited.
    for process in multiprocessing.active_children():
        process.kill()


@contextmanager
def use_start_method(method):
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        yield method
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


@pytest.fixture(params=["fork", "forkserver"])
def start_method(request):
    """Run the test under the default start method of Python 3.13 and earlier, and under that of 3.14."""
    with use_start_method(request.param) as method:
        yield method


@pytest.fixture
def fork_start_method():
    """For a test of inherited state, or of workers that run a closure, which cannot be pickled."""
    with use_start_method("fork") as method:
        yield method


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def source(tmp_path):
    """A COCO dataset that the test may change."""
    return CocoSource(tmp_path / "data")


@pytest.fixture(scope="session")
def shared_source(tmp_path_factory):
    return CocoSource(tmp_path_factory.mktemp("shared") / "data")


@pytest.fixture(scope="session")
def dataset(shared_source):
    return DetectionDataset(shared_source.build())


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("FASTLOAD_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("FASTLOAD_DATA does not name a directory")
    return Path(directory)
