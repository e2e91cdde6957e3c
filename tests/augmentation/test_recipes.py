"""The options, schedules and validation steps of `build_recipe`."""

import inspect

import pytest
import torch
from recipe_samples import generate_samples

from fastload import DetectionLoader
from fastload.augmentation import pipeline
from fastload.augmentation.transforms.control import list_all_steps
from fastload.augmentation.transforms.recipes import RECIPE_NAMES
from fastload.transforms import RandomBatchResize, build_recipe

SAMPLES = generate_samples(16)[0]
SCHEDULED_RECIPES = {"yolo": 10, "yolox": 15, "rtmdet": 20, "rt-detr": 1}


def load_epoch(steps, epoch=0, seed=0):
    loader = DetectionLoader(SAMPLES, 8, transforms=steps, seed=seed, threads=1)
    loader.set_epoch(epoch)
    return [pair for batch in loader for pair in zip(*batch, strict=True)]


def have_equal_images(first, second):
    return all(torch.equal(a, b) for (a, _), (b, _) in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RECIPE_NAMES),
        *((name, {"epochs": count}) for name, count in SCHEDULED_RECIPES.items()),
        ("yolo", {"mixup": 0.5}),
    ],
)
def test_recipe_gives_valid_samples_without_intermediate_rendering(name, options, monkeypatch):
    monkeypatch.setattr(pipeline, "render_plan", lambda *_: pytest.fail("a step rendered on the host"))
    for image, target in load_epoch(build_recipe(name, 64, **options)):
        boxes, (height, width) = target["boxes"], image.shape[1:]
        assert image.dtype == torch.uint8
        assert target["masks"].shape == (len(boxes), height, width)
        assert (boxes[:, :2] > -1e-3).all()
        assert (boxes[:, 2:] > boxes[:, :2]).all()
        assert (boxes[:, 2:] < torch.tensor([width, height]) + 1e-3).all()


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_validation_steps_are_deterministic_and_keep_every_instance(name):
    steps = build_recipe(name, 64, train=False)
    outputs = load_epoch(steps)
    assert have_equal_images(outputs, load_epoch(steps, epoch=3, seed=1))
    assert [len(target["boxes"]) for _, target in outputs] == [len(sample.boxes) for sample in SAMPLES]
    expected_size = (64, 85) if name in ("mask-rcnn", "multiscale", "detr") else (64, 64)
    assert outputs[0][0].shape[1:] == expected_size


@pytest.mark.parametrize(("name", "final_epochs"), SCHEDULED_RECIPES.items())
def test_strong_augmentation_stops_for_the_final_epochs(name, final_epochs):
    steps, first_final_epoch = build_recipe(name, 64, epochs=50), 50 - final_epochs
    unchanging_steps = build_recipe(name, 64, epochs=50, final_epochs=0)
    for epoch, expected in [(first_final_epoch - 1, True), (first_final_epoch, False)]:
        assert have_equal_images(load_epoch(steps, epoch), load_epoch(unchanging_steps, epoch)) is expected
    for sample, (_, target) in zip(SAMPLES, load_epoch(steps, first_final_epoch), strict=True):
        assert len(target["boxes"]) <= len(sample.boxes)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("lsj", "copy_paste"),
        ("yolo", "copy_paste"),
        ("yolo", "mixup"),
        ("yolox", "mixup"),
        ("rtmdet", "mixup"),
    ],
)
def test_mixing_options_add_instances(name, option):
    plain_count, mixed_count = (
        sum(len(target["boxes"]) for _, target in load_epoch(build_recipe(name, 64, **{option: probability})))
        for probability in (0, 1)
    )
    assert mixed_count > 1.2 * plain_count


@pytest.mark.parametrize(("name", "extra_sizes"), [("yolox", []), ("rt-detr", [640, 640])])
def test_batch_sizes_match_the_upstream_configuration(name, extra_sizes):
    assert build_recipe(name)[-1] == RandomBatchResize([*range(480, 801, 32), *extra_sizes])
    assert RandomBatchResize not in map(type, list_all_steps(build_recipe(name, multiscale=False)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolov8", {}, "name must be one of mask-rcnn, .*got 'yolov8'"),
        ("ssd", {"mixup": 0}, "'ssd' has no option mixup, got mixup=0; its options are size, train$"),
        ("detr", {"epochs": 50}, "'detr' has no option epochs"),
        ("yolo", {"size": (480, 640)}, r"size must be one integer, got \(480, 640\)"),
        ("yolo", {"size": 0}, "size takes positive"),
        ("yolo", {"mixup": 2}, "mixup must be between 0 and 1, got 2"),
        ("yolo", {"epochs": 5}, "final_epochs must be between 0 and epochs=5, got 10"),
        ("yolo", {"final_epochs": 5}, "final_epochs=5 needs epochs"),
        ("lsj", {"scale_range": (2, 1)}, r"scale_range must be \(low, high\)"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(ValueError, match=message):
        build_recipe(name, **options)


def test_docstring_names_every_recipe_and_parameter():
    assert all(f'"{name}"' in build_recipe.__doc__ for name in RECIPE_NAMES)
    assert all(f"{name}: " in build_recipe.__doc__ for name in inspect.signature(build_recipe).parameters)
