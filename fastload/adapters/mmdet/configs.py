"""Building the datasets of a config file, for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastload.adapters.mmdet.framework import IS_VERSION_2, Config, build_dataset
from fastload.core.errors import FastloadError, SourceError

__all__ = ["ConfigFile"]

_CACHE_SETTING_NAMES = ("max_bytes", "deterministic")


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._datasets: dict[str, Any]
        with _convert_errors(f"{path} cannot be read"):
            self._config = config = Config.fromfile(str(path))
            if not IS_VERSION_2:
                from mmengine.registry import init_default_scope

                init_default_scope(config.get("default_scope") or "mmdet")
        if IS_VERSION_2:
            data = config.get("data") or {}
            self._datasets = {split: data.get(split) for split in ("train", "val")}
            self.loader_settings = {
                "batch_size": data.get("samples_per_gpu"),
                "num_workers": data.get("workers_per_gpu"),
            }
        else:
            loaders = {split: config.get(f"{split}_dataloader") or {} for split in ("train", "val")}
            self._datasets = {split: loader.get("dataset") for split, loader in loaders.items()}
            self.loader_settings = loaders["train"]
        self.splits = [split for split, dataset in self._datasets.items() if dataset]
        if not self.splits:
            raise SourceError(
                f"{path} is not an mmdet config with a training or validation dataset; "
                f"for a function in it that returns a dataset, give {path}:function"
            )

    def build_dataset(self, split: str) -> Any:
        """Build the dataset of `split` without any `FastloadDataset` around it."""
        config = self._datasets[split]
        if _has_type(config, "FastloadDataset"):
            wrapper_keys = ("type", "dataset", "path", "fused", *_CACHE_SETTING_NAMES)
            overrides = {key: value for key, value in config.items() if key not in wrapper_keys}
            config = {**config["dataset"], **overrides} if overrides else config["dataset"]
        with _convert_errors(f"{self._path} has a {split} dataset that cannot be built"):
            defaults = {"test_mode": True} if IS_VERSION_2 and split == "val" else None
            dataset = build_dataset(config, default_args=defaults)
            len(dataset)  # This initializes a lazy dataset, and raises its errors.
        return dataset

    def get_settings(self, split: str) -> dict[str, Any]:
        """Return the cache settings that the config passes to its `FastloadDataset` or `FastloadHook`."""
        hooks = [
            *(self._config.get("default_hooks") or {}).values(),
            *(self._config.get("custom_hooks") or ()),
        ]
        sections = [
            section
            for section in (self._datasets[split], *hooks)
            if _has_type(section, "FastloadDataset", "FastloadHook")
        ]
        return {key: sections[0][key] for key in _CACHE_SETTING_NAMES if sections and key in sections[0]}


@contextmanager
def _convert_errors(message: str) -> Iterator[None]:
    """Convert the framework's errors into a one-line SourceError that starts with `message`."""
    try:
        yield
    except FastloadError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise SourceError(f"{message} ({cause})") from error


def _has_type(config: object, *type_names: str) -> bool:
    config_type = config.get("type") if isinstance(config, dict) else None
    return str(getattr(config_type, "__name__", config_type)).rpartition(".")[2] in type_names
