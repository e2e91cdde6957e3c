"""Entry points in a loader's config, for loops that start their workers before any hook runs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from fastload.adapters.mmdet.accelerator import Accelerator
from fastload.adapters.mmdet.framework import DATASETS, build_dataset
from fastload.adapters.mmdet.fused.installation import FusionInstaller
from fastload.transfer.transport import SharedCollate

__all__ = ["FastloadDataset", "collate"]


@DATASETS.register_module(force=True)  # type: ignore[untyped-decorator]
def FastloadDataset(
    dataset: object,
    path: str | os.PathLike[str] | None = None,
    max_bytes: float | None = None,
    deterministic: Iterable[str] = (),
    fused: bool = False,
    **overrides: object,
) -> Any:
    """Build a dataset, and add a cache and compact masks to its pipelines.

    Args:
        dataset: The config of a dataset, a list of configs in mmdet 2, or a dataset.
        path: A directory for an LMDB cache that is kept between runs. Without it the cache is in memory.
        max_bytes: The size limit of the cache, as for `CachedDataset`. 0 disables only the cache.
        deterministic: The names of further transforms that may be cached.
        fused: As for `FastloadHook`. Set it only on a training dataset.
        **overrides: Merged into the config of `dataset`, so that an override such as
            `train_dataloader.dataset.ann_file` still works.

    Returns:
        The dataset itself, and not a wrapper.

    Raises:
        TypeError: `deterministic` contains a value that is not a string, `fused` is not a bool, or there
            are `overrides` and `dataset` is not a single config.
        ValueError: `max_bytes` is not a non-negative number.
        CacheError: `path` holds something other than a cache of this kind, or cannot be created.
        RandomnessError: A cached transform is random.
    """
    accelerator, fusion = Accelerator(path, max_bytes, deterministic), FusionInstaller(fused)
    if isinstance(dataset, Mapping):
        dataset = build_dataset({**dataset, **overrides})
    elif isinstance(dataset, list) and not overrides:  # mmdet 2 concatenates a list of configs.
        dataset = build_dataset(dataset)
    elif overrides:
        raise TypeError(f"{', '.join(overrides)} can only be passed on to the config of one dataset")
    if not overrides.get("lazy_init"):  # Callers set `lazy_init` to read only the class names.
        accelerator.attach(dataset)
        if fused:
            fusion.update(dataset)
    return dataset


def collate(samples: list[object]) -> Any:
    """Collate as mmengine's `pseudo_collate` does, with the transport of `SharedCollate`.

    Args:
        samples: The samples of one batch.

    Returns:
        The batch. In a worker, it is in a form that the training process unpickles as the batch.
    """
    from mmengine.dataset import pseudo_collate

    return SharedCollate(pseudo_collate)(samples)
