"""A source that exceeds a limit is rejected quickly, in a process with a memory limit."""

import os
import struct
import subprocess
import sys
import zlib

import label_exports
import numpy as np
import pytest
from label_exports import make_images, make_via_region, write_file
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")


def write_huge_image(directory):
    label_exports.write_yolo(directory, make_images())
    data = bytearray((path := directory / "images/train/a.jpg").read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def write_huge_declared_size(directory):
    label_exports.write_coco(
        directory,
        make_images(),
        images=[{"id": n, "file_name": "a.jpg", "width": 2**30, "height": 2**30} for n in range(3)],
    )


def write_huge_file(directory):
    label_exports.write_yolo(directory, make_images())
    os.truncate(directory / "labels/train/a.txt", 1 << 32)


def write_many_instances(directory):
    label_exports.write_yolo(directory, make_images())
    write_file(
        directory / "labels/train/a.txt", "".join(f"0 .5 .5 .1 .{index:05}\n" for index in range(60_000))
    )


def write_many_colors(directory):
    label_exports.write_id_png(
        directory,
        [
            label_exports.LabeledImage(
                "a.jpg", pixels := np.random.default_rng(0).integers(0, 255, (300, 300, 3), np.uint8), []
            )
        ],
    )
    Image.fromarray(pixels).save(directory / "PedMasks/a_mask.png")


def write_via_regions(directory, size, regions):
    directory.mkdir()
    Image.new("1", size).save(directory / "a.png")
    write_file(directory / "via.json", {"a": {"filename": "a.png", "regions": regions}})


def write_large_masks(directory):
    write_via_regions(
        directory,
        (4000, 4000),
        [make_via_region("x", name="rect", x=0, y=0, width=4000, height=4000)] * 20_000,
    )


def write_long_polygon(directory):
    zigzag = [-900_000, 900_000] * 5000
    write_via_regions(
        directory, (9, 9), [make_via_region("x", name="polygon", all_points_x=zigzag, all_points_y=zigzag)]
    )


def write_deep_json(directory):
    write_file(directory / "a.json", '{"shapes": [], "flags": ' + "[" * 10**6)


def write_deep_yaml(directory):
    write_file(directory / "data.yaml", "names: " + "[" * 10**4)


def write_expanding_yaml(directory):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    write_file(directory / "data.yaml", "\n".join(["a0: &a0 x", *lines, "names: *a29"]))


def write_expanding_xml(directory):
    entities = "".join(f'<!ENTITY a{n} "{f"&a{n - 1};" * 9}">' for n in range(1, 30))
    write_file(
        directory / "a.xml", f'<!DOCTYPE x [<!ENTITY a0 "xx">{entities}]><annotation>&a29;</annotation>'
    )


@pytest.mark.parametrize(
    ("write_source", "phrase"),
    [
        (write_huge_image, "over 170,000,000 pixels"),
        (write_huge_declared_size, "annotation says"),
        (write_huge_file, "the limit is 1,000,000,000"),
        (write_many_instances, "over 50,000 instances"),
        (write_many_colors, "over 50,000 instances"),
        (write_large_masks, "over 250,000,000 bytes of masks"),
        (write_long_polygon, "longer than 5,000,000"),
        (write_deep_json, "nested too deeply"),
        (write_deep_yaml, "not a YOLO data file"),
        (write_expanding_yaml, "not a YOLO data file"),
        (write_expanding_xml, "not a VOC file"),
    ],
)
def test_a_source_over_a_limit_is_rejected(write_source, phrase, tmp_path):
    write_source(tmp_path / "data")
    command = [
        "sh",
        "-c",
        'ulimit -d 1500000 && exec "$@"',
        "-",
        sys.executable,
        "-m",
        "fastload",
        "build-cache",
    ]
    result = subprocess.run(
        [*command, "data", "-o", "cache"], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert (result.returncode, phrase in result.stderr, "Traceback" in result.stderr) == (1, True, False), (
        result.stderr
    )
