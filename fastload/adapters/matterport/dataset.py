"""The dataset that `accelerate` returns."""

import copy
import logging
from types import ModuleType
from typing import Any

from fastload.adapters.matterport.protocols import Array, Dataset, ImageId
from fastload.adapters.matterport.stages import IMAGE, MASKS, RESIZED, Resized, ResizeSettings
from fastload.cache.adapter_api import CachedDataset, CacheStats, create_empty_stats
from fastload.core.errors import RandomnessError
from fastload.torch_utils.proxy import WriteThroughProxy

__all__ = ["AcceleratedDataset", "warn_about_randomness"]

_log = logging.getLogger("fastload")


class AcceleratedDataset(WriteThroughProxy):
    """A proxy of a Matterport dataset that serves `load_image` and `load_mask` from a cache.

    It is not a subclass, since Matterport's examples call `super(self.__class__, self)`, which would then
    recurse without end.
    """

    _proxy_local_prefixes = ()
    __wrapped__: Dataset
    _cached: CachedDataset | None

    def __init__(self, dataset: Dataset, cached: CachedDataset | None) -> None:
        vars(self).update(__wrapped__=dataset, _cached=cached)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return _restore_dataset, (self.__wrapped__, self._cached)

    def __copy__(self) -> "AcceleratedDataset":
        """Copy the dataset too, so that giving the copy other images does not change the original."""
        return copy.deepcopy(self, {id(self.__wrapped__): copy.copy(self.__wrapped__)})

    def load_image(self, image_id: ImageId) -> Array:
        image = self._read_stage(IMAGE, image_id)
        return self.__wrapped__.load_image(image_id) if image is None else image

    def load_mask(self, image_id: ImageId) -> tuple[Array, Array]:
        return self._read_stage(MASKS, image_id) or self.__wrapped__.load_mask(image_id)

    def load_resized(
        self, utils: ModuleType, image_id: ImageId, settings: ResizeSettings, mini_shape: tuple[int, ...]
    ) -> Resized | None:
        """Return the resized sample, or None if the original `load_image_gt` must load it."""
        if self._cached is not None:
            self._cached.__wrapped__.bind_functions(utils)
        sample: Resized | None = self._read_stage(RESIZED, image_id, *settings, *mini_shape)
        return sample

    def stats(self) -> CacheStats:
        """Count the reads of this object and all its workers.

        Returns:
            The result of `CachedDataset.stats`, or zeros if nothing is cached.
        """
        return create_empty_stats() if self._cached is None else self._cached.stats()

    def _read_stage(self, *key: object) -> Any:
        try:
            return None if self._cached is None else self._cached[key]
        except RandomnessError as error:  # The generator would catch the error and skip the image.
            warn_about_randomness(self.__wrapped__, error)
            vars(self)["_cached"] = None
            return None


def _restore_dataset(dataset: Dataset, cached: CachedDataset | None) -> AcceleratedDataset:
    return AcceleratedDataset(dataset, cached)


def warn_about_randomness(dataset: Dataset, error: RandomnessError) -> None:
    _log.warning(
        "fastload: loading a sample of %s is not pure (%s), so nothing is cached. "
        "Pass any augmentation to train() instead",
        type(dataset).__name__,
        error.behaviour,
    )
