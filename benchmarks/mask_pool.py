"""MaskPool by itself, compared with clearing a pooled buffer before drawing the same masks."""

from collections import deque
from functools import partial

import numpy as np
from common import format_ratio, get_coco_directory, measure_interleaved, print_table, run_parts, time_call
from peers import compute_resized_size

from fastload import DetectionDataset
from fastload.detection.building.build import build_cache
from fastload.memory.buffer_pool import BufferPool
from fastload.memory.mask_pool import MaskPool, find_source_masks

LIVE_RESULT_COUNT = 8  # Two prefetched batches of 4.
PAGE_BYTES = 4096


def expand_into_cleared_buffer(buffer_pool, masks):
    return masks.to_numpy(buffer_pool.allocate(masks.shape, np.uint8))


def expand_all_masks(expand, all_masks, reads_pages):
    live_results = deque(maxlen=LIVE_RESULT_COUNT)
    for masks in all_masks:
        live_results.append(dense := expand(masks))
        if reads_pages:
            dense.ravel()[::PAGE_BYTES].sum()


def benchmark_mask_pool(scratch_directory):
    build_cache(get_coco_directory() / "instances.json", scratch_directory / "cache", decoded="none")
    dataset = DetectionDataset(scratch_directory / "cache")
    source_masks = (dataset.annotations(index).masks for index in range(len(dataset)))
    all_masks = [masks.resize(compute_resized_size(*masks.size)) for masks in source_masks if masks]
    expanders = {
        "cleared": partial(expand_into_cleared_buffer, BufferPool()),
        "mask pool": MaskPool(BufferPool()).expand,
    }
    largest_masks = max(all_masks, key=lambda masks: np.prod(masks.shape))
    is_pool_active = find_source_masks(expanders["mask pool"](largest_masks)) is not None
    assert is_pool_active, "MaskPool fell back to plain buffers, so both columns would time the same code"
    for expand in expanders.values():
        assert all(np.array_equal(expand(masks), masks.to_numpy()) for masks in all_masks)
        expand_all_masks(expand, all_masks, reads_pages=True)  # This fills the pool.
    rows = []
    for title, reads_pages in (("Reads nothing", False), ("Reads a byte of every page", True)):
        timings = measure_interleaved(
            {
                name: partial(time_call, expand_all_masks, expand, all_masks, reads_pages)
                for name, expand in expanders.items()
            }
        )
        microseconds = [1e6 * elapsed / len(all_masks) for elapsed in timings.values()]
        rows.append([title, *microseconds, format_ratio(timings["cleared"] / timings["mask pool"])])
    print_table(["Consumer", "Clearing a pooled buffer, µs an image", "`MaskPool`", "Ratio"], rows)


if __name__ == "__main__":
    run_parts([benchmark_mask_pool], "numpy")
