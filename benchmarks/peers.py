"""Other ways to load the same batches. Each yields lists of (CHW uint8 image, boxes, dense masks, id)."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from fastload.system.resources import count_usable_cores

BATCH_SIZE, SIZE, MAX_SIZE, JITTER_SIZE = 4, 800, 1333, 1024


def make_coco_detection(directory, transforms=None):
    return CocoDetection(directory / "images", directory / "instances.json", transforms=transforms)


def compute_resized_size(height, width, side=SIZE, max_side=MAX_SIZE):
    short, long = side, int(side * max(height, width) / min(height, width))
    if long > max_side:
        short, long = int(max_side * short / long), max_side
    return (long, short) if width <= height else (short, long)


class Torchvision:
    """Transforms run on uint8 tensors, which is faster than on PIL images."""

    def __init__(self, directory, *steps):
        dataset = make_coco_detection(directory, v2.Compose([v2.ToImage(), *steps]))
        keys = ("boxes", "labels", "masks", "image_id")
        self.dataset = wrap_dataset_for_transforms_v2(dataset, target_keys=keys)

    @classmethod
    def with_resize_and_flip(cls, directory, flip=0.5):
        return cls(directory, v2.Resize(SIZE, max_size=MAX_SIZE), v2.RandomHorizontalFlip(flip))

    @classmethod
    def with_jitter(cls, directory, scale_range=(0.1, 2.0), flip=0.5):
        scale = v2.ScaleJitter((JITTER_SIZE, JITTER_SIZE), scale_range)
        return cls(directory, scale, _crop_and_pad, v2.RandomHorizontalFlip(flip))

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, target = self.dataset[index]
        masks = target.get("masks", torch.zeros((0, *image.shape[1:]), dtype=torch.uint8))
        return image, target.get("boxes", torch.zeros((0, 4))), masks, target["image_id"]


def _crop_and_pad(image, target):
    """v2.RandomCrop(pad_if_needed=True) would pad both sides first, and so copy more."""
    height, width = (min(length, JITTER_SIZE) for length in image.shape[1:])
    image, target = v2.RandomCrop((height, width))(image, target)
    if "boxes" in target:
        boxes = target["boxes"]
        keep = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        if not keep.all():
            target |= {
                key: tv_tensors.wrap(target[key][keep], like=target[key]) for key in ("boxes", "masks")
            }
            target["labels"] = target["labels"][keep]
    return v2.Pad([0, 0, JITTER_SIZE - width, JITTER_SIZE - height])(image, target)


class CachedOpenCv:
    """Decoded images and dense masks in a dict. It flips before it enlarges, and copies nothing twice."""

    def __init__(self, directory, flip=0.5):
        source, self.flip, self.cache = make_coco_detection(directory), flip, {}
        for index, (image, annotations) in enumerate(source):
            masks = [np.ascontiguousarray(source.coco.annToMask(annotation)) for annotation in annotations]
            boxes = np.array([annotation["bbox"] for annotation in annotations], np.float32).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            self.cache[index] = np.array(image), boxes, masks, source.ids[index]

    def __len__(self):
        return len(self.cache)

    def __getitem__(self, index):
        return resize_and_flip(*self.cache[index], self.flip)


def resize_and_flip(image, boxes, masks, image_id, flip_probability):
    height, width = compute_resized_size(*image.shape[:2])
    boxes = boxes * np.array([width / image.shape[1], height / image.shape[0]] * 2, np.float32)
    flip = random.random() < flip_probability
    if flip:
        image = cv2.flip(image, 1)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    dense = np.empty((len(masks), height, width), np.uint8)
    for mask, out in zip(masks, dense, strict=True):
        cv2.resize(cv2.flip(mask, 1) if flip else mask, (width, height), out, 0, 0, cv2.INTER_NEAREST)
    return (
        torch.from_numpy(image).permute(2, 0, 1),
        torch.from_numpy(boxes),
        torch.from_numpy(dense),
        image_id,
    )


def make_data_loader(dataset, worker_count, batch_size=BATCH_SIZE, collate=list):
    kwargs = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
    return DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate, **kwargs)


class SpdlLoader:
    def __init__(self, dataset, threads):
        self.dataset, self.threads = dataset, threads

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        order = random.sample(range(len(self.dataset)), len(self.dataset))
        pipeline = (
            PipelineBuilder()
            .add_source(order)
            .aggregate(BATCH_SIZE)
            .pipe(lambda indices: [self.dataset[index] for index in indices], concurrency=self.threads)
            .add_sink(2)
            .build(num_threads=self.threads)
        )
        with pipeline.auto_stop():
            yield from pipeline


class LitData:
    """Chunks of decoded images, with dense or bit-packed masks. The rest is the OpenCV peer's."""

    def __init__(self, cached_opencv, directory, is_packed, flip=0.5):
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        from litdata.streaming import Cache

        self.directory, self.is_packed, self.flip = str(directory), is_packed, flip
        directory.mkdir()
        writer = Cache(self.directory, chunk_bytes="64MB")
        for index, (image, boxes, masks, image_id) in cached_opencv.cache.items():
            dense = np.array(masks, np.uint8).reshape(-1, *image.shape[:2])
            stored = np.packbits(dense, axis=2) if is_packed else dense
            writer[index] = {"image": image, "boxes": boxes, "masks": stored, "id": image_id}
        writer.done()
        writer.merge()

    def transform_item(self, item):
        image, masks = item["image"], item["masks"]
        masks = np.unpackbits(masks, axis=2, count=image.shape[1]) if self.is_packed else masks
        return resize_and_flip(image, item["boxes"], masks, item["id"], self.flip)

    def make_dataset(self, shuffle):
        from litdata import StreamingDataset

        return StreamingDataset(
            self.directory, shuffle=shuffle, batch_decode=1, transform=self.transform_item
        )

    def make_loader(self, worker_count):
        from litdata import StreamingDataLoader

        return StreamingDataLoader(
            self.make_dataset(True), batch_size=BATCH_SIZE, num_workers=worker_count, collate_fn=list
        )


class Floor:
    """A lower bound: per image, one OpenCV resize and one pass over the masks, in preallocated memory."""

    def __init__(self, samples, side=SIZE, max_side=MAX_SIZE, files=None):
        """`samples` are pairs of an image and its number of masks. With `files`, it also decodes."""
        self.samples, self.sides, self.files = samples, (side, max_side), files
        max_bytes = max(
            (3 + mask_count) * np.prod(compute_resized_size(*image.shape[:2], side, max_side))
            for image, mask_count in samples
        )
        self.buffers = [np.ones(max_bytes, np.uint8) for _ in range(count_usable_cores())]

    def process_shard(self, thread_index):
        for index in range(thread_index, len(self.samples), len(self.buffers)):
            image, count = self.samples[index]
            if self.files:
                image = cv2.imdecode(self.files[index], cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
            height, width = compute_resized_size(*image.shape[:2], *self.sides)
            if height < len(image):
                image.max()  # This resize skips pixels, and one with antialiasing has to read them all.
            out = self.buffers[thread_index][: (3 + count) * height * width]
            cv2.resize(image, (width, height), out[: 3 * height * width].reshape(height, width, 3))
            out[3 * height * width :].fill(0)

    def __iter__(self):
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        with ThreadPoolExecutor(len(self.buffers)) as pool:
            yield from pool.map(self.process_shard, range(len(self.buffers)))
        cv2.setNumThreads(threads)
