"""The description of a batch of output images, which transforms edit without touching a pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastload.augmentation import affine
from fastload.augmentation.affine import Floats, Integers
from fastload.augmentation.sources import INSTANCE_RECORD, Source, SourceList
from fastload.augmentation.tables import (
    CONVERT,
    FILL,
    FIT_TO_MASK,
    FLOAT_BUFFER,
    MAIN_BUFFER,
    PAINT,
    Instances,
    Operations,
)

__all__ = ["Plan"]

_IDENTITY_VALUE_MAP = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0)
_MIN_BOX_SIDE = 1e-6
_MAX_IMAGE_SIDE = 1 << 20


@dataclass(eq=False)
class Plan:
    """All methods work on every sample at once, and take one row of each argument per sample."""

    sources: SourceList
    operations: Operations
    instances: Instances
    sizes: Integers
    """The (height, width) of each output image."""
    main_sources: Integers
    """The source that gives each sample its image id."""
    is_float: NDArray[np.bool_]
    is_resized_or_padded: NDArray[np.bool_]

    @classmethod
    def from_sources(
        cls, new_sources: Sequence[Source], sources: SourceList, keep_crowd: bool = True
    ) -> Plan:
        """Return the plan that shows each of `new_sources` unchanged, and append those to `sources`."""
        samples = np.arange(len(new_sources))
        source_indices = samples + len(sources)
        sources.extend(new_sources)
        headers = np.frombuffer(b"".join([source.header for source in new_sources]), np.int64).reshape(-1, 4)
        sizes, is_float, counts = headers[:, :2].copy(), headers[:, 2] > 0, headers[:, 3]
        operations = Operations.create(
            PAINT, samples, affine.convert_sizes_to_boxes(sizes), is_float * FLOAT_BUFFER, _IDENTITY_VALUE_MAP
        )
        operations.source = source_indices
        records = np.frombuffer(
            b"".join([source.instance_records for source in new_sources]), INSTANCE_RECORD
        )
        owners = samples.repeat(counts)
        rows = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        if not keep_crowd and records["iscrowd"].any():
            indices = np.flatnonzero(~records["iscrowd"])
            records, owners, rows = records.take(indices), owners[indices], rows[indices]
        boxes = records["box"].copy()
        for axis in (0, 1):  # Transforms sort the corners, which would give an inverted box an area.
            np.maximum(boxes[:, axis], boxes[:, axis + 2], out=boxes[:, axis + 2])
        instances = Instances(
            sample=owners,
            source=source_indices[owners],
            row=rows,
            boxes=boxes,
            labels=records["label"].copy(),
            iscrowd=records["iscrowd"].copy(),
            mask_table=records["mask_table"].copy(),
            visibility=np.ones(len(owners)),
            pending=np.zeros(len(owners), np.int64),
        )
        return cls(
            sources, operations, instances, sizes, source_indices, is_float, np.zeros(len(sizes), bool)
        )

    @classmethod
    def concatenate(cls, plans: Sequence[Plan]) -> Plan:
        """Return the samples of all `plans` in order. `plans` must not be used afterwards."""
        if len(plans) == 1:
            return plans[0]
        sources, sample_count = plans[0].sources, 0
        for plan in plans:
            source_offset = 0 if plan.sources is sources else len(sources)
            if plan.sources is not sources:
                sources.extend(plan.sources)
            plan.main_sources = plan.main_sources + source_offset
            for table in (plan.operations, plan.instances):
                table.sample = table.sample + sample_count
                table.source = table.source + source_offset * (table.source >= 0)
            sample_count += len(plan)
        return cls(
            sources,
            Operations.concatenate([plan.operations for plan in plans]),
            Instances.concatenate([plan.instances for plan in plans]),
            np.concatenate([plan.sizes for plan in plans]),
            np.concatenate([plan.main_sources for plan in plans]),
            np.concatenate([plan.is_float for plan in plans]),
            np.concatenate([plan.is_resized_or_padded for plan in plans]),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, samples: NDArray[np.intp]) -> Plan:
        """Return a copy with the distinct `samples`, in that order."""
        new_indices = np.full(len(self), -1)
        new_indices[samples] = np.arange(len(samples))
        operations = self.operations.select(np.flatnonzero(new_indices[self.operations.sample] >= 0))
        instances = self.instances.select(np.flatnonzero(new_indices[self.instances.sample] >= 0))
        operations.sample, instances.sample = new_indices[operations.sample], new_indices[instances.sample]
        flags = self.is_float[samples], self.is_resized_or_padded[samples]
        return Plan(
            self.sources, operations, instances, self.sizes[samples], self.main_sources[samples], *flags
        )

    def merge_samples(self, owners: Integers, count: int) -> None:
        """Move the operations and instances of each sample to its owner, one of the first `count` samples."""
        if not np.array_equal(self.is_float, self.is_float[owners]):
            raise ValueError("cannot combine uint8 and float32 images; apply ToFloat() after the combination")
        for table in (self.operations, self.instances):
            table.sample = owners[table.sample]
        self.sizes, self.main_sources = self.sizes[:count], self.main_sources[:count]
        self.is_float, self.is_resized_or_padded = self.is_float[:count], np.zeros(count, bool)

    def keep_instances(self, flags: NDArray[np.bool_]) -> None:
        if not flags.all():
            self.instances = self.instances.select(np.flatnonzero(flags))

    def find_samples(self, operation_flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return whether each sample has an operation whose flag is set."""
        return np.bincount(self.operations.sample[operation_flags], minlength=len(self)) > 0

    def find_instance_operations(self) -> Integers:
        """Return the index of each instance's PAINT operation."""
        indices = np.empty(len(self.sources) + 1, np.int64)  # The last entry takes the source index -1.
        indices[self.operations.source] = np.arange(len(self.operations))
        return indices[self.instances.source]

    def transform(self, matrices: Floats, sizes: Integers) -> None:
        """Apply an affine matrix to each sample, and set its size. Nothing is clipped or filled.

        A sample that is already rotated must not be rotated again, since its regions would become polygons.
        """
        if sizes.max() > _MAX_IMAGE_SIDE:
            raise ValueError(f"an image side of {sizes.max()} pixels exceeds the limit of {_MAX_IMAGE_SIDE}")
        rotates = affine.has_rotation(matrices)
        if may_rotate := bool(rotates.any()):
            self.drop_empty_boxes()  # Rotation would give a line an area.
        operations, instances = self.operations, self.instances
        if not operations.is_resampled.all():
            self._freeze_windows(matrices)
        operation_matrices = matrices[operations.sample]
        clips = affine.transform_boxes(operations.clip, operation_matrices, may_rotate)
        if may_rotate:
            rotated = np.flatnonzero(rotates[operations.sample])
            operations.bounds[rotated] = self._find_local_clips(rotated)
            instances.pending[rotates[instances.sample]] = FIT_TO_MASK
        operations.clip = clips
        operations.matrix = affine.compose_matrices(operation_matrices, operations.matrix)
        instances.boxes = affine.transform_boxes(
            instances.boxes, matrices.take(instances.sample, 0), may_rotate
        )
        self.sizes = sizes

    def clip_to_canvas(self, pending: int) -> None:
        """Discard what lies outside each image. Instances that lose part of their box get `pending`."""
        operations, instances = self.operations, self.instances
        canvases = affine.convert_sizes_to_boxes(self.sizes)
        operations.clip = affine.intersect_boxes(operations.clip, canvases[operations.sample])
        boxes = affine.intersect_boxes(instances.boxes, canvases.take(instances.sample, 0))
        shares = affine.compute_areas(boxes) / np.maximum(affine.compute_areas(instances.boxes), 1e-30)
        instances.boxes, instances.visibility = boxes, instances.visibility * shares
        instances.pending = np.maximum(instances.pending, (shares < 1 - _MIN_BOX_SIDE) * pending)
        self.drop_empty_boxes()

    def drop_empty_boxes(self) -> None:
        boxes = self.instances.boxes.astype(np.float32)  # As they are delivered.
        self.keep_instances(np.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]) > _MIN_BOX_SIDE)

    def resize(self, sizes: Integers) -> None:
        if (changes := (sizes != self.sizes).any(1)).any():
            self.is_resized_or_padded = self.is_resized_or_padded | changes
            self.transform(affine.build_matrices(len(self), (sizes / self.sizes)[:, ::-1]), sizes)

    def crop(self, origins: Integers, sizes: Integers, pending: int) -> None:
        """Keep the window of `sizes` whose (top, left) is `origins`."""
        self.transform(affine.build_matrices(len(self), offsets=-origins[:, ::-1]), sizes)
        self.clip_to_canvas(pending)

    def pad(self, origins: Integers, sizes: Integers, color: Sequence[float]) -> None:
        """Move each image to (top, left) `origins` on a canvas of `sizes`, and fill the margins."""
        if not (changes := (sizes != self.sizes).any(1)).any():
            return
        (top, left), (bottom, right), (height, width) = origins.T, (origins + self.sizes).T, sizes.T
        if origins.any():
            self.transform(affine.build_matrices(len(self), offsets=origins[:, ::-1]), sizes)
        self.sizes, self.is_resized_or_padded = sizes, self.is_resized_or_padded | changes
        zero = np.zeros(len(self))
        margins = np.array(
            [
                (zero, zero, width, top),
                (zero, bottom, width, height),
                (zero, top, left, bottom),
                (right, top, width, bottom),
            ]
        )
        boxes = margins.transpose(2, 0, 1).reshape(-1, 4)
        indices = np.flatnonzero(affine.compute_areas(boxes))
        self._prepend_fill(indices // len(margins), boxes[indices], color)

    def fill_background(self, color: Sequence[float]) -> None:
        self._prepend_fill(np.arange(len(self)), affine.convert_sizes_to_boxes(self.sizes), color)

    def append_operation(
        self, kind: int, parameters: ArrayLike, samples: Integers | None = None, buffer: int = MAIN_BUFFER
    ) -> None:
        """Append an operation on the whole image to each of `samples`, by default to all."""
        samples = np.arange(len(self)) if samples is None else samples
        if len(samples):
            boxes = affine.convert_sizes_to_boxes(self.sizes[samples])
            new_operations = Operations.create(kind, samples, boxes, buffer, parameters)
            self.operations = Operations.concatenate([self.operations, new_operations])

    def convert_to_float(self) -> None:
        """Map the values of uint8 samples to float32 from 0 to 1."""
        parameters = [1 / 255] * 3 + [0] * 3
        self.append_operation(CONVERT, parameters, np.flatnonzero(~self.is_float), FLOAT_BUFFER)
        self.is_float = np.ones(len(self), bool)

    def map_float_values(self, gains: Floats, offsets: Floats) -> None:
        """Replace each channel of the float32 samples with `value * gain + offset`."""
        indices = np.flatnonzero(self.operations.buffer == FLOAT_BUFFER)
        parameters = self.operations.parameters
        parameters[indices, :3] *= gains
        parameters[indices, 3:6] = parameters[indices, 3:6] * gains + offsets

    def _prepend_fill(self, samples: Integers, boxes: Floats, color: Sequence[float]) -> None:
        is_float = self.is_float[samples]
        if not is_float.all() and not all(0 <= value <= 255 and value % 1 == 0 for value in color):
            raise ValueError(f"before ToFloat, fill must be whole numbers from 0 to 255, got {list(color)}")
        fills = Operations.create(FILL, samples, boxes, is_float * FLOAT_BUFFER, [0, 0, 0, *color])
        self.operations = Operations.concatenate([fills, self.operations])

    def _freeze_windows(self, matrices: Floats) -> None:
        """Before a first resampling, restrict the filter to the visible pixels, as a real crop would."""
        operations, entries = self.operations, matrices.reshape(-1, 6)
        moves_whole_pixels = (np.abs(entries[:, ::4]) == 1).all(1) & ~affine.has_rotation(matrices)
        moves_whole_pixels &= (entries[:, 2::3] % 1 == 0).all(1)
        indices = np.flatnonzero(~(operations.is_resampled | moves_whole_pixels[operations.sample]))
        if len(indices):
            operations.window[indices] = self._find_local_clips(indices)
            operations.is_resampled[indices] = True

    def _find_local_clips(self, indices: NDArray[np.intp]) -> Floats:
        """Return `clip` in local coordinates, for operations that are not rotated."""
        inverses = affine.invert_matrices(self.operations.matrix[indices])
        return affine.transform_boxes(self.operations.clip[indices], inverses, may_rotate=False)
