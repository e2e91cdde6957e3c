"""Interprets semantic class maps, whose pixel values are classes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from fastload.core.errors import SourceError
from fastload.readers.classes import DEFAULT_CLASS, RESERVED_CLASS_NAMES, parse_class_list
from fastload.readers.id_images import (
    VOC_PALETTE,
    VOID_ID,
    IdImage,
    read_id_image,
    split_components,
    split_ids,
)
from fastload.readers.shapes import Instance
from fastload.readers.text import read_first_line

__all__ = [
    "CLASS_TABLE_FILES",
    "ClassTable",
    "build_class_table",
    "is_datumaro_labelmap",
    "parse_class_table",
]

CLASS_TABLE_FILES = ("labelmap.txt", "class_names.txt", "classes.txt", "labels.txt")
_BACKGROUND_NAMES = (*RESERVED_CLASS_NAMES, "background", "bg", "unlabeled", "unlabelled", "void")
_LABELMAP_LINE = re.compile(r"(?P<name>.+):(?:(?P<r>\d{1,3}),(?P<g>\d{1,3}),(?P<b>\d{1,3}))?:[^:]*:[^:]*")
_GRAY_COLOR_STEP = 0x010101


class ClassTable(msgspec.Struct):
    """The class of each pixel value. A name is None for the background and for void."""

    names_by_index: dict[int, str | None]
    names_by_color: dict[int, str | None]

    def list_names(self) -> list[str]:
        names = (*self.names_by_index.values(), *self.names_by_color.values())
        return list(dict.fromkeys(filter(None, names)))

    def get_name(self, value: int, class_map: IdImage, path: Path) -> str | None:
        names = self.names_by_color if class_map.mode == "RGB" else self.names_by_index
        if value not in names:
            description = f"the color #{value:06x}" if class_map.mode == "RGB" else f"the value {value}"
            raise SourceError(f"{path} has {description}, which is not among the classes {self.list_names()}")
        return names[value]

    def build_instances(self, class_map: IdImage, path: Path) -> Iterator[Instance]:
        """Yield one instance for each connected region of each class."""
        for value, extract_mask in split_ids(class_map.ids, path).items():
            if name := self.get_name(value, class_map, path):
                for extract_component in split_components(extract_mask(), path):
                    yield Instance(name, None, extract_component)


def is_datumaro_labelmap(path: Path) -> bool:
    """TensorFlow Lite projects have a file of the same name, with only a class name on each line."""
    return _LABELMAP_LINE.fullmatch(read_first_line(path)) is not None


def parse_class_table(data: bytes, path: Path, class_map_paths: Iterable[Path]) -> ClassTable:
    """Parse Datumaro's `name:r,g,b:parts:actions` lines, or a list of names in the order of their values."""
    lines = [line for line in parse_class_list(data, path) if not line.startswith("#")]
    matches = [match for line in lines if (match := _LABELMAP_LINE.fullmatch(line))]
    if len(matches) < len(lines):
        return build_class_table(lines, class_map_paths)
    table = _build_indexed_table([match["name"] for match in matches])
    if colored_matches := [match for match in matches if match["r"]]:
        table.names_by_color = {0: None} | {
            int(match["r"]) << 16 | int(match["g"]) << 8 | int(match["b"]): _get_object_name(match["name"])
            for match in colored_matches
        }
    return table


def build_class_table(names: Sequence[str] | None, class_map_paths: Iterable[Path]) -> ClassTable:
    """Return the table in which value k is line k of `names`, counted from the background's line.

    Without a background line, the class maps are scanned to confirm that the first name has the value 1.
    Without `names`, they are scanned for their values, and each class is named after its value.
    """
    names = None if names is None else [name for name in names if name != "__ignore__"]
    if names and _get_object_name(names[0]) is None:
        table = _build_indexed_table(names)
        # With one class, 255 is the foreground of a binary mask unless the value 1 is in use.
        if len(names) != 2 or _scan_values(class_map_paths)[0] != {VOID_ID}:
            return table
        return ClassTable({0: None, VOID_ID: names[1]}, table.names_by_color)
    indices, colors = _scan_values(class_map_paths)
    if len(indices | colors) == 1 and (names is None or len(names) == 1):
        name = names[0] if names else DEFAULT_CLASS
        return ClassTable({0: None} | dict.fromkeys(indices, name), {0: None} | dict.fromkeys(colors, name))
    if names is None:
        return ClassTable(
            {0: None, VOID_ID: None} | {index: f"class_{index}" for index in sorted(indices - {VOID_ID})},
            {0: None} | {color: f"color_{color:06x}" for color in sorted(colors)},
        )
    table = _build_indexed_table(["background", *names])
    used_names = {table.names_by_index.get(index) for index in indices}
    used_names |= {table.names_by_color.get(color) for color in colors}
    if (indices or colors) and names[-1] not in used_names:
        raise SourceError(
            f"the class list does not show whether {names[0]!r} is the mask value 0 or 1; make its first "
            "line _background_, so that each following line is the next value from 1"
        )
    return table


def _get_object_name(name: str) -> str | None:
    return None if name.casefold() in _BACKGROUND_NAMES else name


def _build_indexed_table(names: Sequence[str]) -> ClassTable:
    """Colors are those of VOC's palette, or gray levels that were saved as RGB."""
    names_by_index = {VOID_ID: None} | dict(enumerate(map(_get_object_name, names))) | {0: None}
    byte_names = {index: name for index, name in names_by_index.items() if index < len(VOC_PALETTE)}
    names_by_color = {index * _GRAY_COLOR_STEP: name for index, name in byte_names.items()}
    return ClassTable(
        names_by_index, names_by_color | {VOC_PALETTE[index]: name for index, name in byte_names.items()}
    )


def _scan_values(paths: Iterable[Path]) -> tuple[set[int], set[int]]:
    """Return the nonzero values of the single-channel maps, and those of the color maps."""
    indices, colors = set[int](), set[int]()
    for path in paths:
        with suppress(SourceError, OSError):  # The build reports invalid files as invalid samples.
            class_map = read_id_image(path, path, None)
            (colors if class_map.mode == "RGB" else indices).update(map(int, np.unique(class_map.ids)))
    return indices - {0}, colors - {0}
