"""The common base of the hooks for mmdet 2 and 3."""

import os
from collections.abc import Iterable
from logging import Logger

from fastload.adapters.mmdet.accelerator import Accelerator
from fastload.adapters.mmdet.discovery import find_pipeline_owners
from fastload.adapters.mmdet.fused.installation import FusionInstaller
from fastload.adapters.mmdet.loader_patch import LoaderPatch
from fastload.adapters.mmdet.pipeline import Pipeline
from fastload.cache.adapter_api import CacheStats
from fastload.starvation.detector import StarvationDetector
from fastload.starvation.report import Report

__all__ = ["HookBase"]


class HookBase:
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        max_bytes: float | None = None,
        deterministic: Iterable[str] = (),
        prefetch: bool = True,
        trace: str | os.PathLike[str] | None = None,
        fused: bool = False,
    ) -> None:
        self._fusion = FusionInstaller(fused)
        self._accelerator = Accelerator(path, max_bytes, deterministic)
        self._should_prefetch, self._trace = prefetch, trace
        self._patches: dict[str, LoaderPatch] = {}

    def stats(self) -> CacheStats:
        """Count the reads of the hook's cache by this rank and all its workers.

        Returns:
            `hits`, `misses`, `checks`, `entries` and `bytes`, as attributes and as a dict.
        """
        return self._accelerator.get_stats()

    def report(self) -> Report:
        """Summarize how long this rank has waited for input.

        Returns:
            The report on all training steps so far, as from `StarvationDetector.report`.
        """
        return (StarvationDetector(()) if self._detector is None else self._detector).report()

    @property
    def _detector(self) -> StarvationDetector | None:
        return self._patches["train"].detector if "train" in self._patches else None

    def _prepare_training_dataset(self, dataset: object) -> None:
        self._accelerator.attach(dataset)
        self._fusion.update(dataset)

    def _wrap_running_iterator(self, infinite_iterator: object, attribute: str) -> None:
        """Add prefetching and measuring to the iterator of an iteration-based loop.

        This happens at the first step, after a resumed loop has skipped the batches before its checkpoint.
        """
        patch = self._patches.get("train")
        if (
            patch
            and patch.is_bypassed
            and (running := getattr(infinite_iterator, attribute, None)) is not None
        ):
            setattr(infinite_iterator, attribute, patch.wrap_iterator(lambda: running))
            patch.is_bypassed = False

    def _discard_current_step(self) -> None:
        if self._detector is not None:
            self._detector.discard_step()

    def _get_recent_ratio(self) -> float | None:
        return None if self._detector is None else self._detector.current().get("recent_ratio")

    def _log_report(self, logger: Logger) -> None:
        logger.info(f"fastload:\n{self.report()}")

    def _warn_if_not_accelerated(self, logger: Logger, dataset: object) -> None:
        """Warn if workers have already started with a dataset that no `FastloadDataset` has prepared."""
        if not any(isinstance(owner.pipeline, Pipeline) for owner in find_pipeline_owners(dataset)):
            logger.warning(
                "fastload: this loop started its workers before any hook, so they have no cache or compact "
                "masks. Wrap the training dataset in fastload.adapters.mmdet.FastloadDataset"
            )
        if self._fusion.is_enabled:
            logger.warning(
                "fastload: the hook's fused=True has no effect, since this loop started its workers before "
                "any hook. Pass fused=True to fastload.adapters.mmdet.FastloadDataset instead"
            )
