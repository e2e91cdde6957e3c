"""Other ways to get detection batches onto a device."""

import random
from functools import partial

import numpy as np
import torch

from fastload.augmentation.transforms import Resize
from fastload.torch_utils.nested_batches import map_leaves


def move_batch(batch, device, **kwargs):
    return map_leaves(lambda leaf: leaf.to(device, **kwargs) if torch.is_tensor(leaf) else leaf, batch)


def prefetch_on_side_stream(batches, device):
    """Yield each batch while the next is copied on a side stream, as the usual prefetch loop does."""
    if device.type != "cuda":
        yield from batches
        return
    copy_stream, pending_batches = torch.cuda.Stream(device), []
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            pending_batches.append(move_batch(batch, device, non_blocking=True))
        if len(pending_batches) > 1:
            yield pending_batches.pop(0)
        torch.cuda.current_stream(device).wait_stream(copy_stream)
    yield from pending_batches


class PlainDali:
    """Files or pixels, and source-size masks, are in memory. DALI does the rest, and prefetches by 3."""

    def __init__(self, dataset, batch_size, device, size, thread_count, is_decoded=False):
        from nvidia.dali import Pipeline, fn, types

        self.batch_size, self.count, on_gpu = batch_size, len(dataset), device.type == "cuda"
        self.samples = []
        for index in range(len(dataset)):
            shape = Resize(size, max_size=size * 5 // 3)(
                sample := dataset[index], np.random.default_rng()
            ).image.shape
            file = sample.image if is_decoded else np.frombuffer(dataset.read_encoded(index)[0], np.uint8)
            self.samples.append((file, sample.masks.to_numpy()[..., None], np.float32(shape[:2])))
        self.pipeline = Pipeline(batch_size, thread_count, device.index, prefetch_queue_depth=3)
        with self.pipeline:
            layouts = ["HWC" * is_decoded, "FHWC", ""]
            images, masks, sizes = fn.external_source(
                self._sample_batch, num_outputs=3, layout=layouts, no_copy=True
            )
            if not is_decoded:
                images = fn.decoders.image(
                    images, device="mixed" if on_gpu else "cpu", adjust_orientation=False
                )
            # Flipping first touches fewer pixels.
            flip = partial(fn.flip, horizontal=fn.random.coin_flip())
            images, masks = (flip(node.gpu() if on_gpu else node) for node in (images, masks))
            self.pipeline.set_outputs(
                fn.resize(images, size=sizes),
                fn.resize(masks, size=sizes, interp_type=types.INTERP_NN, antialias=False),
            )
        self.pipeline.build()

    def _sample_batch(self):
        return tuple(map(list, zip(*random.sample(self.samples, self.batch_size), strict=True)))

    def __iter__(self):
        for _ in range(round(self.count / self.batch_size)):
            yield [list(map(torch.from_dlpack, outputs)) for outputs in self.pipeline.run()]
