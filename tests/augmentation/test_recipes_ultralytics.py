"""The `yolo` recipe against Ultralytics' own segmentation dataset."""

from functools import partial
from importlib.util import find_spec

import pytest
from PIL import Image
from recipe_distributions import POLYGONS, SAMPLES, SIZE, check_recipe, collect_upstream_statistics
from torchvision.ops import box_convert

from fastload import transforms as T

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="Ultralytics is not installed")


@pytest.fixture(autouse=True)
def disable_network_features(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))


def make_upstream_dataset(directory, overrides):
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, (sample, polygons) in enumerate(zip(SAMPLES, POLYGONS, strict=True)):
        Image.fromarray(sample.image).save(directory / f"images/{index:02}.png")
        rows = [(polygon / sample.image.shape[1::-1]).ravel().tolist() for polygon in polygons]
        lines = [" ".join(map(str, [0, *row])) for row in rows]
        (directory / f"labels/{index:02}.txt").write_text("\n".join(lines))
    config = get_cfg(overrides={"task": "segment", "imgsz": SIZE, "cache": "ram", **overrides})
    config.augmentations = []  # Disables the Albumentations steps, which the recipe lacks.
    metadata = {"names": {0: "shape"}, "nc": 1, "channels": 3}
    dataset = build_yolo_dataset(config, str(directory / "images"), 16, metadata)
    dataset.transforms[-1].return_mask = False  # No statistic needs the rasterized polygons.
    return dataset


def load_upstream_output(dataset, index):
    output = dataset[index]
    return output["img"].permute(1, 2, 0), box_convert(output["bboxes"], "cxcywh", "xyxy") * SIZE


@pytest.mark.parametrize(
    ("options", "overrides", "mutations"),
    [
        pytest.param(
            {"mixup": 0.3},
            {"mixup": 0.3},
            [
                (T.RandomAffine, {"scale": (0.8, 1.5)}, "instance count"),
                (T.RandomHSV, {"saturation": 0.3}, "mean saturation"),
                (T.RandomApply, {"p": 0.6}, "instance count"),
            ],
            id="mosaic and mix-up",
        ),
        pytest.param(
            {"epochs": 10},
            {"mosaic": 0.0},
            [(T.RandomAffine, {"translate": 0.4}, "padding fraction")],
            id="final epochs",
        ),
    ],
)
def test_yolo_matches_ultralytics(options, overrides, mutations, tmp_path):
    dataset = make_upstream_dataset(tmp_path, overrides)
    expected = collect_upstream_statistics(partial(load_upstream_output, dataset))
    check_recipe(partial(T.build_recipe, "yolo", SIZE, **options), SAMPLES, expected, mutations)
