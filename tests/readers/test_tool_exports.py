"""Files that Datumaro, supervision and LabelMe really write.

FASTLOAD_EXPORTERS_PYTHON must name an interpreter that has those three packages.
"""

import os
import subprocess
from pathlib import Path

import pytest
from label_exports import list_objects, list_stems

from fastload.readers.formats import open_source
from fastload.readers.options import ReadOptions

OBJECTS = [("car", [10, 10, 30, 30]), ("road", [50, 20, 90, 50])]


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    if not (python := os.environ.get("FASTLOAD_EXPORTERS_PYTHON")):
        pytest.skip("FASTLOAD_EXPORTERS_PYTHON is not set")
    directory = tmp_path_factory.mktemp("exports")
    subprocess.run([python, Path(__file__).with_name("write_tool_exports.py"), directory], check=True)
    return directory


@pytest.mark.parametrize(
    ("name", "areas"),
    [
        ("datumaro-coco-masks", [400, 1200]),
        ("datumaro-coco-rotated", [400, 1200]),
        ("datumaro-yolo", None),
        ("datumaro-ultralytics", None),
        ("datumaro-voc-boxes", None),
        ("datumaro-voc-rotated", [400, 1200]),
        ("datumaro-voc-mixed", [0, 1200]),
        ("datumaro-voc-masks", [400, 1200]),
    ],
)
@pytest.mark.parametrize(("split", "stems"), [(None, ["a", "b"]), ("val", ["v"])])
def test_datumaro(name, areas, split, stems, export_directory):
    reader = open_source(export_directory / name, ReadOptions(split=split))
    assert (sorted(list_stems(reader)), reader.problems, reader.label_map.classes) == (
        stems,
        [],
        ["car", "road"],
    )
    for index, sample in enumerate(reader):
        assert list_objects(reader, index) == OBJECTS
        assert (sample.masks and sample.masks.areas().tolist(), sample.iscrowd.any()) == (areas, False)


@pytest.mark.parametrize(
    "name", ["supervision-voc", "supervision-yolo", "supervision-coco", "labelme-json", "labelme-voc"]
)
def test_supervision_and_labelme(name, export_directory):
    reader = open_source(export_directory / name)
    assert (len(reader), reader.problems) == (2 if name == "labelme-json" else 1, [])
    tolerance = int("supervision" in name)  # Its polygons pass through the centers of the border pixels.
    assert sorted(list_objects(reader)) == [
        (name, pytest.approx(box, abs=tolerance)) for name, box in OBJECTS
    ]
    assert sorted(reader[0].masks.areas()) == pytest.approx([400, 1200], rel=0.1 * tolerance)
    assert not reader[0].iscrowd.any()


def test_supervision_flags_a_mask_with_a_hole_as_a_crowd(export_directory):
    reader = open_source(export_directory / "supervision-coco", ReadOptions(keep_crowds=True))
    assert reader[0].iscrowd.tolist() == [False, True]
