"""Each of these files needs one of the stacks of tools/stack.sh, and is not collected without it."""

from importlib import import_module
from importlib.util import find_spec

import pytest

has_mmdet, has_mmyolo = find_spec("mmdet") is not None, find_spec("mmyolo") is not None
is_version_3 = has_mmdet and not import_module("mmdet").__version__.startswith("2.")

collect_ignore_glob = [
    *["test_compact_masks.py"] * (not has_mmdet or has_mmyolo),
    *["test_hook_*.py"] * (not is_version_3 or has_mmyolo),
    *["test_released_mmdet_cache.py"] * (not is_version_3 or has_mmyolo),
    *["test_mmyolo.py"] * (not has_mmyolo),
    *["test_version_2.py"] * (not has_mmdet or is_version_3),
]


@pytest.fixture(autouse=True)
def _skip_sleep_between_epochs(monkeypatch):
    """Skip the two seconds that the runners sleep between epochs."""
    import time

    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: None if seconds == 2 else sleep(seconds))


@pytest.fixture(autouse=True)
def _skip_config_formatting(monkeypatch):
    """Skip the formatting of the config for the log, which takes a second."""
    if is_version_3:
        # The fork imports it on each call.
        for module in ("mmengine.config.config", "yapf.yapflib.yapf_api"):
            monkeypatch.setattr(f"{module}.FormatCode", lambda text, **_: (text, False), raising=False)
