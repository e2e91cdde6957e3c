"""CachedDataset around a dataset like that of torchvision's Penn-Fudan finetuning tutorial.

This script uses only public names, so PYTHONPATH can select an older checkout of fastload to compare with.
"""

from functools import partial

import numpy as np
import torch
from common import (
    exhaust_iterable,
    format_ratio,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)
from PIL import Image
from pycocotools.coco import COCO
from torchvision import tv_tensors
from torchvision.io import read_image
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from fastload import CachedDataset

IMAGE_COUNT = 170  # The size of Penn-Fudan.
WARM_UP_HIT_COUNT = 5000  # After this many hits, the spot-check rate is near its final 1%.


class IdMaskDataset(torch.utils.data.Dataset):
    """Pairs of PNG files: an image, and a mask whose pixels are instance ids, with 0 for the background."""

    def __init__(self, directory, transforms):
        self.image_paths = sorted(map(str, (directory / "images").iterdir()))
        self.mask_paths = sorted(map(str, (directory / "masks").iterdir()))
        self.transforms = transforms

    def __len__(self):
        return len(self.image_paths)

    def __getitem__(self, index):
        image = tv_tensors.Image(read_image(self.image_paths[index]))
        id_mask = read_image(self.mask_paths[index])
        instance_ids = id_mask.unique()[1:]
        masks = (id_mask == instance_ids.view(-1, 1, 1)).to(torch.uint8)
        boxes = masks_to_boxes(masks)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(image.shape[1:])),
            "masks": tv_tensors.Mask(masks),
            "labels": torch.ones(len(masks), dtype=torch.int64),
            "image_id": index,
            "area": (boxes[:, 2:] - boxes[:, :2]).prod(dim=1),
            "iscrowd": torch.zeros(len(masks), dtype=torch.int64),
        }
        return self.transforms(image, target)


def write_png_pairs(directory):
    source_directory = get_coco_directory()
    coco = COCO(source_directory / "instances.json")
    for name in ("images", "masks"):
        (directory / name).mkdir()
    for image_id in sorted(coco.imgToAnns)[:IMAGE_COUNT]:
        image = Image.open(source_directory / "images" / coco.imgs[image_id]["file_name"]).convert("RGB")
        id_mask = np.zeros(image.size[::-1], np.uint8)
        for instance_id, annotation in enumerate(coco.imgToAnns[image_id][:255], 1):
            id_mask[coco.annToMask(annotation) > 0] = instance_id
        image.save(directory / "images" / f"{image_id}.png")
        Image.fromarray(id_mask).save(directory / "masks" / f"{image_id}.png")


def read_samples(dataset):
    exhaust_iterable(dataset[index] for index in range(len(dataset)))


def assert_same_samples(cached, dataset):
    for index in range(len(dataset)):
        torch.manual_seed(index)
        expected = dataset[index]
        torch.manual_seed(index)
        torch.testing.assert_close(cached[index], expected, atol=0, rtol=0)


def benchmark_tutorial_dataset(scratch_directory):
    write_png_pairs(scratch_directory)
    steps = [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    dataset, cached = IdMaskDataset(scratch_directory, v2.Compose(steps)), None

    def wrap_and_fill():
        nonlocal cached
        cached = CachedDataset(IdMaskDataset(scratch_directory, v2.Compose(steps)))
        read_samples(cached)

    read_samples(dataset)
    first_epoch_seconds = time_call(wrap_and_fill)
    assert_same_samples(cached, dataset)
    previous_hit_count = 0
    # The hit count stops growing if this version of fastload does not cache the dataset.
    while previous_hit_count < (hit_count := cached.stats().hits) < WARM_UP_HIT_COUNT:
        previous_hit_count = hit_count
        read_samples(cached)
    timings = measure_interleaved(
        {
            "unwrapped": partial(time_call, read_samples, dataset),
            "cached": partial(time_call, read_samples, cached),
        }
    )
    header = ["Dataset", "Unwrapped, images/s", "`CachedDataset`", "Ratio", "First epoch", "Cache, MB"]
    row = [
        "PNG images and id masks",
        *(len(dataset) / elapsed for elapsed in timings.values()),
        format_ratio(timings["unwrapped"] / timings["cached"]),
        format_ratio(timings["unwrapped"] / first_epoch_seconds),
        cached.stats().bytes / 1e6,
    ]
    print_table(header, [row])


if __name__ == "__main__":
    run_parts([benchmark_tutorial_dataset], "torch", "torchvision")
