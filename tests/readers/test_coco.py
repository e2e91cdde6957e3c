"""The files that the COCO reader accepts, and its errors for the others."""

import json

import msgspec
import numpy as np
import pytest
from generated_coco import (
    assert_command_fails,
    assert_matches_source,
    encode_run_lengths,
    make_random_masks,
    rasterize_reference_mask,
    snapshot_batch,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from fastload import DetectionDataset, InstanceMasks, SourceError
from fastload.detection.building.build import build_cache
from fastload.readers.coco import CocoReader
from fastload.readers.coco_masks import rasterize_segmentation
from fastload.readers.images import decode_image

SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))
POINTS = st.lists(st.tuples(st.floats(-20, 90), st.floats(-20, 90)), min_size=3, max_size=9)


def rasterize_to_array(shape, size):
    return InstanceMasks.from_patches(
        [rasterize_segmentation(msgspec.Raw(json.dumps(shape)), size)], size
    ).to_numpy()[0]


def snapshot_samples(source):
    return [snapshot_batch(vars(sample)) for sample in DetectionDataset(source.build())]


@given(st.lists(POINTS, min_size=1, max_size=3), SIZES)
def test_polygons_equal_pycocotools(parts, size):
    shape = [np.ravel(points).tolist() for points in parts]
    assert np.array_equal(rasterize_to_array(shape, size), rasterize_reference_mask(shape, size))


@given(st.integers(0, 999), SIZES, st.booleans())
def test_both_kinds_of_rle_round_trip(seed, size, invert):
    mask = make_random_masks(np.random.default_rng(seed), 1, *size)[0] ^ np.uint8(invert)
    for counts in (encode_run_lengths(mask), coco_mask.encode(np.asfortranarray(mask))["counts"].decode()):
        assert np.array_equal(rasterize_to_array({"size": size, "counts": counts}, size), mask)


def test_polygon_parts_without_area_are_ignored_in_any_order():
    triangle, line = [1, 1, 8, 1, 8, 8], [1, 1, 5, 5]
    areas = [
        rasterize_to_array(shape, (10, 10)).sum()
        for shape in ([line, triangle], [triangle, line], [line], [])
    ]
    assert areas == [21, 21, 0, 0]


@pytest.mark.parametrize("decoded", ["all", "none"])
def test_samples_equal_pillow_and_pycocotools(source, decoded):
    dataset = DetectionDataset(source.build(decoded=decoded))
    assert_matches_source(dataset, source.json_path, source.directory / "images")
    assert dataset.classes == ["car", "dog", "brush"]
    assert dataset.label_to_category_id == {1: 3, 2: 18, 3: 90}


def test_the_reader_is_a_dataset_too(source):
    assert_matches_source(CocoReader(source.json_path), source.json_path, source.directory / "images")


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("coco/instances.json", "coco/images"),
        ("cvat/annotations/instances_default.json", "cvat/images"),
        ("roboflow/valid/_annotations.coco.json", "roboflow/valid"),
    ],
)
def test_real_files_equal_pillow_and_pycocotools(real_data, tmp_path, file, images):
    build_cache(real_data / file, tmp_path)
    assert_matches_source(DetectionDataset(tmp_path), real_data / file, real_data / images)


def test_real_image_files_equal_pillow(real_data):
    compared = 0
    for path in sorted((real_data / "image_files").glob("*/*.*")):
        if path.suffix in Image.registered_extensions() and not (image := Image.open(path)).mode.startswith(
            "I"
        ):
            planes = decode_image(path.read_bytes(), path.name)
            assert np.array_equal(planes.transpose(1, 2, 0), image.convert("RGBA").convert("RGB")), path
            compared += 1
    assert compared > 50


def test_sixteen_bit_images_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert decode_image((tmp_path / "deep.png").read_bytes(), "deep").tolist() == [[[0, 1, 128, 255]]] * 3


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_thirty_two_bit_images_are_rejected(tmp_path, dtype):
    Image.fromarray(np.array([[0, 200]], dtype)).save(tmp_path / "deep.tif")
    with pytest.raises(SourceError, match="32-bit"):
        decode_image((tmp_path / "deep.tif").read_bytes(), "deep")


def test_postscript_is_never_interpreted():
    with pytest.raises(SourceError, match="not an image in a known format"):
        decode_image(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "program.jpg")


@pytest.mark.parametrize(
    "empty_fields", [{}, {"segmentation": []}, {"segmentation": [[]]}, {"segmentation": None}]
)
def test_box_only_files_have_no_masks(source, empty_fields):
    for annotation in source.content["annotations"]:
        del annotation["segmentation"]
        annotation.update(empty_fields)
    source.save()
    sample = DetectionDataset(source.build())[0]
    assert sample.masks is None
    assert sample.boxes.shape == (4, 4)


