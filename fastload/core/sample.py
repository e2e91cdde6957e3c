"""One image and its instances."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.core.masks import InstanceMasks

__all__ = ["Annotations", "Sample"]


@dataclass(eq=False, kw_only=True)
class Annotations:
    """The fields of a `Sample` other than its image. N is the number of instances.

    Attributes:
        boxes: (N, 4) float32 xyxy boxes, in pixels.
        labels: (N,) int64 class labels, from 1 to the number of classes. 0 is reserved for the background.
        category_ids: (N,) category ids, as the source gives them.
        iscrowd: (N,) boolean crowd flags.
        masks: The N instance masks, or None in a dataset that has only boxes.
        image_id: The id of the image in the source.
        file_name: The file name of the image in the source.
        keypoints: (N, K, 3) float32 x and y in pixels and COCO's visibility flag, where 0 means not
            labelled. None if there are no keypoints.
        keypoint_flip_indices: (K,) int64 index of each keypoint's mirror image, such as the right eye for
            the left eye, or None.
    """

    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    category_ids: NDArray[np.generic]
    iscrowd: NDArray[np.bool_]
    masks: InstanceMasks | None
    image_id: int | str
    file_name: str
    keypoints: NDArray[np.float32] | None = None
    keypoint_flip_indices: NDArray[np.int64] | None = None

    def has_area(self) -> NDArray[np.bool_]:
        """Test which boxes are non-degenerate.

        Returns:
            An (N,) boolean array that is true where a box has a positive width and height.
        """
        return (self.boxes[:, 2] > self.boxes[:, 0]) & (self.boxes[:, 3] > self.boxes[:, 1])

    def keep(self, flags: NDArray[np.bool_]) -> None:
        """Filter the instances of every per-instance field, in place.

        Args:
            flags: An (N,) boolean array that is true for the instances to keep.

        Raises:
            IndexError: If the length of `flags` is not N.
        """
        self.boxes = self.boxes[flags]
        self.labels = self.labels[flags]
        self.category_ids = self.category_ids[flags]
        self.iscrowd = self.iscrowd[flags]
        if self.masks is not None:
            self.masks = self.masks[flags]
        if self.keypoints is not None:
            self.keypoints = self.keypoints[flags]

    def with_image(self, image: NDArray[Any]) -> "Sample":
        """Combine these annotations with an image.

        Args:
            image: (H, W, 3) RGB pixels.

        Returns:
            A new `Sample` that shares `image` and the annotation arrays.
        """
        return Sample(image=image, **{field.name: getattr(self, field.name) for field in fields(Annotations)})


@dataclass(eq=False, kw_only=True)
class Sample(Annotations):
    """One image and the annotations of its N instances. The constructor takes keyword arguments only.

    Attributes:
        image: (H, W, 3) RGB pixels. The dtype is uint8, or float32 after `ToFloat`.
        boxes: (N, 4) float32 xyxy boxes, in pixels.
        labels: (N,) int64 class labels, from 1 to the number of classes. 0 is reserved for the background.
        category_ids: (N,) category ids, as the source gives them.
        iscrowd: (N,) boolean crowd flags.
        masks: `InstanceMasks` of shape (N, H, W), or None in a dataset that has only boxes.
        image_id: The id of the image in the source.
        file_name: The file name of the image in the source.
        keypoints: (N, K, 3) float32 x, y and COCO visibility flag, or None.
        keypoint_flip_indices: (K,) int64 index of each keypoint's mirror image, or None.
    """

    image: NDArray[Any]
