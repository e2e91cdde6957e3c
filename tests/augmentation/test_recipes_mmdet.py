"""The `yolox` and `rtmdet` recipes against the pipelines in mmdet's own configuration files.

The samples have no masks: mmdet's RandomAffine rejects them, and its crop of polygons is slow.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from recipe_distributions import (
    SAMPLES_WITHOUT_MASKS,
    SIZE,
    check_recipe,
    collect_upstream_statistics,
)

from fastload import transforms as T

mmdet = pytest.importorskip("mmdet", minversion="3")

YOLOX_CONFIG, RTMDET_CONFIG = "yolox/yolox_s_8xb8-300e_coco.py", "rtmdet/rtmdet-ins_l_8xb32-300e_coco.py"


def read_upstream_steps(config_name, pipeline_name):
    """Return the augmentation steps of a configuration, with lengths for SIZE instead of 640."""
    from mmengine import Config

    steps = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / config_name)[pipeline_name]
    for step in steps:
        for key in {"img_scale", "scale", "size", "crop_size", "border"} & set(step):
            step[key] = tuple(length * SIZE // 640 for length in step[key])
        if step["type"] == "FilterAnnotations":
            step["keep_empty"] = False  # Otherwise mmdet replaces a sample without instances.
    return [step for step in steps if not step["type"].startswith(("Load", "Pack"))]


def make_upstream_dataset(steps):
    from mmdet.datasets import MultiImageMixDataset
    from mmdet.structures.bbox import HorizontalBoxes
    from mmengine.dataset import BaseDataset

    class GeneratedDataset(BaseDataset):
        def load_data_list(self):
            return [{"index": index} for index in range(len(SAMPLES_WITHOUT_MASKS))]

        def prepare_data(self, index):
            sample = SAMPLES_WITHOUT_MASKS[index]
            record = {
                "img": sample.image[..., ::-1].copy(),
                "img_shape": sample.image.shape[:2],
                "gt_bboxes": HorizontalBoxes(sample.boxes.copy()),
                "gt_bboxes_labels": sample.labels.copy(),
                "gt_ignore_flags": np.zeros(len(sample.boxes), bool),
            }
            return self.pipeline(record)

    if any(step["type"] == "Mosaic" for step in steps):
        return MultiImageMixDataset(GeneratedDataset(), steps)
    return GeneratedDataset(pipeline=steps)


def check_against_mmdet(build_steps, upstream_steps, mutation):
    from mmengine import DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = make_upstream_dataset(upstream_steps)

    def load_output(index):
        record = dataset[index]
        return record["img"][..., ::-1], record["gt_bboxes"].numpy()

    expected = collect_upstream_statistics(load_output)
    check_recipe(build_steps, SAMPLES_WITHOUT_MASKS, expected, [mutation])


def test_yolox_matches_mmdet():
    build_steps = partial(T.build_recipe, "yolox", SIZE, multiscale=False)
    mutation = (T.RandomAffine, {"scale": (0.5, 2.0)}, "square root of box area")
    check_against_mmdet(build_steps, read_upstream_steps(YOLOX_CONFIG, "train_pipeline"), mutation)


def test_final_epochs_of_yolox_match_mmdet():
    steps = read_upstream_steps(YOLOX_CONFIG, "train_pipeline")
    steps = [step for step in steps if step["type"] not in ("Mosaic", "RandomAffine", "MixUp")]
    build_steps = partial(T.build_recipe, "yolox", SIZE, epochs=15, multiscale=False)
    check_against_mmdet(build_steps, steps, (T.RandomHSV, {"value": 0.8}, "mean red"))


@pytest.mark.parametrize(
    ("pipeline_name", "epochs"), [("train_pipeline", None), ("train_pipeline_stage2", 20)]
)
def test_rtmdet_matches_mmdet(pipeline_name, epochs):
    build_steps = partial(T.build_recipe, "rtmdet", SIZE, epochs=epochs)
    mutation = (T.ScaleJitter, {"scale_range": (0.5, 2.0)}, "square root of box area")
    check_against_mmdet(build_steps, read_upstream_steps(RTMDET_CONFIG, pipeline_name), mutation)
