"""Resolves the paths in annotation files, which were usually written on another machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from fastload.core.errors import SourceError
from fastload.readers.splits import find_split_name, get_source_split, match_splits
from fastload.system.directory_listing import IMAGE_FILES, IMAGE_SUFFIXES, SUBDIRECTORIES, list_directory

__all__ = [
    "ImageFinder",
    "find_child",
    "find_image_directory",
    "get_relative_prefix",
    "normalize_name",
    "relocate_path",
    "strip_suffix",
]

_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "imgs", "img")
_MAX_NAMES_TO_PROBE = 16


def normalize_name(name: str) -> str:
    """Return a key that ignores case, as Windows and macOS do, and macOS's decomposed accents."""
    return unicodedata.normalize("NFC", name).casefold()


def strip_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def get_relative_prefix(directory: Path, base: Path) -> str:
    """Return `directory` relative to `base` with a trailing separator, or "" if they are the same."""
    relative_path = os.path.relpath(directory, base)
    return "" if relative_path == os.curdir else os.path.join(relative_path, "")


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the first of the lower-case `names` that exists in `directory`, in any case."""
    if not directory.is_dir():
        return None
    children = {normalize_name(name): name for name in sorted(os.listdir(directory), reverse=True)}
    return next((directory / children[name] for name in names if name in children), None)


def relocate_path(base: Path, declared_path: str) -> Path | None:
    """Return `declared_path` if it exists relative to `base`, and otherwise its longest suffix that does.

    The suffix keeps the last component that names a split, so `valid/images` never resolves to `images`.
    """
    declared_path = declared_path.replace("\\", "/")
    parts = [part for part in declared_path.split("/") if part not in ("", ".")]
    max_start = max(
        (index for index, part in enumerate(parts) if find_split_name(part)), default=len(parts) - 1
    )
    candidates = [base / declared_path, *(base.joinpath(*parts[start:]) for start in range(max_start + 1))]
    if parts[:1] == [".."]:
        candidates.insert(0, base.joinpath(*parts[1:]))  # Roboflow writes ../train for ./train.
    return next(filter(os.path.exists, candidates), None)


class ImageFinder:
    """Finds image files below `directory`. All results are paths relative to it."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._prefix = directory, os.path.join(directory, "")
        self._parents: dict[str, str | None] = {}
        self._indexes: dict[str, dict[str, list[str]]] = {}
        self._declared_names: dict[str, str] = {}

    def find_file(self, name: str) -> str | None:
        """Return the file for `name`, whose leading directories, case and URL quoting may differ."""
        declared_name = name.replace("\\", "/")
        path: str | None = declared_name
        if not os.path.isfile(os.path.join(self._prefix, declared_name)):
            parent, base_name = os.path.split(declared_name)
            path = self._look_up(parent, normalize_name(base_name))
            path = path or self._look_up(parent, normalize_name(unquote(base_name)))
        if path and self._declared_names.setdefault(path, declared_name) != declared_name:
            raise SourceError(f"{name} and {self._declared_names[path]} would both be {self._prefix}{path}")
        return path

    def find_stem(self, stem: str) -> str | None:
        """Return the image whose path is `stem` with any image suffix."""
        parent, base_name = os.path.split(stem)
        return self._look_up(parent, f"{normalize_name(base_name)}/")

    def _resolve_parent(self, declared_parent: str) -> str | None:
        """Return the longest suffix that is a directory, or None if that directory is of another split."""
        if os.path.isdir(os.path.join(self._prefix, declared_parent)):
            return declared_parent
        parts = [part for part in declared_parent.split("/") if part]
        start = 0
        while start < len(parts) and not os.path.isdir(os.path.join(self._prefix, *parts[start:])):
            start += 1
        parent = "/".join(parts[start:])
        declared_split = _find_last_split(parts[-2:])
        actual_split = _find_last_split((self.directory / parent).absolute().parts[-1:])
        is_other_split = declared_split and actual_split and declared_split != actual_split
        # A script that divides a dataset often leaves the old directory in the annotations. The old path is
        # therefore wrong only if the declared split exists too.
        if is_other_split and (self.directory / parent).absolute().with_name(declared_split or "").is_dir():
            return None
        return parent

    def _look_up(self, declared_parent: str, key: str) -> str | None:
        if declared_parent not in self._parents:
            self._parents[declared_parent] = self._resolve_parent(declared_parent)
        if (parent := self._parents[declared_parent]) is None:
            return None
        if parent not in self._indexes:
            index = self._indexes[parent] = defaultdict(list)
            for name in list_directory(os.path.join(self._prefix, parent), IMAGE_FILES):
                index[normalize_name(name)].append(name)
                index[f"{normalize_name(strip_suffix(name))}/"].append(name)
        names = self._indexes[parent].get(key, [])
        if len(names) > 1:  # A camera's raw file often has the same stem as its JPEG.
            names = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)] or names
        if len(names) > 1:
            raise SourceError(f"{self.directory / parent} has both {names[0]} and {names[1]}; remove one")
        return os.path.join(parent, names[0]) if names else None


