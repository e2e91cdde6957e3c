"""CachedDataset's call mode, and its cost where it gains little. Spot checks are included, at 1%."""

import os
import random
import time
from functools import partial

import cv2
import numpy as np
import xxhash
from common import (
    distinct_budgets,
    exhaust_iterable,
    format_ratio,
    format_target_cells,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)
from PIL import Image
from plain_datasets import TinyDataset, lower_spot_check_rate

from fastload import CachedDataset
from fastload.system.memfd import create_memory_file

SHARD_COUNT = 300


def read_with_opencv(path):
    return cv2.imread(path)


def read_with_pillow(path):
    return np.array(Image.open(path).convert("RGB"))


class AugmentedImages:
    """A dataset that draws a random number before it loads, which selects call mode."""

    def __init__(self, decode):
        self.paths, self.decode = sorted(map(str, (get_coco_directory() / "images").iterdir())), decode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        is_flipped = random.random() < 0.5
        image = cv2.resize(self.load_image(index), (640, 640))
        return (cv2.flip(image, 1) if is_flipped else image).astype(np.float32) / 255

    def load_image(self, index):
        return self.decode(self.paths[index])


class CountingImages(AugmentedImages):
    """Its loading method has a side effect, so only the decoder is cached."""

    load_count = 0

    def load_image(self, index):
        self.load_count += 1
        return self.decode(self.paths[index])


class DictImages(AugmentedImages):
    def __init__(self, decode):
        super().__init__(decode)
        self.images = list(map(decode, self.paths))

    def load_image(self, index):
        return self.images[index].copy()


class SharedImages(DictImages):
    """A lower bound for a hit: it reads the pixels from a memory file and computes their checksum."""

    def __init__(self, decode):
        super().__init__(decode)
        self.file, self.offsets = open(create_memory_file("floor"), "ab", buffering=0), []  # noqa: SIM115
        for image in self.images:
            self.offsets.append(self.file.tell())
            self.file.write(image.data)

    def load_image(self, index):
        image = np.empty_like(self.images[index])
        os.preadv(self.file.fileno(), [image], self.offsets[index])
        xxhash.xxh3_64_intdigest(image)
        return image


class DecodedPillowImages(DictImages):
    """A lower bound for a cached Pillow decoder: decoding is free, but the dataset's other calls remain."""

    def __init__(self):
        super().__init__(lambda path: Image.open(path).copy())

    def load_image(self, index):
        Image.open(self.paths[index]).close()
        return np.array(self.images[index].convert("RGB"))


class ForwardingDataset:
    """A lower bound for any wrapper in Python: it only forwards the index."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


class TinyCalls(TinyDataset):
    def __getitem__(self, index):
        return self.load_row(index), random.random()

    def load_row(self, index):
        return np.full(16, index, np.float32)


class Shards:
    def __init__(self, directory):
        self.directory = directory

    def __len__(self):
        return 2 * SHARD_COUNT

    def __getitem__(self, index):
        row_index, shard_index = divmod(index, SHARD_COUNT)
        return np.array(np.load(self.directory / f"{shard_index}.npy", mmap_mode="r")[row_index])


class InMemoryImages(DictImages):
    """A dataset on which a cache can save no time."""

    def __getitem__(self, index):
        return cv2.resize(self.images[index], (random.choice([608, 640]),) * 2).astype(np.float32) / 255


def read_samples(dataset):
    exhaust_iterable(map(dataset.__getitem__, range(len(dataset))))


def wrap_and_fill(dataset, **kwargs):
    read_samples(
        cached := lower_spot_check_rate(CachedDataset(dataset, max_bytes=next(distinct_budgets), **kwargs))
    )
    return cached


def time_epochs(**datasets):
    return measure_interleaved(
        {name: partial(time_call, read_samples, dataset) for name, dataset in datasets.items()}
    )


def write_shards(directory):
    np.save(directory / "0.npy", np.ones((7000, 4096), np.uint8).cumsum(axis=1, dtype=np.uint8))
    for index in range(1, SHARD_COUNT):
        (directory / f"{index}.npy").hardlink_to(directory / "0.npy")
    time.sleep(0.1)
    return Shards(directory)


def benchmark_calls(scratch_directory):
    rows = []
    for library, decode in (("OpenCV", read_with_opencv), ("Pillow", read_with_pillow)):
        method, decoder = wrap_and_fill(AugmentedImages(decode)), wrap_and_fill(CountingImages(decode))
        floors = {"method_floor": SharedImages(decode)}
        floors["decoder_floor"] = DecodedPillowImages() if library == "Pillow" else floors["method_floor"]
        timings = time_epochs(dict=DictImages(decode), method=method, decoder=decoder, **floors)
        for name in ("method", "decoder"):
            title = f"{library}, cached {name}: speed over a dict with a copy"
            floor = format_ratio(timings["dict"] / timings[f"{name}_floor"])
            rows.append([title, *format_target_cells(timings["dict"] / timings[name], 0.9), floor])
    timings = time_epochs(plain=TinyCalls(), cached=wrap_and_fill(TinyCalls(), methods=["load_row"]))
    added_microseconds = 1e6 * (timings["cached"] - timings["plain"]) / len(TinyCalls())
    rows.append(
        ["Added to a cached call", *format_target_cells(added_microseconds, 30, at_most=True, unit=" µs"), ""]
    )
    print_table(["Call mode", "Measured", "Target", "Floor"], rows)


def benchmark_overheads(scratch_directory):
    def time_first_epoch(dataset):
        return time_call(read_samples, CachedDataset(dataset, max_bytes=next(distinct_budgets)))

    datasets = {
        "Images in memory": InMemoryImages(read_with_opencv),
        "Memory-mapped shards": write_shards(scratch_directory),
        "Tiny samples": TinyDataset(),
        "JPEG files, cached method": AugmentedImages(read_with_opencv),
        "JPEG files, cached decoder": CountingImages(read_with_pillow),
    }
    rows = []
    for title, dataset in datasets.items():
        timings = measure_interleaved(
            {
                "plain": partial(time_call, read_samples, dataset),
                "forwarded": partial(time_call, read_samples, ForwardingDataset(dataset)),
                "warm": partial(time_call, read_samples, wrap_and_fill(dataset)),
                "filling": partial(time_first_epoch, dataset),
            }
        )
        warm, filling = timings["plain"] / timings["warm"], timings["filling"] / timings["plain"]
        forwarded = format_ratio(timings["plain"] / timings["forwarded"])
        filling_cells = format_target_cells(filling, 1.25, at_most=True)
        rows.append([title, *format_target_cells(warm, 0.97), forwarded, *filling_cells])
    warm_columns = ["Warm speed", "Target", "A wrapper that only forwards"]
    print_table(["Over the unwrapped dataset", *warm_columns, "Time of the filling epoch", "Target"], rows)


if __name__ == "__main__":
    run_parts([benchmark_calls, benchmark_overheads], "numpy", "pillow")
