"""Patches for three functions of `mrcnn.model`, which are needed because `train` creates its own generators.

Each patch calls the original unless the sample is from an accelerated dataset and the original is unedited.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.adapters.matterport.dataset import AcceleratedDataset
from fastload.adapters.matterport.ground_truth import build_ground_truth
from fastload.adapters.matterport.protocols import Array, Augmenter, Config, ImageId
from fastload.adapters.matterport.recognition import ORIGINAL_ATTRIBUTE, get_original_function, is_unedited
from fastload.adapters.matterport.rpn_targets import AnchorGrids, compute_rpn_targets
from fastload.adapters.matterport.stages import get_resize_settings
from fastload.memory.buffer_pool import BufferPool

__all__ = ["find_edited_functions", "install_patches"]

_ANCHOR_SAMPLING_STRIDE = 997


class _Patch(NamedTuple):
    name: str
    equivalent: Callable[..., object]
    """Takes the module and the original's arguments, and returns None if the original must run."""
    utils_names: tuple[str, ...] = ()
    """The functions of `mrcnn.utils` that `equivalent` also replaces."""
    starts_sample: bool = False
    """Whether it receives the dataset, and so determines whether the following calls are accelerated."""
    is_for_generators_only: bool = False


class _ThreadState(threading.local):
    is_accelerated = False
    """Whether the sample that this thread loaded last is from an accelerated dataset."""


class _CachedGrids(NamedTuple):
    anchors_fingerprint: bytes
    grids: AnchorGrids | None


_thread_state, _buffer_pool = _ThreadState(), BufferPool()
_grids_by_anchors_id: dict[int, _CachedGrids] = {}


def install_patches(model: ModuleType) -> None:
    for patch in _PATCHES:
        if not hasattr(original := getattr(model, patch.name), ORIGINAL_ATTRIBUTE):
            setattr(model, patch.name, _wrap_function(model, patch, original))


def find_edited_functions(model: ModuleType) -> list[str]:
    in_model = [patch.name for patch in _PATCHES if not is_unedited(model, patch.name)]
    in_utils = [
        name for patch in _PATCHES for name in patch.utils_names if not is_unedited(model.utils, name)
    ]
    return in_model + in_utils


def _wrap_function(
    model: ModuleType, patch: _Patch, original: Callable[..., object]
) -> Callable[..., object]:
    signature = inspect.signature(original)

    @wraps(original)
    def call_patched(*args: object, **kwargs: object) -> object:
        if patch.starts_sample:
            dataset = args[0] if args else kwargs.get("dataset")
            _thread_state.is_accelerated = issubclass(type(dataset), AcceleratedDataset)
        if (
            _thread_state.is_accelerated
            and (not patch.is_for_generators_only or _is_generator_frame(sys._getframe(1), model))
            and is_unedited(model, patch.name)
            and is_unedited(model.utils, *patch.utils_names)
        ):
            result = patch.equivalent(model, **signature.bind(*args, **kwargs).arguments)
            if result is not None:
                return result
        return original(*args, **kwargs)

    vars(call_patched)[ORIGINAL_ATTRIBUTE] = original
    return call_patched


def _is_generator_frame(frame: FrameType, model: ModuleType) -> bool:
    """Match upstream's `data_generator` and the forks' `DataGenerator.__getitem__`."""
    return frame.f_globals is vars(model) and frame.f_code.co_name in ("data_generator", "__getitem__")


def _load_image_gt(
    model: ModuleType,
    dataset: AcceleratedDataset,
    config: Config,
    image_id: ImageId,
    augment: bool = False,
    augmentation: Augmenter | None = None,
    use_mini_mask: bool = False,
) -> tuple[object, ...] | None:
    # The forks have removed this parameter, and read the setting from `config`.
    if "use_mini_mask" not in get_original_function(model, "load_image_gt").__code__.co_varnames:
        use_mini_mask = config.USE_MINI_MASK
    mini_shape = tuple(config.MINI_MASK_SHAPE) if use_mini_mask else ()
    is_random = augment or augmentation or config.IMAGE_RESIZE_MODE == "crop"
    settings = get_resize_settings(config)
    sample = dataset.load_resized(model.utils, image_id, settings, () if is_random else mini_shape)
    if sample is None:
        return None
    # The original returns a plain tuple.
    return tuple(
        build_ground_truth(model, dataset, config, image_id, sample, augment, augmentation, mini_shape)
    )


def _build_rpn_targets(
    model: ModuleType,
    image_shape: object,
    anchors: NDArray[np.float64],
    gt_class_ids: Array,
    gt_boxes: Array,
    config: Config,
) -> tuple[NDArray[np.int32], NDArray[np.float64]] | None:
    if not (
        np.any(gt_class_ids > 0) and gt_boxes.dtype.kind == "i" and (gt_boxes[:, 2:] >= gt_boxes[:, :2]).all()
    ):
        return None
    grids = _get_anchor_grids(model, anchors, config)
    return None if grids is None else compute_rpn_targets(grids, anchors, gt_class_ids, gt_boxes, config)


def _get_anchor_grids(model: ModuleType, anchors: NDArray[np.float64], config: Config) -> AnchorGrids | None:
    fingerprint = anchors[::_ANCHOR_SAMPLING_STRIDE].tobytes()
    cached = _grids_by_anchors_id.get(id(anchors))
    if cached is None or cached.anchors_fingerprint != fingerprint:
        grids, ratio_count, stride = None, len(config.RPN_ANCHOR_RATIOS), config.RPN_ANCHOR_STRIDE
        levels = model.compute_backbone_shapes(config, config.IMAGE_SHAPE)[: len(config.RPN_ANCHOR_SCALES)]
        with suppress(ValueError):
            grids = AnchorGrids(
                anchors,
                [(-(-rows // stride), -(-columns // stride), ratio_count) for rows, columns in levels],
            )
        cached = _grids_by_anchors_id[id(anchors)] = _CachedGrids(fingerprint, grids)
        weakref.finalize(anchors, _grids_by_anchors_id.pop, id(anchors), None)
    return cached.grids


def _mold_image(model: ModuleType, images: Array, config: Config) -> NDArray[np.float32] | None:
    """Subtract the mean, and round to float32 as the generator's batch would.

    The subtraction runs on whole image rows, since NumPy is slow if the innermost axis has length three.
    """
    mean = np.asarray(config.MEAN_PIXEL)
    if (
        images.dtype != np.float32
        or mean.dtype != np.float64
        or images.shape[2:] != mean.shape
        or images.ndim != 3
    ):
        return None
    molded = _buffer_pool.allocate(images.shape, np.float32)
    flat_shape = len(images), -1
    np.subtract(images.reshape(flat_shape), np.tile(mean, images.shape[1]), out=molded.reshape(flat_shape))
    return molded


_PATCHES = (
    _Patch(
        "load_image_gt", _load_image_gt, ("resize_image", "resize_mask", "extract_bboxes"), starts_sample=True
    ),
    _Patch("build_rpn_targets", _build_rpn_targets, ("compute_iou", "compute_overlaps")),
    # Inference calls `mold_image` too, and must still receive float64.
    _Patch("mold_image", _mold_image, is_for_generators_only=True),
)
