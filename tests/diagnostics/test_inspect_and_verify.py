import json
import os
import re
import shutil
import subprocess
import sys

import label_exports
import numpy as np
import pytest
from generated_coco import assert_command_fails, run_command
from PIL import Image

from fastload import CachedDataset, DetectionDataset
from fastload.detection.dataset import open_cache

MAIN_WITHOUT_TREE_CHECK = (
    "import fastload.storage.lmdb_store as s, fastload.cli as c; s._MAX_RECORDS_TO_VERIFY = 0; c.main()"
)


def run_inspect(*args):
    return json.loads(run_command("inspect", "--json", *args).stdout)


def test_the_statistics(source):
    summary = run_inspect(source.build())
    counts = [
        summary[key] for key in ("images", "instances", "crowd_instances", "cache_bytes", "gpu_assign_thr")
    ]
    assert counts == [10, 36, 9, (source.cache / "data.mdb").stat().st_size, None]
    assert [(item["from"], item["to"], item["images"]) for item in summary["histogram"]] == [
        (0, 0, 1),
        (1, 1, 0),
        (2, 4, 9),
    ]
    cars = sum(item["category_id"] == 3 for item in source.content["annotations"])
    assert summary["classes"][0] == {"label": 1, "name": "car", "instances": cars}
    table = " ".join(run_command("inspect", source.json_path).output.split())
    assert all(
        phrase in table for phrase in ("36 with masks, 9 of them crowds", "brush", "0.jpg", "needs no gpu")
    )


def test_it_shows_invalid_samples_and_stale_caches(source):
    source.build()
    source.get_image_path(3).write_bytes(b"")
    source.get_image_path(4).unlink()
    summary = run_inspect(source.json_path)
    assert (summary["images"], len(summary["problems"])) == (8, 2)
    assert "The cache is stale" in run_inspect(source.cache)["notes"][0]


def write_crowded_source(directory, counts):
    label_exports.LabeledImage("a.png", np.zeros((9, 9, 3), np.uint8), []).save(directory)
    images = [{"id": n, "file_name": "a.png", "width": 9, "height": 9} for n in range(len(counts))]
    boxes = [
        {"image_id": n, "category_id": 1, "bbox": [1, 1, 2, 2]}
        for n, count in enumerate(counts)
        for _ in range(count)
    ]
    (directory / "faces.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1}]})
    )
    return directory


def test_the_threshold_follows_the_gpu(tmp_path):
    directory = write_crowded_source(tmp_path, [3, 700, 150, 90])
    matches = [run_inspect(directory, "--gpu-memory", size) for size in (8, 16, 80)]
    assert [(item["gpu_assign_thr"], item["images_over_threshold"]) for item in matches] == [
        (100, 2),
        (200, 1),
        (None, 0),
    ]
    assert "gpu_assign_thr=200" in run_command("inspect", directory).output


def test_wider_face(real_data, tmp_path):
    summary = run_inspect(
        write_crowded_source(tmp_path, json.loads((real_data / "widerface_box_counts.json").read_text()))
    )
    assert (summary["images"], summary["instances_per_image"]["median"]) == (12_880, 3)
    assert summary["most_crowded"][0] == {
        "file_name": "a.png",
        "instances": 1968,
        "matching_bytes": 37 * 1968 * 268_569,
    }


def test_the_preview_shows_masks_and_treats_names_as_text(tmp_path):
    labeled_image = label_exports.LabeledImage(
        "$\\x$.png", np.zeros((60, 90, 3), np.uint8), [("$\\frac$ 猫", [5, 5, 80, 5, 80, 50, 5, 50])]
    )
    label_exports.write_labelme(tmp_path / "data", [labeled_image])
    assert run_command("inspect", tmp_path / "data", "--preview", tmp_path / "out.png").exit_code == 0
    preview = np.asarray(Image.open(tmp_path / "out.png").convert("RGB")).astype(int)
    assert (np.abs(preview - np.divide((31, 119, 180), 2)).max(2) < 3).mean() > 0.3