def test_an_instance_with_only_a_box_is_kept_and_reported(source):
    source.content["annotations"][0]["segmentation"] = []
    source.save()
    assert "1 instances have only a box" in source.run().stdout
    assert DetectionDataset(source.cache)[0].masks.any().tolist() == [False, True, True, True]


def test_other_spellings_give_the_same_samples(source):
    clean = snapshot_samples(source)
    del source.content["images"][0]["height"], source.content["annotations"][0]["bbox"]
    source.content["images"][1]["width"] *= 1.0
    source.content["annotations"][3]["iscrowd"] = True
    source.content["annotations"][2]["iscrowd"] = 0.0
    del source.content["annotations"][1]["iscrowd"]
    source.json_path.write_text(json.dumps(source.content, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert snapshot_samples(source) == clean


def test_string_ids_and_windows_paths(source):
    for image in source.content["images"]:
        image.update(id=str(image["id"]), file_name="images\\" + image["file_name"])
    for annotation in source.content["annotations"]:
        annotation.update(image_id=str(annotation["image_id"]), category_id=str(annotation["category_id"]))
    for category in source.content["categories"]:
        category["id"] = str(category["id"])
    source.save()
    dataset = DetectionDataset(source.build())
    assert dataset.label_to_category_id == {1: "3", 2: "18", 3: "90"}
    assert (dataset[1].image_id, len(dataset[1].labels)) == ("993", 4)


def test_images_are_found_in_cocos_own_layout_but_never_guessed(source):
    annotations = source.directory / "annotations"
    annotations.mkdir()
    source.json_path = source.json_path.rename(annotations / "instances_val2017.json")
    (source.directory / "images").rename(source.directory / "val2017")
    assert source.run().exit_code == 0
    (annotations / "0.jpg").write_bytes(b"another")
    assert_command_fails(source.run(), "is in both", "--images")
    assert source.run("--images", source.directory / "val2017").exit_code == 0


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (b'{"images": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"info": NaN}', "NaN"),
        (b'{"images": [{"id": 1, "file_name": "0.jpg", "height": -4}]}', "height"),
        (b"[]", "not a COCO file"),
        (b'{"images": [{"id": 1}], "categories": []}', "file_name"),
        (b'{"images": [], "categories": []}', "no images"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b'{"info":' + b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_invalid_files(source, text, phrase):
    source.json_path.write_bytes(text)
    assert_command_fails(source.run(), source.json_path, phrase)
    assert not source.cache.exists()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"image_id": 5}, "not listed in `images`"),
        ({"category_id": 4}, "category 4"),
        ({"bbox": [1, 2, -3, 4]}, "has bbox"),
        ({"bbox": [1, 2, 3]}, "has bbox"),
        ({"bbox": [], "segmentation": []}, "neither"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "beyond"),
        ({"segmentation": "none"}, "bad segmentation"),
        ({"segmentation": {"size": [5, 5], "counts": [25]}}, "has size [5, 5]"),
        ({"counts": [3, 4]}, "do not add up"),
        ({"counts": []}, "do not add up"),
        ({"counts": [10**30]}, "bad segmentation"),
        ({"counts": "b'12'"}, "malformed"),
    ],
)
def test_invalid_annotations(source, change, phrase):
    annotation = source.content["annotations"][2]
    (annotation["segmentation"] if "counts" in change else annotation).update(change)
    source.save()
    assert_command_fails(source.run(), source.json_path, "annotation 3", phrase)


@pytest.mark.parametrize("list_name", ["images", "categories"])
def test_repeated_ids(source, list_name):
    source.content[list_name].append(source.content[list_name][0])
    source.save()
    assert_command_fails(source.run(), f"two {list_name} have the id")


def test_a_missing_source_or_image(source):
    source.get_image_path(4).unlink()
    assert_command_fails(source.run(), source.get_image_path(4), "missing")
    source.json_path.unlink()
    assert_command_fails(source.run(), source.json_path, "No such file")


@pytest.mark.parametrize("decoded", ["all", "none"])
@pytest.mark.parametrize(("kept", "phrase"), [(0.6, "truncated"), (0, "not an image")])
def test_a_truncated_image(source, decoded, kept, phrase):
    data = source.get_image_path(4).read_bytes()
    source.get_image_path(4).write_bytes(data[: int(len(data) * kept)])
    assert_command_fails(source.run("--decoded", decoded), source.get_image_path(4), phrase)


def test_a_size_that_disagrees_is_caught_even_for_an_image_already_cached(source):
    source.build()
    entry = source.content["images"][2]
    entry["width"] += 1
    source.save()
    assert_command_fails(
        source.run(), source.get_image_path(2), f"annotation says {entry['width']}x{entry['height']}"
    )


def test_a_format_that_this_pillow_does_not_have_is_named(source, monkeypatch):
    monkeypatch.setattr("PIL.features.get_supported_modules", lambda: ["webp"])
    source.get_image_path(0).write_bytes(b"no decoder takes this")
    assert_command_fails(source.run(), "0.jpg", "this build of Pillow cannot read AVIF")
