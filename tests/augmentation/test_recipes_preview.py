"""`fastload inspect --recipe`, and the code blocks of docs/recipes.md."""

import label_exports
import numpy as np
import pytest
import torch
from generated_coco import CocoSource, run_command
from PIL import Image
from recipe_samples import generate_samples
from snippets import get_snippet, run_python


def measure_color_fraction(path, color):
    sheet = np.asarray(Image.open(path).convert("RGB")).astype(np.int16)
    return (np.abs(sheet - color).max(2) < 3).mean()


def test_preview_shows_masks_and_the_padding_of_the_recipe(tmp_path):
    polygon = [5, 5, 80, 5, 80, 50, 5, 50]
    image = label_exports.LabeledImage("a.png", np.zeros((60, 90, 3), np.uint8), [("$\\frac$ 猫", polygon)])
    label_exports.write_labelme(tmp_path / "data", [image])
    result = run_command("inspect", tmp_path / "data", "--recipe", "lsj", "--preview", tmp_path / "out.png")
    assert result.exit_code == 0
    assert measure_color_fraction(tmp_path / "out.png", np.divide((31, 119, 180), 2)) > 0.1
    assert measure_color_fraction(tmp_path / "out.png", (123, 117, 104)) > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "yolo"], "--recipe needs --preview FILE"),
        (["--recipe", "yolov8", "--preview", "out.png"], "--recipe must be one of mask-rcnn, "),
    ],
)
def test_invalid_recipe_options_are_usage_errors(arguments, message, tmp_path):
    result = run_command("inspect", tmp_path, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_documented_preview_command(tmp_path, monkeypatch):
    CocoSource(tmp_path / "data", count=4)
    monkeypatch.chdir(tmp_path)
    assert run_command(*get_snippet("docs/recipes.md", "--recipe").split()[1:]).exit_code == 0
    assert measure_color_fraction(tmp_path / "yolo.png", (255, 255, 255)) < 0.5


def test_documented_loaders():
    names = run_python(get_snippet("docs/recipes.md", "build_recipe"), dataset=generate_samples(4)[0])
    for name in ("train_loader", "validation_loader"):
        images = next(iter(names[name]))["img"]
        assert (images.shape, images.dtype) == ((4, 3, 640, 640), torch.uint8)
