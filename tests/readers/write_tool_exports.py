"""Writes one small dataset with the exporters of Datumaro, supervision and LabelMe.

test_tool_exports.py runs this script with the interpreter that has those packages. Each image is 100 x 60.
It has a car at xyxy (10, 10, 30, 30) and a road at (50, 20, 90, 50).
"""

import sys
from pathlib import Path

import datumaro
import imgviz
import labelme
import numpy as np
import supervision
from PIL import Image

IMAGE_NAMES = {"Train": ["a", "batch/b"], "Validation": ["v"]}
CLASS_NAMES = ["car", "road"]
BOXES = np.array([[10, 10, 30, 30], [50, 20, 90, 50]])
PIXELS = np.zeros((60, 100, 3), np.uint8)
MASKS = np.zeros((2, 60, 100), bool)
MASKS[0, 10:30, 10:30] = MASKS[1, 20:50, 50:90] = True


def export_with_datumaro(directory, format_name, annotations, **kwargs):
    items = [
        datumaro.DatasetItem(
            name, subset=subset, media=datumaro.Image.from_numpy(PIXELS), annotations=annotations
        )
        for subset, names in IMAGE_NAMES.items()
        for name in names
    ]
    if format_name == "yolo_ultralytics":  # This exporter accepts only these subset names.
        items = [item.wrap(subset={"Train": "train", "Validation": "val"}[item.subset]) for item in items]
    dataset = datumaro.Dataset.from_iterable(items, categories=CLASS_NAMES)
    dataset.export(str(directory), format_name, save_media=True, **kwargs)


def write_datumaro_exports(root):
    boxes = [datumaro.Bbox(10, 10, 20, 20, label=0), datumaro.Bbox(50, 20, 40, 30, label=1)]
    masks = [datumaro.Mask(mask, label=label) for label, mask in enumerate(MASKS)]
    rotated_box = datumaro.Bbox(55, 15, 30, 40, label=1, attributes={"rotation": 90.0})
    export_with_datumaro(root / "datumaro-coco-masks", "coco_instances", masks)
    export_with_datumaro(root / "datumaro-coco-rotated", "coco_instances", [boxes[0], rotated_box])
    export_with_datumaro(root / "datumaro-yolo", "yolo", boxes)
    export_with_datumaro(root / "datumaro-ultralytics", "yolo_ultralytics", boxes)
    export_with_datumaro(root / "datumaro-voc-boxes", "voc", boxes, label_map="source")
    export_with_datumaro(root / "datumaro-voc-rotated", "voc", [boxes[0], rotated_box], label_map="source")
    export_with_datumaro(root / "datumaro-voc-mixed", "voc", [boxes[0], masks[1]], label_map="source")
    export_with_datumaro(root / "datumaro-voc-masks", "voc_instance_segmentation", masks, label_map="source")


def write_supervision_exports(root):
    Image.fromarray(PIXELS).save(image_path := str(root / "a.png"))
    detections = supervision.Detections(BOXES.astype(float), mask=MASKS.copy(), class_id=np.arange(2))
    dataset = supervision.DetectionDataset(CLASS_NAMES, [image_path], {image_path: detections})
    voc, yolo, coco = (root / f"supervision-{name}" for name in ("voc", "yolo", "coco"))
    dataset.as_pascal_voc(f"{voc}/images", f"{voc}/annotations")
    dataset.as_yolo(f"{yolo}/images", f"{yolo}/labels", f"{yolo}/data.yaml")
    # supervision writes a mask with a hole as RLE with iscrowd=1.
    dataset.annotations[image_path].mask[1, 30:35, 60:70] = False
    dataset.as_coco(f"{coco}/images", f"{coco}/annotations.json")


def write_labelme_masks(directory):
    """Write the PNGs with imgviz, as LabelMe's labelme2voc.py does. The road is instance 1 and class 2."""
    for name, values in (("SegmentationClass", [1, 2]), ("SegmentationObject", [2, 1])):
        (directory / name).mkdir(parents=True)
        imgviz.io.lblsave(directory / name / "a.png", np.tensordot(values, MASKS, 1).astype(np.uint8))
    (directory / "JPEGImages").mkdir()
    Image.fromarray(PIXELS).save(directory / "JPEGImages/a.jpg")
    (directory / "class_names.txt").write_text("\n".join(["_background_", *CLASS_NAMES]))


def write_labelme_files(directory):
    bitmap = labelme.utils.img_arr_to_b64(np.ones((30, 40), np.uint8))
    shapes = [
        {"label": "car", "shape_type": "rectangle", "points": [[30, 30], [10, 10]]},
        {"label": "road", "shape_type": "mask", "points": [[49.8, 19.8], [88.8, 48.8]], "mask": bitmap},
    ]
    for name in IMAGE_NAMES["Train"]:
        (image_path := directory / f"{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(image_path)
        labelme.LabelFile().save(str(directory / f"{name}.json"), shapes, image_path.name, *PIXELS.shape[:2])


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(exist_ok=True)
    write_datumaro_exports(output_directory)
    write_supervision_exports(output_directory)
    write_labelme_files(output_directory / "labelme-json")
    write_labelme_masks(output_directory / "labelme-voc")
