"""The trainer classes that `model.train(trainer=...)` takes."""

from pathlib import Path

from ultralytics.data.build import InfiniteDataLoader
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.models.yolo.segment import SegmentationTrainer

from fastload.adapters.ultralytics.loader import TrainingLoader
from fastload.adapters.ultralytics.translation import UnsupportedPipelineError, translate_pipeline
from fastload.cache.adapter_api import CacheSettings

__all__ = ["FastloadDetectionTrainer", "FastloadSegmentationTrainer"]

_CACHE_DIRECTORY_NAME = "fastload.cache"


class FastloadDetectionTrainer(DetectionTrainer):  # type: ignore[misc]
    """Ultralytics' `DetectionTrainer`, with cached images and fused augmentation for the training set.

    Pass it as `model.train(..., trainer=FastloadDetectionTrainer)`. It has no arguments of its own. An epoch
    whose augmentation it cannot reproduce uses the stock loader, and the log gives the reason. Validation and
    checkpoints are unchanged.
    """

    def get_dataloader(
        self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> "InfiniteDataLoader | TrainingLoader":
        """Build the loader of one split.

        Args:
            dataset_path: The split's entry in `data.yaml`.
            batch_size: The number of images in a batch of this rank.
            rank: The local rank, or -1 without DDP.
            mode: "train" or "val".

        Returns:
            The stock loader for "val". For "train", a wrapper that has the stock loader's attributes.
        """
        if mode != "train":
            return super().get_dataloader(dataset_path, batch_size, rank, mode)
        # Ultralytics' own image cache would be a second copy, which only the stock loader reads.
        cache_mode, self.args.cache = self.args.cache, False
        try:
            stock_loader = super().get_dataloader(dataset_path, batch_size, rank, mode)
        finally:
            self.args.cache = cache_mode
        if cache_mode:
            try:
                translate_pipeline(stock_loader.dataset)
            except UnsupportedPipelineError:
                stock_loader = super().get_dataloader(dataset_path, batch_size, rank, mode)
        is_on_disk = str(cache_mode).lower() == "disk"
        cache_path = Path(self.data["path"], _CACHE_DIRECTORY_NAME) if is_on_disk else None
        return TrainingLoader(
            stock_loader,
            CacheSettings.parse(cache_path, None),
            self.args.seed,
            lambda: getattr(self, "epoch", 0),  # Quantization reads batches before the first epoch.
            self.device,
        )


class FastloadSegmentationTrainer(FastloadDetectionTrainer, SegmentationTrainer):  # type: ignore[misc]
    """Ultralytics' `SegmentationTrainer`, with the training loader of `FastloadDetectionTrainer`."""
