"""Access to the archives in tests/fixtures."""

import tarfile
from pathlib import Path


def extract_fixture(name, directory):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / name) as archive:
        for member in archive:
            (directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
