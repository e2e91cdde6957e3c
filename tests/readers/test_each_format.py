"""Behavior that is specific to one format."""

import base64
import io
import json
import math
import shutil

import label_exports
import numpy as np
import pytest
from generated_coco import assert_command_fails, list_real_images
from label_exports import (
    CLASS_NAMES,
    assert_dataset_matches,
    build_dataset,
    make_images,
    make_via_region,
    run_build,
    write_file,
)
from PIL import Image, ImageOps

from fastload import StaleCacheError
from fastload.readers.formats import open_source


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    write_file(path, content)


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_via_regions(directory, *regions):
    make_images()[0].save(directory)
    return write_file(directory / "via.json", {"a": {"filename": "a.jpg", "regions": list(regions)}})


def test_via_shapes(directory):
    shapes = [
        {"name": "rect", "x": 5, "y": 6, "width": 20, "height": 10},
        {"name": "circle", "cx": 20, "cy": 20, "r": 10},
        {"name": "ellipse", "cx": 30, "cy": 20, "rx": 15, "ry": 5, "theta": math.pi / 2},
        {"name": "point", "cx": 1, "cy": 1},
        {"name": "polyline", "all_points_x": [-20, 20, 20, -20], "all_points_y": [-9, -9, 10, 10]},
        {"name": "polygon", "all_points_x": [1, 9], "all_points_y": [2, 8]},
        {"name": "rect", "x": 5, "y": 6, "width": 0, "height": 0},
    ]
    sample = open_source(write_via_regions(directory, *(make_via_region("x", **shape) for shape in shapes)))[
        0
    ]
    boxes = [[5, 6, 25, 16], [10, 10, 30, 30], [25, 5, 35, 35], [0, 0, 20, 10], [1, 2, 9, 8], [5, 6, 5, 6]]
    np.testing.assert_allclose(sample.boxes, boxes, atol=1e-4)
    np.testing.assert_allclose(sample.masks.areas(), [200, 100 * math.pi, 75 * math.pi, 200, 0, 0], 0.04)


@pytest.mark.parametrize(
    ("attributes", "options", "expected"),
    [
        ({}, (), "object"),
        ({"notes": "", "animal": {"cat": True, "dog": False}}, (), "cat"),
        ({"quality": "good", "Label": " cat "}, (), "cat"),
        ({"quality": "good", "animal": 3}, ("--class-attribute", "animal"), "3"),
        ({"quality": "good", "animal": "cat"}, (), "--class-attribute"),
        ({"animal": {"cat": True, "dog": True}}, (), "2 values"),
    ],
)
def test_via_classes(attributes, options, expected, directory):
    write_via_regions(
        directory, make_via_region("", name="circle", cx=9, cy=9, r=3) | {"region_attributes": attributes}
    )
    if expected in ("--class-attribute", "2 values"):
        assert_command_fails(run_build(directory), expected)
    else:
        assert build_dataset(directory, *options).classes == [expected]


def test_via_dropdown_options_with_numeric_ids(directory):
    regions = [make_via_region(value, name="circle", cx=9, cy=9, r=3) for value in ("1", "bird")]
    definitions = {"region": {"animal": {"type": "dropdown", "options": {"1": "cat", "bird": "Any bird"}}}}
    path = write_via_regions(directory, *regions)
    write_file(path, {"_via_img_metadata": json.loads(path.read_text()), "_via_attributes": definitions})
    assert [name for name, _ in label_exports.list_objects(open_source(path))] == ["cat", "bird"]


def test_a_labelme_bitmap_starts_at_its_rounded_corner(directory):
    bitmap = base64.b64encode(encode_png(np.ones((5, 5), np.uint8))).decode()
    shape = {"shape_type": "mask", "points": [[10.8, 20.8], [14.8, 24.8]], "mask": bitmap}
    label_exports.write_tree(directory, {"a.jpg": None, "a.json": label_exports.make_labelme("a.jpg", shape)})
    assert open_source(directory)[0].boxes.tolist() == [[11, 21, 16, 26]]


