"""The class lists and the kinds of row that YOLO datasets have."""

import numpy as np
import pytest
from generated_coco import assert_command_fails
from label_exports import build_dataset, list_objects, run_build, write_tree

BOX_ROW, BOX = "0 0.5 0.5 0.2 0.2", [40, 40, 60, 60]
POLYGON_ROW = "0 0.1 0.1 0.9 0.1 0.9 0.9 0.1 0.9"


def write_source(directory, rows, files):
    return write_tree(directory, {"images/a.jpg": None, "labels/a.txt": rows} | files)


def test_label_studio_export(directory):
    notes = {"categories": [{"id": 0, "name": "cat"}], "info": {"contributor": "Label Studio"}}
    write_source(directory, BOX_ROW, {"classes.txt": "cat\n", "notes.json": notes})
    assert list_objects(build_dataset(directory)) == [("cat", BOX)]


@pytest.mark.parametrize("file_name", ["classes.txt", "data.yaml", "../names.txt"])
def test_a_background_entry_keeps_its_index(file_name, directory):
    content = "names: [__background__, cat, dog]" if "yaml" in file_name else "__background__\ncat\ndog"
    write_source(directory, "1" + BOX_ROW[1:], {file_name: content})
    options = ("--format", "yolo", "--classes", directory / file_name) if "names" in file_name else ()
    dataset = build_dataset(directory, *options)
    assert (dataset.classes, list_objects(dataset)) == (["cat", "dog"], [("cat", BOX)])
    write_source(directory, BOX_ROW, {})
    assert_command_fails(run_build(directory, *options), "class 0 is '__background__'")


def test_a_class_count_without_names(directory, tmp_path):
    write_source(directory, BOX_ROW, {"data.yaml": "train: images\nnc: 2"})
    assert build_dataset(directory).classes == ["class_0", "class_1"]
    class_file = write_tree(tmp_path, {"names": "cat\ndog"}) / "names"
    assert list_objects(build_dataset(directory, "--classes", class_file)) == [("cat", BOX)]


def test_duplicate_rows_are_one_instance(directory):
    write_source(directory, f"{BOX_ROW}\n{BOX_ROW}0\n1{BOX_ROW[1:]}\n{BOX_ROW}", {"classes.txt": "cat\ndog"})
    assert list_objects(build_dataset(directory)) == [("cat", BOX), ("dog", BOX)]
    assert "Omitted 2 annotations: duplicate rows" in run_build(directory).stdout


def test_a_track_id_or_a_confidence_after_the_box(directory):
    write_source(directory, f"{BOX_ROW} 17\n{BOX_ROW} 0.93", {"classes.txt": "cat"})
    assert list_objects(build_dataset(directory)) == [("cat", BOX)] * 2


@pytest.mark.parametrize("keypoint_shape", ["null", "", "[17, 3]"])
def test_kpt_shape_does_not_change_polygons(keypoint_shape, directory):
    write_source(directory, POLYGON_ROW, {"data.yaml": f"kpt_shape: {keypoint_shape}\nnames: [cat]"})
    sample = build_dataset(directory)[0]
    assert (sample.boxes.tolist(), sample.masks.areas().tolist(), sample.keypoints) == (
        [[10, 10, 90, 90]],
        [6400],
        None,
    )
    assert "as oriented boxes do" in run_build(directory).stdout


@pytest.mark.parametrize(
    ("files", "values", "flip_indices"),
    [
        ({"dog-pose.yaml": "kpt_shape: [2, 3]\nflip_idx: [1, 0]\nnames: [dog]"}, ".45 .55 2 0 0 0", [1, 0]),
        ({"data.yaml": "kpt_shape: [2, 2]\nnames: [dog]"}, ".45 .55 -1 -1", None),
        (
            {"data.yaml": "kpt_shape: [2, 3]\nkpt_names:\n  0: [l_ear, r_ear]\nnames: [dog]"},
            ".45 .55 2 0 0 0",
            [1, 0],
        ),
        ({"classes.txt": "dog"}, ".45 .55 2 0.0 0.0 0", None),
    ],
)
def test_pose_rows(files, values, flip_indices, directory):
    write_source(directory, f"{BOX_ROW} {values}\n{BOX_ROW}", files | {"images/empty.jpg": None})
    dataset = build_dataset(directory)
    sample = dataset[0]
    assert (list_objects(dataset), sample.masks) == ([("dog", BOX)] * 2, None)
    np.testing.assert_allclose(sample.keypoints, [[[45, 55, 2], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]], 1e-6)
    np.testing.assert_equal(sample.keypoint_flip_indices, flip_indices)
    assert dataset[1].keypoints.shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("settings", "second_row", "phrase"),
    [
        ("flip_idx: [1, 1]", "", "flip_idx is [1, 1]"),
        ("", f"{BOX_ROW} .1 .1", "line 2: 6 numbers follow the class"),
    ],
)
def test_invalid_pose_data(settings, second_row, phrase, directory):
    config = f"kpt_shape: [2, 3]\nnames: [dog]\n{settings}"
    write_source(directory, f"{BOX_ROW} .4 .5 2 .4 .6 1\n{second_row}", {"data.yaml": config})
    assert_command_fails(run_build(directory), phrase)


def test_an_image_that_cannot_be_decoded_is_an_invalid_sample(directory):
    files = {
        "classes.txt": "cat",
        "images/b.heic": "x",
        "labels/b.txt": BOX_ROW,
        "labels/deleted.txt": BOX_ROW,
    }
    assert_command_fails(run_build(write_source(directory, BOX_ROW, files)), "b.heic is not an image")
    lines = run_build(directory, "--skip-bad").stdout.splitlines()
    assert [line for line in lines if line.startswith("Omitted")] == [
        "Omitted 1 annotation: in label files without an image",
        "Omitted 1 image: invalid samples",
        "Omitted 1 annotation: part of invalid samples",
    ]
