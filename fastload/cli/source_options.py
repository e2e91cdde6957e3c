"""The options of build-cache and inspect that specify how to read a source."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

from fastload.core.errors import BadSamplesError, SourceError

__all__ = ["add_source_options"]

_FORMATS = ["coco", "via", "labelme", "yolo", "voc", "csv", "id-png", "instance-png"]
_OPTIONS = [
    click.option("--format", type=click.Choice(_FORMATS), help="The labels' format.  [default: detected]"),
    click.option("--images", type=click.Path(), help="The image directory.  [default: detected]"),
    click.option(
        "--split", help="The split to read, such as train or val, if SOURCE has several.  [default: train]"
    ),
    click.option(
        "--classes",
        type=click.Path(path_type=Path),
        help="A file with a class name on each line, or a cache. Labels follow that order.",
    ),
    click.option("--class-attribute", help="For VIA, the region attribute that holds the class."),
    click.option(
        "--csv-columns",
        metavar="ROLE=COLUMN,...",
        help="For CSV, the columns with unusual names, as in image=id,class=species.",
    ),
    click.option(
        "--mask-values",
        type=click.Choice(["instances", "classes"]),
        help="For id-png, what each pixel value identifies.",
    ),
    click.option(
        "--keep-crowds",
        is_flag=True,
        help="Keep iscrowd on the RLE masks of COCO files from CVAT, Datumaro and supervision.",
    ),
    click.option(
        "--exif",
        type=click.Choice(["apply", "ignore"]),
        help="Whether the labels refer to the rotated image.  [default: as the labelling tool displayed it]",
    ),
    click.option("--max-size", type=click.IntRange(min=1), help="Downscale images to this longer side."),
]


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to `command`, which receives their values as `options: ReadOptions`."""

    @functools.wraps(command)
    def run_command(classes: Path | None, **kwargs: object) -> None:
        import msgspec

        from fastload.readers.options import ReadOptions
        from fastload.readers.text import escape_control_characters

        values = {name: kwargs.pop(name, None) for name in ReadOptions.__struct_fields__}
        values["classes"] = classes and _read_class_names(classes)
        given_values = {name: value for name, value in values.items() if value is not None}
        try:
            command(options=msgspec.structs.replace(ReadOptions(), **given_values), **kwargs)
        except BadSamplesError:
            raise  # Its messages are already escaped, and are printed on separate lines.
        except SourceError as error:
            raise SourceError(escape_control_characters(" ".join(str(error).splitlines()))) from error

    wrapper: Callable[..., None] = run_command
    for add_option in reversed(_OPTIONS):
        wrapper = add_option(wrapper)
    return wrapper


def _read_class_names(path: Path) -> list[str]:
    from fastload.detection.dataset import open_cache
    from fastload.readers.classes import parse_class_list

    if path.is_dir():
        return open_cache(path).cache_index.manifest.classes
    return parse_class_list(path.read_bytes(), path)