def test_labelme_groups_shapes_and_embedded_images(directory):
    def make_shape(label, shape_type, points, group=None, **fields):
        return {"label": label, "shape_type": shape_type, "points": points, "group_id": group, **fields}

    labeled_image, bitmap = make_images()[0], base64.b64encode(encode_png(np.ones((3, 4), bool))).decode()
    shapes = [
        make_shape("cat", "rectangle", [[10, 10], [0, 0]], 0),
        make_shape("dog", "circle", [[50, 20], [53, 24]], 0),
        make_shape("cat", "mask", [[20, 5], [23, 7]], 0, mask=bitmap),
        make_shape("cat", "point", [[1, 1]], 0),
        make_shape("__ignore__", "rectangle", [[0, 0], [5, 5]]),
        make_shape("cat", "polygon", [[0, 20], [10, 20], [10, 30], [0, 30]]),
    ]
    embedded = base64.b64encode(encode_png(labeled_image.pixels)).decode()
    write_file(directory / "a.json", {"shapes": shapes, "imagePath": "gone.jpg", "imageData": embedded})
    write_file(directory / "settings.json", {"theme": "dark"})
    assert "Omitted 1 annotation: points or lines" in run_build(directory, "--decoded", "none").output
    sample = build_dataset(directory, "--decoded", "none")[0]
    assert sample.labels.tolist() == [1, 2, 1]
    np.testing.assert_allclose(sample.boxes, [[0, 0, 24, 10], [45, 15, 55, 25], [0, 20, 10, 30]], atol=1e-4)
    assert sample.masks.areas()[[0, 2]].tolist() == [112, 100]
    assert np.array_equal(sample.image, labeled_image.pixels)


@pytest.mark.parametrize("export_format", ["labelme", "voc-boxes"])
def test_files_that_were_renamed_in_pairs(export_format, directory):
    label_exports.WRITERS[export_format](directory, labeled_images := make_images(names=["1.jpg", "2.jpg"]))
    for path in sorted(directory.rglob("[12].*"), reverse=True):
        path.rename(path.with_stem(str(int(path.stem) + 1)))
    assert_dataset_matches(build_dataset(directory), labeled_images, export_format)


def test_label_studio(directory):
    label_exports.write_coco(directory, labeled_images := make_images(), info={"contributor": "Label Studio"})

    def use_upload_paths(content):
        for image in content["images"]:
            image["file_name"] = (
                f"..\\..\\label-studio\\media\\upload\\4\\{image['file_name'].replace(' ', '%20')}"
            )

    edit_json(directory / "result.json", use_upload_paths)
    assert_dataset_matches(build_dataset(directory), labeled_images, "coco")
    labeled_images[0].orientation = 6
    labeled_images[0].save(directory / "images")
    edit_json(
        directory / "result.json",
        lambda content: content["images"][0].update(
            zip(("width", "height"), labeled_images[0].size, strict=True)
        ),
    )
    assert_command_fails(run_build(directory), "a.jpg has EXIF orientation 6")
    assert_dataset_matches(build_dataset(directory, "--exif", "apply"), labeled_images, "coco")


def test_two_names_never_share_a_found_image(directory):
    label_exports.write_coco(directory, make_images())
    edit_json(directory / "result.json", lambda content: content["images"][1].update(file_name="other/a.jpg"))
    assert_command_fails(run_build(directory), "other/a.jpg and a.jpg would both be")


def test_coco_labels_that_were_drawn_on_the_stored_pixels(directory):
    label_exports.write_coco(directory, labeled_images := make_images(names=["a.jpg"]))
    for orientation, options in ((6, ()), (3, ("--exif", "ignore"))):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(labeled_images[0].pixels).save(directory / "images/a.jpg", "PNG", exif=exif)
        assert_dataset_matches(build_dataset(directory, *options), labeled_images, "coco")


