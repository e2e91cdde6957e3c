"""The hook for mmdet 2's runners, which expose their loader to hooks only once it is in use."""

from mmcv.runner import HOOKS, BaseRunner, Hook, IterLoader

from fastload.adapters.mmdet.hook_base import HookBase
from fastload.adapters.mmdet.loader_patch import LoaderPatch

__all__ = ["FastloadHook"]


@HOOKS.register_module(force=True)
class FastloadHook(HookBase, Hook):  # type: ignore[misc]
    """Adds a cache, compact masks and the log field `input_bound` to the training of mmdet 2.

    Add `dict(type="FastloadHook")` to `custom_hooks`. With `IterBasedRunner` it only measures, so also wrap
    the dataset in `FastloadDataset`.

    Args:
        path: A directory for an LMDB cache that is kept between runs. Without it the cache is in memory.
        max_bytes: The size limit of the cache, as for `CachedDataset`. 0 disables only the cache.
        deterministic: The names of further transforms that may be cached.
        prefetch: Ignored, since `MMDataParallel` copies batches to the device.
        trace: A directory for traces, which `fastload report` merges over all ranks.
        fused: No step of mmdet 2 is fused, so True only logs a warning.

    Raises:
        TypeError: `deterministic` contains a value that is not a string, or `fused` is not a bool.
        ValueError: `max_bytes` is not a non-negative number.
        CacheError: During the run, if `path` holds something else or cannot be created.
        RandomnessError: During the run, if a cached transform is random.
    """

    def before_train_epoch(self, runner: BaseRunner) -> None:
        self._get_or_create_patch().patch_loader(runner.data_loader)

    def before_train_iter(self, runner: BaseRunner) -> None:
        if isinstance(infinite_iterator := runner.data_loader, IterLoader) and not self._patches:
            loader, patch = infinite_iterator._dataloader, self._get_or_create_patch()
            self._warn_if_not_accelerated(runner.logger, loader.dataset)
            patch.patch_loader(loader)
            patch.is_bypassed = True
            self._wrap_running_iterator(infinite_iterator, "iter_loader")
        if (ratio := self._get_recent_ratio()) is not None:
            runner.log_buffer.update({"input_bound": ratio})

    def after_run(self, runner: BaseRunner) -> None:
        self._log_report(runner.logger)

    def _get_or_create_patch(self) -> LoaderPatch:
        if not self._patches:
            self._patches["train"] = LoaderPatch(
                self._prepare_training_dataset, None, is_measured=True, trace=self._trace
            )
        return self._patches["train"]
