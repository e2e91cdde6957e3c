import pickle
import sys

import pytest

from fastload import SourceError
from fastload.diagnostics.factories import call_factory


@pytest.fixture(autouse=True)
def restore_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("file_name", ["train.v2.py", "train-v2.py", "json.py"])
def test_a_factory_is_loaded_from_the_named_file(tmp_path, file_name):
    (tmp_path / "sibling_settings.py").write_text("SIZE = 7")
    (tmp_path / file_name).write_text("from sibling_settings import SIZE\nclass Data:\n    size = SIZE")
    dataset = pickle.loads(pickle.dumps(call_factory(f"{tmp_path / file_name}:Data")))
    assert dataset.size == 7
    assert type(call_factory(f"{tmp_path / file_name}:Data")) is type(dataset)
    assert hasattr(sys.modules["json"], "loads")


def test_the_error_names_a_missing_file(tmp_path):
    with pytest.raises(SourceError, match=r"No such file.*train\.v2\.py"):
        call_factory(f"{tmp_path}/train.v2.py:Data")