def test_string_ids_are_not_read_as_characters_and_stay_apart_from_numbers(directory):
    label_exports.write_coco(directory, labeled_images := make_images())
    ids = ["1", "12", 1, "2"]

    def rename(content):
        for key, items in (("id", content["images"]), ("image_id", content["annotations"])):
            for item in items:
                item[key] = ids[item[key]]
        content["categories"][2]["name"] = "bird"

    edit_json(directory / "result.json", rename)
    dataset = build_dataset(directory)
    assert [(dataset[np.int64(n)].image_id, len(dataset[n].boxes)) for n in range(4)] == list(
        zip(ids, (3, 3, 3, 0), strict=True)
    )
    assert sorted(dataset[0].labels) == [1, 2, 3]
    assert (dataset[3].boxes.shape, dataset[3].masks.shape) == ((0, 4), (0, *labeled_images[3].size))


@pytest.mark.parametrize(
    "layout", ["roboflow", "list", "darknet", "beside", "labels directory", "images directory", "elsewhere"]
)
def test_yolo_layouts(layout, directory):
    label_exports.write_yolo(directory, labeled_images := make_images(), has_yaml=False)
    source, options = directory, ()
    if layout == "roboflow":
        (directory / "valid").mkdir()
        for name in ("images", "labels"):
            shutil.move(directory / name, directory / "valid")
        (directory / "classes.txt").unlink()
        write_file(
            directory / "data.yaml",
            f"train: ../train/images\nval: ../valid/images\nnc: 3\nnames: {CLASS_NAMES}",
        )
        options = ("--split", "valid")
    elif layout == "list":
        write_file(
            directory / "train.txt",
            "\n".join(f".\\images\\{labeled_image.name}" for labeled_image in labeled_images),
        )
        source = write_file(directory / "mine.yml", f"train: [train.txt]\nnames: {CLASS_NAMES}")
    elif layout in ("darknet", "beside"):
        for path in list(directory.glob("*/*")):
            (target := directory / "obj_train_data" if layout == "darknet" else directory).mkdir(
                exist_ok=True
            )
            shutil.move(path, target)
        (directory / "labels").rmdir(), (directory / "images").rmdir()
    elif layout == "elsewhere":
        options = ("--images", shutil.move(directory / "images", directory.parent / "labeled_images"))
    else:
        source, options = directory / layout.split()[0], ("--format", "yolo") * ("images" in layout)
    assert_dataset_matches(
        build_dataset(source, *options, cache=directory.parent / "cache"), labeled_images, "yolo"
    )


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("3 0.5 0.5 0.1 0.1", "class 3 is not among"),
        ("0 50 20 10 10", "not pixels"),
        ("0 0.5 0.5 0.1 0.1 0.93", "5 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
    ],
)
def test_invalid_yolo_lines(line, phrase, directory):
    label_exports.write_yolo(directory, make_images())
    write_file(directory / "labels/train/a.txt", f"\n{line}")
    assert_command_fails(run_build(directory), "a.txt, line 2", phrase)


