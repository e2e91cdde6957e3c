import pytest
from cacheable_datasets import write_dataset_directory

from fastload.cache import counters, probing


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path_factory):
    return None if request.param == "memory" else tmp_path_factory.mktemp("cache") / "train.cache"


@pytest.fixture
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "train.cache"


@pytest.fixture
def root(tmp_path):
    return write_dataset_directory(tmp_path / "data")


@pytest.fixture
def no_checks(monkeypatch):
    """Disable spot checks, so that a test cannot pass because of one."""
    monkeypatch.setattr(counters, "get_spot_check_rate", lambda hits: 0)


@pytest.fixture(autouse=True)
def _disable_cost_threshold(request, monkeypatch):
    """Cache the test datasets although they load faster than a hit, unless the test uses `real_costs`."""
    if "real_costs" not in request.fixturenames:
        monkeypatch.setattr(probing, "is_worth_caching", lambda seconds, byte_count: True)


@pytest.fixture
def real_costs():
    """Keep the cost threshold that `_disable_cost_threshold` otherwise removes."""


@pytest.fixture(autouse=True)
def _seed_spot_checks():
    counters._spot_check_rng.seed(0)


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path_factory, monkeypatch):
    """The memory store's name includes the working directory, so this keeps tests from sharing a store."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
