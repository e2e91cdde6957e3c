import pytest


@pytest.fixture
def directory(tmp_path):
    """A path for a source, so deep that a reader's search of parent directories stays inside `tmp_path`."""
    return tmp_path / "projects" / "pets" / "data"