def test_a_first_yolo_label_for_an_empty_image_and_one_edited_while_open(directory):
    label_exports.write_yolo(directory, make_images())
    dataset = build_dataset(directory)
    write_file(directory / "labels/train/a.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(StaleCacheError, match=r"a\.txt"):
        dataset[0]
    build_dataset(directory)
    write_file(directory / "labels/train/empty.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(StaleCacheError):
        type(dataset)(dataset.path)
    assert "2 instances have only a box" in run_build(directory).output


def test_voc_splits_colors_and_unrelated_files(directory):
    label_exports.write_voc(directory, labeled_images := make_images())
    write_file(directory / "ImageSets/Main/val.txt", "c.1\nempty\n")
    mask = directory / "SegmentationObject/c.1.png"
    Image.open(mask).convert("RGB").save(mask)
    assert_dataset_matches(build_dataset(directory, "--split", "val"), labeled_images[2:], "voc")
    assert_dataset_matches(
        build_dataset(directory / "Annotations", "--split", "all", cache=directory.parent / "cache"),
        labeled_images,
        "voc",
    )
    assert_command_fails(run_build(directory, "--split", "test"), "no split 'test'")
    Image.new("L", labeled_images[2].size[::-1], 4).save(mask)
    assert_command_fails(run_build(directory), "has the id 4, but its XML has 3 objects")


@pytest.mark.parametrize(
    ("mode", "ids", "count"),
    [
        ("P", [0, 1, 2, 255], 2),
        ("L", [0, 1, 2, 255], 3),
        ("P", [0, 0, 0, 255], 1),
        ("I;16", [0, 256, 257, 9999], 3),
        ("RGB", [0, 1, 2, 1], 2),
    ],
)
def test_ids_are_kept_whatever_their_colors(mode, ids, count, directory):
    label_exports.LabeledImage("a.jpg", np.zeros((2, 2, 3), np.uint8), []).save(directory / "images")
    mask = Image.fromarray(np.reshape(ids, (2, 2)).astype(np.uint16 if "16" in mode else np.uint8)).convert(
        mode
    )
    if mode == "P":
        mask.putpalette([9] * 768)
    (directory / "masks").mkdir()
    mask.save(directory / "masks/a.png")
    expected = [np.equal(ids, value).reshape(2, 2) for value in sorted(set(ids))[1 : count + 1]]
    assert np.array_equal(build_dataset(directory, "--mask-values", "instances")[0].masks, expected)


def test_masks_that_do_not_fit(directory):
    label_exports.write_id_png(directory, make_images())
    Image.new("L", (7, 7)).save(directory / "PedMasks/a_mask.png")
    (directory / "PedMasks/empty_mask.png").rename(directory / "PedMasks/other.png")
    Image.open(path := directory / "PedMasks/c.1_mask.png").convert("L").save(path, "JPEG")
    text = run_build(directory).stderr
    assert all(
        phrase in text
        for phrase in ("other.png has no image", "empty.jpg has 0 masks", "says 7x7", "is a JPEG")
    )


@pytest.mark.parametrize(
    ("path", "images", "instances"),
    [
        ("balloon/train", 61, 255),
        ("labelme", 10, 27),
        ("cvat", 6, 29),
        ("roboflow", 20, 561),
        ("nuclei", 12, 593),
    ],
)
def test_real_sources(path, images, instances, real_data, tmp_path):
    result = run_build(real_data / path, cache=tmp_path / "cache")
    assert f"{images} images, {instances} instances" in result.output


def test_real_images_labelled_in_two_tools(real_data):
    via = [open_source(real_data / "balloon" / split) for split in ("train", "val")]
    locations = {entry.file_name: (reader, n) for reader in via for n, entry in enumerate(reader.entries)}
    for sample in open_source(real_data / "labelme"):
        reader, index = locations[sample.file_name]
        first, second = sample.masks.to_numpy().any(0), reader[index].masks.to_numpy().any(0)
        assert (first & second).sum() > 0.7 * min(first.sum(), second.sum())


def test_every_real_image_file_loads_upright(real_data, directory):
    files = list_real_images(real_data)
    (directory / "images").mkdir(parents=True)
    for number, path in enumerate(files):
        (directory / f"images/{number:03}{path.suffix}").symlink_to(path)
    write_file(directory / "labels/000.txt", "")
    write_file(directory / "classes.txt", "x")
    for path, sample in zip(files, build_dataset(directory), strict=True):
        upright = ImageOps.exif_transpose(Image.open(path))
        upright.info.pop("transparency", None)
        expected = (
            np.dstack([np.asarray(upright) >> 8] * 3) if upright.mode[0] == "I" else upright.convert("RGB")
        )
        assert np.array_equal(sample.image, expected), path