def _find_last_split(components: Sequence[str]) -> str | None:
    return next((name for name in reversed(components) if find_split_name(name)), None)


def find_image_directory(
    source: Path, names: Sequence[str], given_directory: str | None, split: str | None = None
) -> Path:
    """Return the directory that contains the images `names`, which the annotation file `source` lists.

    With `given_directory`, the result is that directory or its subdirectory for `split`.
    The default for `split` is the one that `source` is named after.
    """
    parent, split = source.absolute().parent, split or get_source_split(source)
    if given_directory:
        base = Path(given_directory)
        directory = _choose_directory(source, names, [base])
        return (
            directory
            or _choose_directory(source, names, _list_split_directories(base, source, split))
            or base
        )
    candidates = [parent]
    for base in (parent, parent.parent):
        split_directories = _list_split_directories(base, source, split)
        candidates += split_directories
        for root in (base, *split_directories):
            if images := find_child(root, *_IMAGE_DIRECTORY_NAMES):
                candidates += [images, *_list_split_directories(images, source, split)]
    # FiftyOne uses data/, and LVIS's paths are relative to the root of the COCO dataset.
    candidate_lists = [candidates, [parent / "data"], [parent.parent], [parent.parent / "coco"]]
    for is_exact, directories in product((True, False), candidate_lists):
        if directory := _choose_directory(source, names, directories, is_exact):
            return directory
    raise SourceError(f"{source}: {names[0]} is missing; give the image directory with --images")


def _list_split_directories(base: Path, source: Path, split: str | None) -> list[Path]:
    directories = [base / source.stem.rpartition("_")[2]]
    if split:
        with suppress(PermissionError):
            splits = {name: find_split_name(name) or name for name in list_directory(base, SUBDIRECTORIES)}
            matches = match_splits(split, set(splits.values()))
            directories += [base / name for name in splits if splits[name] in matches]
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def _choose_directory(
    source: Path, names: Sequence[str], candidates: Sequence[Path], is_exact: bool = False
) -> Path | None:
    """Return the only candidate that has one of the first `names`. With `is_exact`, paths must be equal."""
    finders = [ImageFinder(directory) for directory in candidates]
    for name in names[:_MAX_NAMES_TO_PROBE]:
        directories: dict[str, Path] = {}
        for finder in finders:
            if is_exact and not os.path.isfile(finder.directory / name.replace("\\", "/")):
                continue
            if path := finder.find_file(name) or finder.find_stem(name):
                directories.setdefault(os.path.realpath(finder.directory / path), finder.directory)
        if len(directories) > 1:
            first, second, *_ = directories.values()
            raise SourceError(f"{source}: {name} is in both {first} and {second}; choose one with --images")
        if directories:
            return next(iter(directories.values()))
    return None
