"""One set of labels, saved as vertices tool would save it."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from xml.sax.saxutils import escape

import numpy as np
from generated_coco import rasterize_reference_mask, run_command
from PIL import Image, ImageOps

from fastload import DetectionDataset

CLASS_NAMES = ["bird", "café & co", "no"]


@dataclass
class LabeledImage:
    name: str
    pixels: np.ndarray
    """As the labeller saw them."""
    objects: list
    """Each a class name and a polygon."""
    orientation: int = 1

    @property
    def stem(self):
        return self.name.rpartition(".")[0]

    @property
    def size(self):
        return self.pixels.shape[:2]

    def masks(self):
        masks = [rasterize_reference_mask([polygon], self.size) for _, polygon in self.objects]
        return np.array(masks, np.uint8).reshape(-1, *self.size)

    def boxes(self):
        points = [np.reshape(polygon, (-1, 2)) for _, polygon in self.objects]
        return np.array([[*vertices.min(0), *vertices.max(0)] for vertices in points], float).reshape(-1, 4)

    def save(self, directory):
        """Always a PNG, whatever its name says."""
        image = Image.fromarray(self.pixels)
        image.getexif()[274] = {6: 8, 8: 6}.get(self.orientation, self.orientation)
        exif = Image.Exif()
        exif[274] = self.orientation
        directory.mkdir(parents=True, exist_ok=True)
        ImageOps.exif_transpose(image).save(directory / self.name, "PNG", exif=exif)


def make_images(seed=0, names=("a.jpg", "b ünï.PNG", "c.1.JPG", "empty.jpg"), orientation=1):
    rng, labeled_images = np.random.default_rng(seed), []
    for name in names:
        height, width = int(rng.integers(40, 60)), int(rng.integers(90, 120))
        polygons = [
            np.array([[2, 3], [24, 5], [20, 30], [4, 26]]) + rng.integers(0, 4, (4, 2)) + [30 * n, 0]
            for n in range(3)
        ]
        objects = [(CLASS_NAMES[n], polygons[n].ravel().tolist()) for n in rng.permutation(3)] * (
            "empty" not in name
        )
        labeled_images.append(
            LabeledImage(name, rng.integers(0, 256, (height, width, 3), np.uint8), objects, orientation)
        )
    return labeled_images


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=1), "utf-8"
    )
    return path


def write_coco(directory, labeled_images, **extras):
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES)],
    }
    for n, labeled_image in enumerate(labeled_images):
        labeled_image.save(directory / "images")
        content["images"].append(
            {
                "id": n,
                "file_name": labeled_image.name,
                "height": labeled_image.size[0],
                "width": labeled_image.size[1],
            }
        )
        for (name, polygon), box in zip(labeled_image.objects, labeled_image.boxes().tolist(), strict=True):
            bbox = [*box[:2], box[2] - box[0], box[3] - box[1]]
            content["annotations"].append(
                {
                    "image_id": n,
                    "category_id": CLASS_NAMES.index(name),
                    "segmentation": [polygon],
                    "bbox": bbox,
                }
            )
    write_file(directory / "result.json", content | extras)


def write_cvat(directory, labeled_images):
    write_coco(directory, labeled_images, licenses=[{"name": "", "id": 0, "url": ""}])
    (directory / "annotations").mkdir()
    (directory / "result.json").rename(directory / "annotations/instances_default.json")


def make_via_region(label, **shape):
    return {"shape_attributes": shape, "region_attributes": {"animal": label}}


def write_via(directory, labeled_images, version=2):
    content = {}
    for labeled_image in labeled_images:
        labeled_image.save(directory)
        regions = [
            make_via_region(name, name="polygon", all_points_x=xy[::2], all_points_y=xy[1::2])
            for name, xy in labeled_image.objects
        ]
        content[f"{labeled_image.name}123"] = {
            "filename": labeled_image.name,
            "regions": regions if version == 2 else dict(enumerate(regions)),
        }
    write_file(
        directory / "via.json",
        {"_via_settings": {}, "_via_img_metadata": content} if version == 2 else content,
    )


def write_labelme(directory, labeled_images):
    for labeled_image in labeled_images:
        labeled_image.save(directory)
        shapes = [
            {"label": name, "points": np.reshape(xy, (-1, 2)).tolist(), "group_id": None}
            for name, xy in labeled_image.objects
        ]
        sizes = {"imageHeight": labeled_image.size[0], "imageWidth": labeled_image.size[1]}
        write_file(
            directory / f"{labeled_image.stem}.json",
            {"shapes": shapes, "imagePath": f"..\\x\\{labeled_image.name}", "imageData": None, **sizes},
        )


def write_yolo(directory, labeled_images, boxes=False, has_yaml=True):
    split = "train" if has_yaml else ""
    for labeled_image in labeled_images:
        labeled_image.save(directory / "images" / split)
        lines = []
        for (name, polygon), box in zip(labeled_image.objects, labeled_image.boxes(), strict=True):
            points = [(box[:2] + box[2:]) / 2, box[2:] - box[:2]] if boxes else np.reshape(polygon, (-1, 2))
            lines.append(
                " ".join(
                    map(str, [CLASS_NAMES.index(name), *np.divide(points, labeled_image.size[::-1]).ravel()])
                )
            )
        if lines:
            write_file(directory / "labels" / split / f"{labeled_image.stem}.txt", "\n".join(lines) + "\n")
    if has_yaml:
        names = "".join(f"  {n}: {name}\n" for n, name in enumerate(CLASS_NAMES))
        write_file(
            directory / "data.yaml", f"path: /content/elsewhere\ntrain: images/train\ntest:\nnames:\n{names}"
        )
    else:
        write_file(directory / "classes.txt", "\n".join(CLASS_NAMES))


def write_csv(directory, labeled_images):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for labeled_image in labeled_images:
        labeled_image.save(directory / "images")
        prefix = f"{labeled_image.name},{labeled_image.size[1]},{labeled_image.size[0]}"
        rows = zip(labeled_image.objects, labeled_image.boxes().tolist(), strict=True)
        lines += [",".join([prefix, name, *map(str, box)]) for (name, _), box in rows] or [f"{prefix},,,,,"]
    write_file(directory / "labels.csv", "\n".join(lines))


def make_id_image(labeled_image, void=False):
    ids = (
        (labeled_image.masks() * np.arange(1, len(labeled_image.objects) + 1)[:, None, None])
        .sum(0)
        .astype(np.uint8)
    )
    ids[-1] = 255 * void
    image = Image.fromarray(ids).convert("P")
    image.putpalette(
        [
            sum((n >> bit & 1) << (7 - bit // 3) for bit in range(c, 8, 3))
            for n in range(256)
            for c in range(3)
        ]
    )
    return image


def write_voc(directory, labeled_images, masks=True):
    for labeled_image in labeled_images:
        labeled_image.save(directory / "JPEGImages")
        text = f"<annotation><filename>{escape(labeled_image.name)}</filename>"
        text += (
            f"<size><width>{labeled_image.size[1]}</width><height>{labeled_image.size[0]}</height></size>\n"
        )
        for (name, _), box in zip(
            labeled_image.objects, np.add(labeled_image.boxes(), [1, 1, 0, 0]), strict=True
        ):
            edges = "".join(
                f"<{edge}>{value}</{edge}>"
                for edge, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
            )
            text += f"<object><part><name>beak</name></part><name>{escape(name)}</name>"
            text += f"<bndbox>{edges}</bndbox></object>\n"
        write_file(directory / f"Annotations/{labeled_image.stem}.xml", f"{text}</annotation>")
        if masks:
            (directory / "SegmentationObject").mkdir(exist_ok=True)
            make_id_image(labeled_image, void=True).save(
                directory / f"SegmentationObject/{labeled_image.stem}.png"
            )


def write_id_png(directory, labeled_images):
    for labeled_image in labeled_images:
        labeled_image.save(directory / "PNGImages")
        (directory / "PedMasks").mkdir(exist_ok=True)
        make_id_image(labeled_image).save(directory / f"PedMasks/{labeled_image.stem}_mask.png")


def write_instance_png(directory, labeled_images, nested=True):
    for labeled_image in labeled_images:
        labeled_image.save(directory / labeled_image.stem / "images" if nested else directory / "images")
        (
            masks := directory / labeled_image.stem / "masks"
            if nested
            else directory / "masks" / labeled_image.stem
        ).mkdir(parents=True)
        for n, mask in enumerate(labeled_image.masks()):
            Image.fromarray(mask * 255).save(masks / f"{n}.png")


WRITERS = {
    "coco": write_coco,
    "cvat": write_cvat,
    "via1": lambda *args: write_via(*args, version=1),
    "via2": write_via,
    "labelme": write_labelme,
    "yolo": write_yolo,
    "yolo-boxes": lambda *args: write_yolo(*args, boxes=True, has_yaml=False),
    "voc": write_voc,
    "voc-boxes": lambda *args: write_voc(*args, masks=False),
    "csv-boxes": write_csv,
    "id-png": write_id_png,
    "instance-png": write_instance_png,
    "instance-png-flat": lambda *args: write_instance_png(*args, nested=False),
}


def run_build(source, *options, cache=None):
    cache = cache or source.parent / "cache"
    return run_command("build-cache", source, "-o", cache, "--workers", 1, *options)


def build_dataset(source, *options, cache=None):
    result = run_build(source, *options, cache=cache)
    assert result.exit_code == 0, result.output
    return DetectionDataset(cache or source.parent / "cache")


def assert_dataset_matches(dataset, labeled_images, export_format):
    assert len(dataset) == len(labeled_images)
    for index, labeled_image in enumerate(labeled_images):
        sample = dataset[index]
        np.testing.assert_array_equal(sample.image, labeled_image.pixels)
        np.testing.assert_allclose(
            sample.boxes, labeled_image.boxes(), atol=3 if "png" in export_format else 1e-3
        )
        names = ["object" if "png" in export_format else name for name, _ in labeled_image.objects]
        assert [getattr(dataset, "label_map", dataset).classes[label - 1] for label in sample.labels] == names
        if "boxes" in export_format:
            assert sample.masks is None
        else:  # YOLO's division by the size can tip a pixel on the edge.
            assert sample.masks.shape == labeled_image.masks().shape
            assert (sample.masks.to_numpy() != labeled_image.masks()).sum() <= 9 * (export_format == "yolo")


def write_tree(directory, files):
    """Write `files` by relative path. None is a black 100 x 100 JPEG, and an array is saved as a PNG."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 100)).save(path, "JPEG")
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path, "PNG")
        else:
            write_file(path, content)
    return directory


