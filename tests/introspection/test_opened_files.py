import os

import pytest

from fastload.introspection.opened_files import OpenedFiles, refresh_fingerprints


@pytest.mark.parametrize("list_entries", [os.listdir, os.scandir])
def test_listing_without_a_path_depends_on_the_working_directory(list_entries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with OpenedFiles() as files:
        list(list_entries())
    fingerprints = files.fingerprints
    assert refresh_fingerprints(fingerprints) is not None
    (tmp_path / "image.png").touch()
    assert refresh_fingerprints(fingerprints) is None
