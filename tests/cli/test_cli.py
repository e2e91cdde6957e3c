import functools
import re
import subprocess
import sys

import pytest
import torch
from generated_coco import assert_command_fails, run_command

from fastload.demo import compare


@pytest.fixture
def _short_demo(monkeypatch):
    monkeypatch.setattr(compare, "compare_loaders", functools.partial(compare.compare_loaders, seconds=0.1))
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("_short_demo")
@pytest.mark.parametrize("data", ["generated", "masks", "boxes"])
def test_the_demo_measures_both_loaders(source, data):
    if data == "boxes":
        for annotation in source.content["annotations"]:
            del annotation["segmentation"]
        source.save()
    output = run_command("demo", *([] if data == "generated" else [source.json_path])).stdout
    assert f"on {128 if data == 'generated' else 10} images" in output
    rows = re.findall(r"^(DataLoader|fastload), .* ([\d.]+) +([\d.]+)%$", output, re.MULTILINE)
    assert [name for name, _, _ in rows] == ["DataLoader", "fastload"]
    assert all(float(speed) > 0 and 0 < float(ratio) < 100 for _, speed, ratio in rows)


def test_the_demo_rejects_invalid_json(source):
    source.json_path.write_text("{")
    assert_command_fails(run_command("demo", source.json_path), "not valid JSON")


@pytest.mark.parametrize(("command", "unused_module"), [("--help", "numpy"), ("build-cache", "torch")])
def test_commands_import_only_what_they_need(source, command, unused_module):
    args = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "fastload",
        command,
        source.json_path,
        "-o",
        source.cache,
    ]
    result = subprocess.run(
        args[: 6 if command == "--help" else None], capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert unused_module not in imported
