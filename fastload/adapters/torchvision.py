"""Integration with torchvision's detection models."""

from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, Protocol

import numpy as np
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from fastload.augmentation.transforms import Normalize, ToFloat
from fastload.augmentation.transforms.control import list_all_steps
from fastload.core.sample import Annotations
from fastload.detection.loading.loader import DetectionLoader
from fastload.detection.loading.nested_datasets import MapDataset, is_built_cache, locate_sample
from fastload.detection.loading.target_formats import Batch
from fastload.torch_utils.proxy import LoaderProxy

__all__ = ["EvaluationLoader", "build_coco_ground_truth", "defer_to_loader"]


_Target = dict[str, torch.Tensor] | None


class _Loader(Protocol):
    @property
    def transforms(self) -> Iterable[object]: ...


class _DeferringTransform(GeneralizedRCNNTransform):  # type: ignore[misc]
    normalized = False

    def normalize(self, image: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = image if self.normalized else super().normalize(image)
        return result

    def resize(self, image: torch.Tensor, target: _Target = None) -> tuple[torch.Tensor, _Target]:
        return image, target


def defer_to_loader(model: torch.nn.Module, loader: _Loader, *, normalized: bool | None = None) -> None:
    """Stop a torchvision detection model from repeating the work of a `DetectionLoader`.

    These models resize every image to their own `min_size`, which silently cancels scale augmentation, and
    normalise it. This replaces `model.transform` in place with one that keeps the size of each image.

    Args:
        model: A torchvision detection model, which may be wrapped in `DistributedDataParallel`.
        loader: The `DetectionLoader` that feeds `model`, or a `StarvationDetector` that wraps it.
        normalized: Whether the loader's images are already normalised. By default, this is true if
            `loader.transforms` contains a `Normalize`. Pass True if a custom transform normalises.

    Raises:
        TypeError: If `model` does not contain exactly one torchvision detection model.
        ValueError: If `model` needs a fixed input size, as SSD does.
    """
    # Search all submodules, so that a model wrapped in DistributedDataParallel is supported.
    owners = [
        module
        for module in model.modules()
        if isinstance(getattr(module, "transform", None), GeneralizedRCNNTransform)
    ]
    if len(owners) != 1:
        raise TypeError(f"expected one of torchvision's detection models, got {type(model).__name__}")
    original: Any = owners[0].transform
    if original.fixed_size is not None:
        raise ValueError(
            f"this model needs its own resize to {original.fixed_size}; give the loader no Normalize"
        )
    if normalized is None:
        normalized = any(isinstance(step, Normalize) for step in list_all_steps(loader.transforms))
    replacement = _DeferringTransform(
        original.min_size, original.max_size, original.image_mean, original.image_std, original.size_divisible
    )
    replacement.normalized = normalized
    owners[0].transform = replacement.train(original.training)


def build_coco_ground_truth(dataset: MapDataset) -> COCO:
    """Return the annotations of a cache as a pycocotools `COCO`, whatever format it was built from.

    Category ids are the labels from 1 that the loader gives and that a model predicts. Image ids are the
    targets' "image_id". Coordinates are in the cached images' pixels. Crowds are included, and an area is
    that of the mask, or of the box if there is no mask. No image is read.

    Args:
        dataset: A `DetectionDataset`, or a `Subset` or `ConcatDataset` of them.

    Returns:
        Ground truth for `COCOeval`, with boxes, and with masks and keypoints if the cache has them.

    Raises:
        TypeError: If `dataset` is not a cache.
        ValueError: If two samples have the same image id.
    """
    images: dict[int | str, dict[str, object]] = {}
    instances: list[dict[str, object]] = []
    names: dict[int, str] = {}
    for index in range(len(dataset)):
        member, inner_index = locate_sample(dataset, index)
        if not is_built_cache(member):
            raise TypeError(f"dataset must consist of DetectionDataset, got {type(member).__name__}")
        annotations, (height, width) = member.annotations(inner_index), member.image_size(inner_index)
        if (image_id := annotations.image_id) in images:
            raise ValueError(f"two samples have image_id={image_id!r}; evaluate each cache separately")
        images[image_id] = {
            "id": image_id,
            "file_name": annotations.file_name,
            "height": height,
            "width": width,
        }
        instances.extend(_convert_instances(annotations))
        if len(member.classes) > len(names):
            names = dict(enumerate(member.classes, 1))
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": list(images.values()),
        # COCOeval takes the id 0 to mean that a detection has no match.
        "annotations": [instance | {"id": number} for number, instance in enumerate(instances, 1)],
        "categories": [{"id": label, "name": name} for label, name in names.items()],
    }
    with redirect_stdout(StringIO()):
        coco.createIndex()
    return coco


def _convert_instances(annotations: Annotations) -> Iterator[dict[str, object]]:
    for row, (left, top, right, bottom) in enumerate(annotations.boxes.tolist()):
        instance: dict[str, object] = {
            "image_id": annotations.image_id,
            "category_id": annotations.labels.item(row),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": int(annotations.iscrowd[row]),
        }
        if annotations.masks is not None:
            encoded = coco_mask.encode(np.asfortranarray(annotations.masks[row : row + 1].to_numpy()[0]))
            instance["segmentation"] = {"size": encoded["size"], "counts": encoded["counts"].decode()}
            instance["area"] = float(coco_mask.area(encoded)) or instance["area"]
        if annotations.keypoints is not None:
            instance["keypoints"] = annotations.keypoints[row].ravel().tolist()
            instance["num_keypoints"] = int(np.count_nonzero(annotations.keypoints[row, :, 2]))
        yield instance


class _GroundTruthDataset(CocoDetection):  # type: ignore[misc]
    """The references read `coco` from a `CocoDetection`, and would load every sample of any other dataset."""

    def __init__(self, coco: COCO) -> None:
        self.coco, self.ids, self.root = coco, list(coco.imgs), None


class EvaluationLoader(LoaderProxy):
    """Adapts a `DetectionLoader` to `evaluate` of torchvision's detection references and tutorial.

    It yields the batches of `loader`, and its `dataset` holds the result of `build_coco_ground_truth`.

    Args:
        loader: A loader over a cache, whose only transforms are `ToFloat` and `Normalize`.

    Raises:
        ValueError: If `loader` has another transform. `evaluate` compares predictions with the ground truth
            without mapping them back to the original image.
        TypeError: If the loader's dataset is not a cache.
    """

    def __init__(self, loader: DetectionLoader) -> None:
        for step in loader.transforms:
            if not isinstance(step, (ToFloat, Normalize)):
                raise ValueError(
                    f"evaluate needs images at their original size, so the transforms must be ToFloat or "
                    f"Normalize, got {step!r}. Let the model resize, without defer_to_loader"
                )
        super().__init__(loader)
        self._dataset = _GroundTruthDataset(build_coco_ground_truth(loader.dataset))

    @property
    def dataset(self) -> CocoDetection:
        """A `CocoDetection` that has the ground truth as `coco`, and no images."""
        return self._dataset

    def __iter__(self) -> Iterator[Batch]:
        yield from self._loader
