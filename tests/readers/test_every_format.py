"""Behavior that all formats share."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from generated_coco import assert_command_fails, run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from label_exports import (
    CLASS_NAMES,
    WRITERS,
    assert_dataset_matches,
    build_dataset,
    make_images,
    run_build,
    write_file,
)

from fastload import DetectionDataset, DetectionLoader, SourceError, StaleCacheError
from fastload.readers.formats import open_source

parametrize_formats = pytest.mark.parametrize("export_format", WRITERS)
TEXT_SUFFIXES = (".json", ".txt", ".xml", ".yaml", ".csv")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "my dätä"


def list_files(directory, *suffixes):
    return sorted(path for path in directory.rglob("*") if path.suffix in suffixes)


@parametrize_formats
def test_the_same_labels_give_the_same_samples(export_format, directory):
    WRITERS[export_format](directory, labeled_images := make_images())
    assert_dataset_matches(build_dataset(directory), labeled_images, export_format)


@parametrize_formats
def test_files_saved_on_windows_and_macos(export_format, directory):
    WRITERS[export_format](directory, labeled_images := make_images())
    for path in list_files(directory, *TEXT_SUFFIXES):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for path in [directory, *directory.rglob("*")]:
        unrelated_names = (".DS_Store", "Thumbs.db") if path.is_dir() else (f"._{path.name}",)
        for name in unrelated_names:
            ((path if path.is_dir() else path.parent) / name).write_bytes(b"\0\5\x16\7")
    for path in list(directory.rglob("b *")):
        if path.is_file():
            path.rename(path.with_name(path.name.replace("ü", "u\u0308").replace(".PNG", ".png")))
    assert_dataset_matches(build_dataset(directory), labeled_images, export_format)


@given(st.sampled_from(list(WRITERS)), st.integers(0, 999), st.integers(1, 8))
@settings(max_examples=100)
def test_any_labels_are_aligned_in_any_orientation_or_are_called_ambiguous(export_format, seed, orientation):
    with tempfile.TemporaryDirectory() as directory:
        WRITERS[export_format](Path(directory), labeled_images := make_images(seed, ["a.jpg"], orientation))
        reader = open_source(Path(directory))
        if (export_format == "coco" or "png" in export_format) and orientation in (2, 3, 4):
            with pytest.raises(SourceError, match=f"EXIF orientation {orientation}.*--exif"):
                reader[0]
        else:
            assert_dataset_matches(reader, labeled_images, export_format)


@given(st.sampled_from(list(WRITERS)), st.data())
def test_a_corrupt_file_is_read_or_rejected_but_never_crashes(export_format, data):
    with tempfile.TemporaryDirectory() as name:
        WRITERS[export_format](directory := Path(name), make_images(0, ["a.jpg"]))
        path = data.draw(st.sampled_from(list_files(directory, *TEXT_SUFFIXES, ".png")))
        content = path.read_bytes()
        start = data.draw(st.integers(0, len(content)))
        insert = data.draw(
            st.sampled_from([b"", b"-", b"1e99", b"nan", b"null", b'"', b"[]", b"\xff", b"\0", b"9" * 30])
        )
        path.write_bytes(content[:start] + insert + content[start + data.draw(st.integers(0, 9)) :])
        try:
            reader = open_source(directory)
            samples = [reader[index] for index in range(len(reader))]
        except SourceError:
            return
        assert samples or reader.problems
        assert all(np.isfinite(sample.boxes).all() for sample in samples)


@parametrize_formats
def test_a_changed_label_is_detected_named_and_rebuilt_alone(export_format, directory, tmp_path):
    WRITERS[export_format](directory, labeled_images := make_images())
    build_dataset(directory)
    labeled_images[2].objects.pop()
    WRITERS[export_format](edited := tmp_path / "edited", labeled_images)
    for path in filter(Path.is_file, list(directory.rglob("*"))):
        if not (new := edited / path.relative_to(directory)).exists():
            path.unlink()
        elif new.read_bytes() != path.read_bytes():
            shutil.copy(new, path)
    with pytest.raises(StaleCacheError):
        DetectionDataset(tmp_path / "cache")
    result = run_command("verify", tmp_path / "cache")
    assert (result.exit_code, result.stdout.count("sample "), "sample 2 (" in result.stdout) == (
        1,
        1,
        True,
    )
    assert "(3 already done)" in run_build(directory).output
    assert_dataset_matches(DetectionDataset(tmp_path / "cache"), labeled_images, export_format)
    assert run_command("verify", tmp_path / "cache").exit_code == 0


@parametrize_formats
def test_a_new_image_makes_it_stale_and_unrelated_files_do_not(export_format, directory, tmp_path):
    WRITERS[export_format](directory, make_images(names=["a.jpg"]))
    build_dataset(directory, cache=(cache := directory / "cache"))
    for path in filter(Path.is_dir, [directory, *directory.glob("*")]):
        (path / "labels.cache").touch()
    assert len(DetectionDataset(cache)) == 1
    WRITERS[export_format](tmp_path / "more", make_images(names=["a.jpg", "b.jpg"]))
    shutil.copytree(tmp_path / "more", directory, dirs_exist_ok=True)
    with pytest.raises(StaleCacheError):
        DetectionDataset(cache)
    assert len(build_dataset(directory, cache=cache)) == 2
    shutil.move(cache, tmp_path / "alone")
    shutil.rmtree(directory)
    assert len(DetectionDataset(tmp_path / "alone")[1].boxes) == 3


@parametrize_formats
def test_all_invalid_samples_are_reported_together(export_format, directory):
    WRITERS[export_format](directory, labeled_images := make_images())
    (first,), (second,) = directory.rglob("a.jpg"), directory.rglob("c.1.JPG")
    original_bytes = first.read_bytes(), second.read_bytes()
    first.write_bytes(original_bytes[0][:2000])
    second.write_bytes(b"")
    result = run_build(directory)
    lines = result.stderr.splitlines()
    assert (result.exit_code, len(lines), "--skip-bad" in lines[0]) == (1, 3, True)
    assert ("a.jpg cannot be decoded" in lines[1], "c.1.JPG is not an image" in lines[2]) == (True, True)
    result = run_build(directory, "--skip-bad")
    assert result.stdout.count("Skipped: ") == 2
    assert_dataset_matches(
        DetectionDataset(directory.parent / "cache"), [labeled_images[1], labeled_images[3]], export_format
    )
    assert run_build(directory).exit_code == 1
    first.write_bytes(original_bytes[0])
    second.write_bytes(original_bytes[1])
    assert "4 images (2 already done)" in run_build(directory).output


@pytest.mark.parametrize("export_format", ["cvat", "yolo", "voc", "instance-png"])
@pytest.mark.parametrize("decoded", ["all", "none"])
def test_max_size_downscales_images_with_their_labels(export_format, decoded, directory):
    WRITERS[export_format](directory, labeled_images := make_images(orientation=6))
    full = build_dataset(directory, "--decoded", decoded, cache=directory.parent / "full")
    assert_dataset_matches(full, labeled_images, export_format)
    small = build_dataset(directory, "--max-size", 50, "--decoded", decoded)
    for dataset in (full, small):
        (images, _), *_ = DetectionLoader(dataset, 1)
        assert np.array_equal(images[0].permute(1, 2, 0), dataset[0].image)
    height, width = small.image_size(0)
    assert (width, small[0].image.shape, small[0].masks.shape) == (50, (height, 50, 3), (3, height, 50))
    np.testing.assert_allclose(
        small[0].boxes,
        full[0].boxes * np.tile(np.divide((50, height), labeled_images[0].size[::-1]), 2),
        1e-5,
    )
    np.testing.assert_allclose(small[0].masks.boxes(), small[0].boxes, atol=2)
    assert_dataset_matches(build_dataset(directory, "--max-size", 999), labeled_images, export_format)


def remove_birds(labeled_images):
    for labeled_image in labeled_images:
        labeled_image.objects = [(name, polygon) for name, polygon in labeled_image.objects if name != "bird"]
    return labeled_images


@pytest.mark.parametrize("export_format", ["via1", "labelme", "voc"])
def test_a_split_that_does_not_have_a_class_has_the_same_labels(export_format, directory):
    WRITERS[export_format](directory / "train", make_images())
    WRITERS[export_format](directory / "val", remove_birds(make_images(1)))
    assert_command_fails(run_build(directory, "--split", "test"), "['train', 'val']", "--split")
    assert (
        build_dataset(directory, "--split", "val").classes
        == build_dataset(directory / "train").classes
        == CLASS_NAMES
    )


def test_splits_with_other_names_are_rejected_until_given_classes(directory, tmp_path, caplog):
    WRITERS["labelme"](directory / "monday", make_images())
    WRITERS["labelme"](directory / "friday", labeled_images := remove_birds(make_images(1)))
    first = build_dataset(directory / "monday", cache=tmp_path / "first")
    assert_command_fails(
        run_build(directory / "friday", cache=tmp_path / "second"), "different label", "--classes"
    )
    second = build_dataset(directory / "friday", "--classes", first.path, cache=tmp_path / "second")
    assert second.classes == CLASS_NAMES
    assert f"in {first.path}" not in caplog.text
    assert_dataset_matches(second, labeled_images, "labelme")
    caplog.clear()
    build_dataset(directory / "friday", cache=tmp_path / "far/away")
    assert "has different labels" in caplog.text


@pytest.mark.parametrize("export_format", ["coco", "yolo", "via2"])
def test_a_list_of_classes_sets_the_labels(export_format, directory, tmp_path):
    WRITERS[export_format](directory, labeled_images := make_images())
    dataset = build_dataset(
        directory, "--classes", write_file(tmp_path / "names.txt", "\n".join(["kite", *CLASS_NAMES[::-1]]))
    )
    assert dataset.classes == ["kite", *CLASS_NAMES[::-1]]
    assert_dataset_matches(dataset, labeled_images, export_format)
    result = run_build(directory, "--classes", write_file(tmp_path / "names.txt", "\n".join(CLASS_NAMES[1:])))
    assert result.stderr.count("'bird', which is not in the list") == 3


@parametrize_formats
def test_inspect_reports_the_same_for_a_source_and_its_cache(export_format, directory):
    WRITERS[export_format](directory, make_images(orientation=6))
    source, cache = (
        json.loads(run_command("inspect", path, "--json").stdout)
        for path in (directory, build_dataset(directory).path)
    )
    assert (source["images"], source["instances"], source["widths"]["min"] >= 90) == (4, 9, True)
    for key in source.keys() - {"format", "cache_bytes", "notes"}:
        assert source[key] == cache[key]


def test_names_that_are_not_utf_8(directory):
    WRITERS["yolo"](directory, labeled_images := make_images(names=["caf\udce9.jpg"]))
    (directory / "images/train/th\udce9.jpg").touch()
    assert_dataset_matches(build_dataset(directory, "--skip-bad"), labeled_images, "yolo")


def test_unknown_and_ambiguous_sources(directory):
    make_images()[0].save(directory)
    assert_command_fails(run_build(directory), "no labels", "--format")
    WRITERS["labelme"](directory, labeled_images := make_images())
    WRITERS["via2"](directory, labeled_images)
    assert_command_fails(run_build(directory), "several sources", "(via)", "(labelme)")
    assert_dataset_matches(build_dataset(directory, "--format", "labelme"), labeled_images, "labelme")
