"""Finds and parses the files that describe a YOLO dataset: YAML, Darknet's .data file and class lists."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from fastload.core.errors import SourceError
from fastload.readers.limits import MAX_KEYPOINTS
from fastload.readers.paths import find_child
from fastload.readers.text import read_first_line
from fastload.system.directory_listing import ALL_IMAGE_SUFFIXES, list_directory

__all__ = [
    "LABEL_ROW",
    "STANDARD_YAML_NAMES",
    "YAML_SUFFIXES",
    "YoloConfig",
    "find_class_file",
    "find_yaml_files",
    "is_image_list",
    "is_label_file",
    "parse_darknet_config",
    "parse_yaml_config",
]

YAML_SUFFIXES = (".yaml", ".yml")
STANDARD_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
LABEL_ROW = re.compile(r"\d[\d.]*(\s+[-+.,\deE]+){4,}")
_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_YAML_SETTING_KEYS = ("names", "nc", "path", "kpt_shape", "flip_idx", "kpt_names", "download", "channels")
_DARKNET_SETTING_KEYS = ("classes", "names", "backup", "results", "eval", "map", "labels", "top")
_YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
_CLASS_KEY = re.compile(rb"(^|\xbf)(names|nc)\s*:", re.MULTILINE)
_MAX_CLASS_COUNT = 100_000


class YoloConfig(msgspec.Struct):
    names: list[str] | dict[int, str] | None = None
    class_count: Annotated[int, msgspec.Meta(ge=1, le=_MAX_CLASS_COUNT)] | None = msgspec.field(
        default=None, name="nc"
    )
    root: str = msgspec.field(default="", name="path")
    keypoint_shape: (
        tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINTS)], Annotated[int, msgspec.Meta(ge=2, le=3)]]
        | None
    ) = msgspec.field(default=None, name="kpt_shape")
    flip_indices: list[int] | None = msgspec.field(default=None, name="flip_idx")
    keypoint_names: dict[str, list[str]] = msgspec.field(default_factory=dict, name="kpt_names")
    class_file: str | None = None
    """The path of the class list, which Darknet has instead of `names`."""
    splits: dict[str, list[str]] = {}
    """The directories or image lists of each key that may be a split."""


def find_yaml_files(directory: Path) -> list[Path]:
    """Return the file with a standard name, or else all YAML files that declare a dataset's classes."""
    if standard_file := find_child(directory, *STANDARD_YAML_NAMES):
        return [standard_file]
    paths = [directory / name for suffix in YAML_SUFFIXES for name in list_directory(directory, suffix)]
    # A model's configuration has `nc` too.
    return [
        path for path in paths if _CLASS_KEY.search(data := path.read_bytes()) and b"backbone:" not in data
    ]


def find_class_file(directory: Path) -> Path | None:
    """Return the class list in `directory` or in its labels/ subdirectory."""
    for candidate in (directory, directory / "labels"):
        names = list_directory(candidate, ".names")
        if path := find_child(candidate, *_CLASS_FILE_NAMES) or (
            candidate / names[0] if len(names) == 1 else None
        ):
            return path
    return None


def is_image_list(path: Path) -> bool:
    return read_first_line(path).lower().endswith(ALL_IMAGE_SUFFIXES)


def is_label_file(path: Path) -> bool:
    return LABEL_ROW.fullmatch(read_first_line(path)) is not None


def parse_yaml_config(text: str, path: Path) -> YoloConfig:
    import yaml  # Importing it here lets commands on other formats start sooner.

    try:
        # BaseLoader returns every scalar as text, so that classes named "no" or "007" keep their names.
        content = msgspec.convert(yaml.load(text, yaml.BaseLoader), dict[str, object])
        content = {key: value for key, value in content.items() if value not in _YAML_NULLS and value != []}
        settings = {key: content.pop(key) for key in _YAML_SETTING_KEYS if key in content}
        config = msgspec.convert(settings, YoloConfig, strict=False, str_keys=True)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise SourceError(f"{path} is not a YOLO data file: {error}") from error
    for key, value in content.items():
        paths = value if isinstance(value, list) else [value]
        if all(isinstance(item, str) for item in paths):
            config.splits[key] = [str(item).replace("\\", "/") for item in paths]
    return config


def parse_darknet_config(text: str) -> YoloConfig:
    """Parse the `key = value` lines of a .data file."""
    pairs = (line.partition("=") for line in text.replace("\\", "/").splitlines() if not line.startswith("#"))
    values = {key.strip(): value.strip() for key, _, value in pairs if value.strip()}
    splits = {key: [value] for key, value in values.items() if key not in _DARKNET_SETTING_KEYS}
    return YoloConfig(class_file=values.get("names"), splits=splits)