@pytest.mark.parametrize("command", ["inspect", "build-cache"])
@pytest.mark.parametrize(("encoding", "expected"), [("utf-8", "猫".encode()), ("cp1252", rb"\u732b")])
def test_names_are_printed_as_text_in_any_encoding(command, encoding, expected, tmp_path):
    files = {
        "classes.txt": "\x1b]0;title\x07猫",
        "a\x1b.jpg": None,
        "a\x1b.txt": "0 .5 .5 .2 .2",
        "b\x1b.jpg": "",
    }
    label_exports.write_tree(tmp_path / "data", files)
    options = ["-o", "cache", "--skip-bad"] if command == "build-cache" else []
    output = subprocess.check_output(
        [sys.executable, "-m", "fastload", command, "data", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": encoding},
    )
    assert (rb"\x1b]0;title\x07" + expected in output, rb"b\x1b.jpg" in output, b"\x1b" in output) == (
        True,
        True,
        False,
    )


def test_verify_passes_with_and_without_the_source(source):
    assert (
        "10 samples are intact, and the source is unchanged" in run_command("verify", source.build()).output
    )
    os.utime(source.json_path)
    assert run_command("verify", source.cache).exit_code == 0
    shutil.rmtree(source.directory)
    assert "its images are absent" in run_command("verify", source.cache).output


def test_verify_names_every_sample_with_an_error(source):
    data = (file := source.build() / "data.mdb").read_bytes()
    pixels = DetectionDataset(source.cache)[5].image[:, :, 0].tobytes()[:64]
    for original in (pixels, source.get_image_path(1).read_bytes()[-64:]):
        data = data.replace(original, original[::-1])
    file.write_bytes(data)
    Image.new("RGB", (9, 9)).save(source.get_image_path(7))
    source.content["annotations"][0]["bbox"][0] += 1
    source.content["images"].append(source.content["images"][3] | {"id": 5})
    source.save()
    result = run_command("verify", source.cache)
    assert result.exit_code == 1
    lines = result.stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[2:]] == [f"sample {n} ({n}.jpg)" for n in (0, 1, 5, 7)]
    assert ("instances.json has changed" in lines[0], lines[1]) == (True, "3.jpg is not in the cache")
    assert all(
        word in line for word, line in zip(("labels", "image file", "pixels"), lines[2:], strict=False)
    )


def test_verify_survives_a_wrong_length_in_a_large_tree(source):
    data = bytearray((file := source.build() / "data.mdb").read_bytes())
    key = open_cache(source.cache).cache_index.get_keys(4).pixels
    for matches in re.finditer(re.escape(key), bytes(data)):
        data[matches.start() - 6 : matches.start() - 4] = (
            b"\xff\x7f"  # The upper half of the record's length.
        )
    file.write_bytes(data)
    result = subprocess.run(
        [sys.executable, "-c", MAIN_WITHOUT_TREE_CHECK, "verify", source.cache],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "is corrupt" in result.stdout + result.stderr) == (1, True)


def test_verify_rejects_a_truncated_cache_and_other_directories(source):
    os.truncate(source.build() / "data.mdb", 50_000)
    assert_command_fails(run_command("verify", source.cache), "truncated")
    assert_command_fails(run_command("verify", source.directory), "not a fastload cache")


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_verify_checks_a_cached_datasets_records(is_corrupt, tmp_path):
    class Payloads:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return b"payload %d" % index * 999

    list(CachedDataset(Payloads(), tmp_path))
    (file,) = tmp_path.glob("*/data.mdb")
    file.write_bytes(file.read_bytes().replace(b"payload 3", b"payload 9" if is_corrupt else b"payload 3"))
    result = run_command("verify", tmp_path)
    assert (result.exit_code, "5 records are intact" in result.output) == (is_corrupt, not is_corrupt)
    assert_command_fails(run_command("inspect", tmp_path), "fastload verify")