def list_objects(dataset, index=0):
    """Return the class name and the rounded box of vertices instance of one sample."""
    sample, classes = dataset[index], getattr(dataset, "label_map", dataset).classes
    boxes = sample.boxes.round().astype(int).tolist()
    return [(classes[label - 1], box) for label, box in zip(sample.labels, boxes, strict=True)]


def list_stems(dataset):
    return [PurePosixPath(dataset[index].file_name).stem for index in range(len(dataset))]


def make_coco(file_names, annotations=None, categories=({"id": 1, "name": "cat"},), **fields):
    """By default vertices image has one box. Each of `annotations` overrides the fields of a box."""
    box = {"image_id": 0, "category_id": 1, "bbox": [40, 40, 20, 20]}
    if annotations is None:
        annotations = [{"image_id": index} for index in range(len(file_names))]
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "annotations": [box | annotation for annotation in annotations],
        "categories": list(categories),
        **fields,
    }


def make_voc_object(name="cat", box=(41, 41, 60, 60), children=""):
    edges = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name><bndbox>{edges}</bndbox>{children}</object>"


def make_voc(*elements):
    return f"<annotation>{''.join(elements or [make_voc_object()])}</annotation>"


def make_labelme(image_path, *shapes):
    box = {"label": "cat", "shape_type": "rectangle", "points": [[40, 40], [60, 60]]}
    return {"shapes": [box | shape for shape in shapes or [{}]], "imagePath": image_path}


def make_id_array(*regions):
    """Return a 100 x 100 mask from (value, xyxy box) pairs. A value that is a tuple is an RGB color."""
    array = np.zeros((100, 100, *np.shape(regions[0][0])), np.uint8)
    for value, (left, top, right, bottom) in regions:
        array[top:bottom, left:right] = value
    return array
