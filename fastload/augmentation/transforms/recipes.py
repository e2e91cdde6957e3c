"""The training and validation pipelines of well-known detectors, as lists of steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastload.augmentation.pipeline import Step
from fastload.augmentation.transforms.arguments import Range, check_probability, parse_positive_integers
from fastload.augmentation.transforms.color import PhotometricDistort, RandomHSV
from fastload.augmentation.transforms.control import RandomApply, RandomChoice, UntilEpoch
from fastload.augmentation.transforms.cropping import (
    FilterInstances,
    Pad,
    RandomCrop,
    RandomIoUCrop,
    RandomSizeCrop,
    ZoomOut,
)
from fastload.augmentation.transforms.mixing import CopyPaste, MixUp, Mosaic
from fastload.augmentation.transforms.resizing import (
    Letterbox,
    RandomBatchResize,
    Resize,
    ResizeExact,
    ScaleJitter,
)
from fastload.augmentation.transforms.warping import RandomAffine, RandomFlip

__all__ = ["RECIPE_NAMES", "build_recipe"]

_IMAGENET_MEAN = (123, 117, 104)
_YOLO_GRAY = 114
_MODEL_STRIDE = 32
# torchvision draws N of a partner's N instances with replacement, which selects a fraction near 1 - 1/e.
_LSJ_PASTED_FRACTION = 0.63


def build_recipe(
    name: str,
    size: int | None = None,
    *,
    train: bool = True,
    epochs: int | None = None,
    final_epochs: int | None = None,
    scale_range: Range | None = None,
    mixup: float | None = None,
    copy_paste: float | None = None,
    multiscale: bool | None = None,
    min_visibility: float | None = None,
) -> list[Step]:
    """Return the augmentation steps of a detector, for `DetectionLoader(transforms=...)`.

    The steps give uint8 images; append `ToFloat()` for float32. These are the recipes, with the options that
    each accepts and their defaults:

        "mask-rcnn"   size=800
        "multiscale"  size=800
        "detr"        size=800
        "lsj"         size=1024, scale_range=(0.1, 2.0), copy_paste=0
        "ssd"         size=300
        "rt-detr"     size=640, epochs, final_epochs=1, multiscale=True
        "yolo"        size=640, epochs, final_epochs=10, scale_range=(0.5, 1.5), mixup=0, copy_paste=0,
                      min_visibility=0.01
        "yolox"       size=640, epochs, final_epochs=15, scale_range=(0.1, 2.0), mixup=1, multiscale=True
        "rtmdet"      size=640, epochs, final_epochs=20, scale_range=(0.1, 2.0), mixup=1

    Args:
        name: One of the names above.
        size: The largest shorter side for the first three recipes, whose other lengths scale with it, and
            the side of the square output for the others.
        train: False returns the validation steps, which only resize and pad.
        epochs: The length of the training run. Without it, the strong augmentation never stops.
        final_epochs: The number of epochs at the end of the run without mosaic, mix-up and copy-paste, or
            for "rt-detr", without distortion, zoom-out, cropping and `multiscale`.
        scale_range: The (low, high) range of the random scale factor.
        mixup: The probability that a sample is blended with a partner.
        copy_paste: The probability that a partner's instances are pasted onto a sample. For "yolo" it is
            also the fraction that is pasted. It needs masks, and it renders on the host.
        multiscale: Draw a size for each batch: a multiple of 32 from 0.75 to 1.25 times `size`.
        min_visibility: The smallest fraction of a box's area that must remain after clipping. Ultralytics
            uses 0.01 for labels with polygons, and 0.1 for labels without.

    Returns:
        A new list of steps, which the caller may edit.

    Raises:
        ValueError: If `name` is unknown, the recipe lacks a given option, or a value is out of range.
    """
    if name not in _RECIPES:
        raise ValueError(f"name must be one of {', '.join(RECIPE_NAMES)}, got {name!r}")
    recipe = _RECIPES[name]
    arguments = {
        "size": size,
        "epochs": epochs,
        "final_epochs": final_epochs,
        "scale_range": scale_range,
        "mixup": mixup,
        "copy_paste": copy_paste,
        "multiscale": multiscale,
        "min_visibility": min_visibility,
    }
    overrides = {option: value for option, value in arguments.items() if value is not None}
    accepted_options = ("size", "train", *recipe.option_names)
    for option, value in overrides.items():
        if option not in accepted_options:
            raise ValueError(
                f"the recipe {name!r} has no option {option}, got {option}={value!r}; its options are "
                f"{', '.join(accepted_options)}"
            )
    if final_epochs is not None and epochs is None:
        raise ValueError(f"final_epochs={final_epochs} needs epochs, the length of the training run")
    options = replace(recipe.defaults, **overrides)  # type: ignore[arg-type]
    return recipe.build_training_steps(options) if train else [recipe.build_validation_step(options.size)]


@dataclass(frozen=True)
class _Options:
    size: int
    epochs: int | None = None
    final_epochs: int = 0
    scale_range: Range = (0.1, 2.0)
    mixup: float = 0.0
    copy_paste: float = 0.0
    multiscale: bool = True
    min_visibility: float = 0.01

    def __post_init__(self) -> None:
        if parse_positive_integers("size", self.size) != [self.size]:
            raise ValueError(f"size must be one integer, got {self.size!r}")
        for name in ("mixup", "copy_paste", "min_visibility"):
            check_probability(name, getattr(self, name))
        if self.epochs is not None:
            parse_positive_integers("epochs", self.epochs)
            if not 0 <= self.final_epochs <= self.epochs:
                raise ValueError(
                    f"final_epochs must be between 0 and epochs={self.epochs}, got {self.final_epochs}; pass "
                    f"a final_epochs in that range"
                )

    def schedule_steps(self, steps: list[Step], final_steps: list[Step]) -> list[Step]:
        """Return steps that run `steps`, and `final_steps` instead during the final epochs."""
        if self.epochs is None:
            return steps
        return [UntilEpoch(self.epochs - self.final_epochs, steps, final_steps)]


def _build_mask_rcnn(options: _Options) -> list[Step]:
    return [_build_shorter_side_resize(options.size), RandomFlip()]


def _build_multiscale(options: _Options) -> list[Step]:
    return [_build_multiscale_resize(options.size), RandomFlip()]


def _build_detr(options: _Options) -> list[Step]:
    size = options.size
    cropping_steps: list[Step] = [
        Resize([_scale_length(side, size) for side in (400, 500, 600)]),
        RandomSizeCrop(_scale_length(384, size), _scale_length(600, size)),
        _build_multiscale_resize(size, fuse=True),
    ]
    return [RandomFlip(), RandomChoice([_build_multiscale_resize(size), cropping_steps])]


def _build_lsj(options: _Options) -> list[Step]:
    return [
        ScaleJitter(options.size, options.scale_range),
        RandomCrop(options.size),
        Pad(options.size, fill=_IMAGENET_MEAN),
        RandomFlip(),
        *_apply_with_probability(CopyPaste(_LSJ_PASTED_FRACTION), options.copy_paste),
    ]


def _build_ssd(options: _Options) -> list[Step]:
    return [
        PhotometricDistort(),
        ZoomOut(fill=_IMAGENET_MEAN),
        RandomIoUCrop(),
        RandomFlip(),
        FilterInstances(),
        ResizeExact(options.size),
    ]


def _build_rt_detr(options: _Options) -> list[Step]:
    strong_steps: list[Step] = [PhotometricDistort(), ZoomOut(), RandomApply(RandomIoUCrop(), 0.8)]
    steps = options.schedule_steps(strong_steps, [])
    steps += [FilterInstances(), RandomFlip(), ResizeExact(options.size), FilterInstances()]
    if options.multiscale:
        sizes = [*_list_batch_sizes(options.size), options.size, options.size]
        steps += options.schedule_steps([RandomBatchResize(sizes)], [])
    return steps


def _build_yolo(options: _Options) -> list[Step]:
    warping_steps: list[Step] = [
        RandomAffine(options.size, scale=options.scale_range, translate=0.1),
        FilterInstances(min_size=2, min_visibility=options.min_visibility, max_aspect_ratio=100),
    ]
    mosaic_steps: list[Step] = [
        Mosaic(options.size),
        *warping_steps,
        *_apply_with_probability(CopyPaste(options.copy_paste), options.copy_paste),
        *_apply_with_probability(MixUp(), options.mixup),
    ]
    final_steps: list[Step] = [Letterbox(options.size), *warping_steps]
    return [*options.schedule_steps(mosaic_steps, final_steps), RandomHSV(), RandomFlip()]


def _build_yolox(options: _Options) -> list[Step]:
    size = options.size
    partner_steps: list[Step] = [
        _build_top_left_letterbox(size),
        ScaleJitter(size, (0.8, 1.6), fuse=True),
        RandomFlip(),
        RandomCrop(size),
    ]
    mosaic_steps: list[Step] = [
        Mosaic(size),
        RandomAffine(size, degrees=10, scale=options.scale_range, translate=0.1, shear=2, center=False),
        *_apply_with_probability(MixUp(None, partner_steps=partner_steps), options.mixup),
    ]
    steps = options.schedule_steps(mosaic_steps, [])
    steps += [_build_yolox_hsv(), RandomFlip(), _build_top_left_letterbox(size), FilterInstances()]
    return [*steps, RandomBatchResize(_list_batch_sizes(size))] if options.multiscale else steps


def _build_rtmdet(options: _Options) -> list[Step]:
    size = options.size
    cropping_steps: list[Step] = [
        RandomCrop(size, fit_boxes=True),
        _build_yolox_hsv(),
        RandomFlip(),
        Pad(size, fill=_YOLO_GRAY),
    ]
    mosaic_steps: list[Step] = [
        Mosaic(size),
        ScaleJitter(2 * size, options.scale_range, fuse=True),
        *cropping_steps,
    ]
    # The partner is flipped again after padding, which can move its padding to the left side.
    mixup = MixUp(None, partner_steps=[*mosaic_steps, RandomFlip()])
    mosaic_steps += _apply_with_probability(mixup, options.mixup)
    final_steps: list[Step] = [ScaleJitter(size, options.scale_range), *cropping_steps]
    return [*options.schedule_steps(mosaic_steps, final_steps), FilterInstances()]


def _build_shorter_side_resize(size: int) -> Resize:
    return Resize(size, _scale_length(1333, size))


def _build_multiscale_resize(size: int, fuse: bool = False) -> Resize:
    sides = [_scale_length(side, size) for side in range(480, 801, 32)]
    return Resize(sides, _scale_length(1333, size), fuse=fuse)


def _build_top_left_letterbox(size: int) -> Letterbox:
    return Letterbox(size, center=False)


def _build_lsj_letterbox(size: int) -> Letterbox:
    return Letterbox(size, _IMAGENET_MEAN, center=False)


def _build_yolox_hsv() -> RandomHSV:
    """mmdet gives these limits in OpenCV's units, in which a full turn of the hue is 180."""
    return RandomHSV(5 / 180, 30 / 255, 30 / 255, additive=True, p=0.5)


