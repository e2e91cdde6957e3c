"""The entry point, which validates a dataset, patches `mrcnn.model` and opens the cache."""

import logging
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from fastload.adapters.matterport.dataset import AcceleratedDataset, warn_about_randomness
from fastload.adapters.matterport.patches import find_edited_functions, install_patches
from fastload.adapters.matterport.protocols import Config, Dataset
from fastload.adapters.matterport.stages import Stages, get_resize_settings
from fastload.cache.adapter_api import CachedDataset
from fastload.core.errors import RandomnessError

__all__ = ["accelerate"]

PathLike = str | os.PathLike[str]
_log = logging.getLogger("fastload")


def accelerate(
    dataset: Dataset,
    config: Config,
    path: PathLike | None = None,
    *,
    max_bytes: int | None = None,
    watch: PathLike | Iterable[PathLike] = (),
) -> Any:
    """Cache the loading and resizing of a dataset. For the same seed, generators yield the same batches.

    It also patches `load_image_gt`, `build_rpn_targets` and `mold_image` in `mrcnn.model`. They run their
    original code for other datasets, and if that code has been edited. If loading a sample is random, a
    warning is logged and nothing is cached.

    Args:
        dataset: An `mrcnn.utils.Dataset` on which `prepare()` has been called.
        config: The `mrcnn.config.Config` of the training run.
        path: A directory for an LMDB cache that is kept between runs. Without it the cache is in memory.
        max_bytes: The size limit of the cache, as for `CachedDataset`.
        watch: Further files or directories that samples depend on.

    Returns:
        A proxy to use wherever `dataset` was used. Its `stats()` returns the counters of the cache.

    Raises:
        TypeError: `dataset` or `config` is not an instance of Matterport's class.
        ValueError: `dataset` is not prepared, or `max_bytes` is not a non-negative number.
        CacheError: `path` holds something other than a cache of this kind, or cannot be created.
    """
    if isinstance(dataset, AcceleratedDataset):
        dataset = dataset.__wrapped__
    bases = [cls for cls in type(dataset).__mro__ if {"add_image", "load_mask", "prepare"} <= set(vars(cls))]
    if not bases or not hasattr(utils := sys.modules[bases[-1].__module__], "resize_image"):
        raise TypeError(f"dataset must be an mrcnn.utils.Dataset, got {type(dataset).__name__}")
    if not hasattr(config, "IMAGE_RESIZE_MODE"):
        raise TypeError(f"config must be an mrcnn.config.Config, got {type(config).__name__}")
    if getattr(dataset, "num_images", None) != len(dataset.image_info):
        raise ValueError("call dataset.prepare() before accelerate()")
    model = import_module(utils.__name__.removesuffix("utils") + "model")
    install_patches(model)
    if edited_names := find_edited_functions(model):
        _log.warning("fastload: your mrcnn has its own %s, which run unchanged", ", ".join(edited_names))
    # `prepare` takes the order of both from a set. Unsorted, they would change the cache key in each run.
    dataset.sources = sorted(dataset.sources)
    dataset.source_class_ids = dict(sorted(dataset.source_class_ids.items()))
    library_versions = " ".join(import_module(name).__version__ for name in ("scipy", "skimage", "PIL"))
    stages = Stages(dataset, utils, get_resize_settings(config), library_versions)
    try:
        cached = CachedDataset(stages, path, max_bytes=max_bytes, watch=watch, methods=["__getitem__"])
        return AcceleratedDataset(dataset, cached)
    except RandomnessError as error:
        warn_about_randomness(dataset, error)
        return AcceleratedDataset(dataset, None)