def _apply_with_probability(step: Step, probability: float) -> list[Step]:
    if probability == 0:
        return []
    return [step if probability == 1 else RandomApply(step, probability)]


def _scale_length(length: int, size: int) -> int:
    """Convert `length`, from a pipeline whose shorter side is 800, to one whose shorter side is `size`."""
    return max(round(length * size / 800), 1)


def _list_batch_sizes(size: int) -> list[int]:
    multiples = range(_MODEL_STRIDE, size * 5 // 4 + 1, _MODEL_STRIDE)
    return sorted({size, *(side for side in multiples if side >= 0.75 * size)})


class _Recipe(NamedTuple):
    build_training_steps: Callable[[_Options], list[Step]]
    build_validation_step: Callable[[int], Step]
    defaults: _Options
    option_names: tuple[str, ...] = ()


_SCHEDULE_OPTIONS = ("epochs", "final_epochs")
_MOSAIC_OPTIONS = (*_SCHEDULE_OPTIONS, "scale_range", "mixup")
_RECIPES = {
    "mask-rcnn": _Recipe(_build_mask_rcnn, _build_shorter_side_resize, _Options(800)),
    "multiscale": _Recipe(_build_multiscale, _build_shorter_side_resize, _Options(800)),
    "detr": _Recipe(_build_detr, _build_shorter_side_resize, _Options(800)),
    "lsj": _Recipe(_build_lsj, _build_lsj_letterbox, _Options(1024), ("scale_range", "copy_paste")),
    "ssd": _Recipe(_build_ssd, ResizeExact, _Options(300)),
    "rt-detr": _Recipe(
        _build_rt_detr, ResizeExact, _Options(640, final_epochs=1), (*_SCHEDULE_OPTIONS, "multiscale")
    ),
    "yolo": _Recipe(
        _build_yolo,
        Letterbox,
        _Options(640, final_epochs=10, scale_range=(0.5, 1.5)),
        (*_MOSAIC_OPTIONS, "copy_paste", "min_visibility"),
    ),
    "yolox": _Recipe(
        _build_yolox,
        _build_top_left_letterbox,
        _Options(640, final_epochs=15, mixup=1),
        (*_MOSAIC_OPTIONS, "multiscale"),
    ),
    "rtmdet": _Recipe(
        _build_rtmdet, _build_top_left_letterbox, _Options(640, final_epochs=20, mixup=1), _MOSAIC_OPTIONS
    ),
}
RECIPE_NAMES = tuple(_RECIPES)
