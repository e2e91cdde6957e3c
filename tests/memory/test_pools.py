import multiprocessing
import os
from collections import deque

import numpy as np
import pytest
import torch
from generated_coco import make_random_masks

from fastload import InstanceMasks
from fastload.memory import mask_pool
from fastload.memory.buffer_pool import BufferPool
from fastload.memory.mask_pool import MaskPool

MEGABYTE_SHAPE = (1 << 20,)


def make_masks(seed, max_count=6):
    rng = np.random.default_rng(seed)
    return make_random_masks(rng, rng.integers(2, max_count), *rng.integers(200, 300, 2))


def expand_random_masks(pool, seed):
    return pool.expand(InstanceMasks.from_numpy(make_masks(seed)))


def test_memory_is_reused_only_when_nothing_refers_to_it():
    pool = BufferPool()
    array = pool.allocate(MEGABYTE_SHAPE, np.uint8)
    array[:] = 7
    storage = torch.from_numpy(array[100:200].view(np.int16))[3:].untyped_storage()
    del array
    other = pool.allocate(MEGABYTE_SHAPE, np.uint8)
    assert not other.any()
    del storage
    assert (pool.allocate(MEGABYTE_SHAPE, np.uint8) == 7).all()


def test_pool_size_is_bounded_by_recent_demand():
    pool, rng, in_use = BufferPool(), np.random.default_rng(0), deque(maxlen=8)
    pool.allocate((500 << 20,), np.uint8)
    for size in rng.integers(1 << 16, 1 << 22, 5000):
        in_use.append(pool.allocate((size,), np.uint8))
    in_use.clear()
    blocks = [*pool._free_list._free_blocks, *pool._free_list._released_blocks]
    assert len(blocks) <= 9
    assert sum(block.size for block in blocks) < 9 * 1.2 * (1 << 22)


@pytest.mark.parametrize("has_pagemap", [True, False])
def test_reused_mask_buffers_have_no_stale_pixels(monkeypatch, has_pagemap):
    if not has_pagemap:
        monkeypatch.setattr(mask_pool, "_kernel_reports_writes", lambda: False)
    pool, kept = MaskPool(BufferPool()), deque(maxlen=3)
    for seed in range(60):
        kept.append((seed, expand_random_masks(pool, seed)))
        assert all(np.array_equal(dense, make_masks(kept_seed)) for kept_seed, dense in kept)
    assert not pool._has_seen_user_write


def test_masks_that_were_drawn_together_are_erased():
    pool = MaskPool(BufferPool())
    for seed in range(12):
        masks = make_masks(seed, max_count=200)
        assert np.array_equal(pool.expand(InstanceMasks.from_numpy(masks)), masks)


def write_by_system_call(dense):
    with open(__file__, "rb", buffering=0) as file:
        file.readinto(dense[0, 7])


@pytest.mark.parametrize(
    "write",
    [
        lambda dense: dense.reshape(-1)[:1].fill(9),
        lambda dense: dense.reshape(-1)[-1:].fill(9),
        lambda dense: torch.from_numpy(dense).add_(1),
        write_by_system_call,
    ],
)
def test_a_user_write_does_not_appear_in_later_masks(write):
    pool = MaskPool(BufferPool())
    for _ in range(3):
        dense = expand_random_masks(pool, 0)
        assert np.array_equal(dense, make_masks(0))
        write(dense)
        del dense


def test_masks_kept_by_a_forked_child_never_change():
    pool, context = MaskPool(BufferPool()), multiprocessing.get_context("fork")
    kept, reused = [expand_random_masks(pool, 0)], context.Event()

    def check_after_reuse():
        assert reused.wait(30)
        assert np.array_equal(kept[0], make_masks(0))

    child = context.Process(target=check_after_reuse)
    child.start()
    kept.clear()
    pool.expand(InstanceMasks.from_numpy(1 - make_masks(0)))
    reused.set()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts Linux file descriptors")
def test_keeping_every_batch_does_not_run_out_of_file_descriptors():
    pool, masks = MaskPool(BufferPool()), InstanceMasks.from_numpy(make_masks(0))
    descriptor_count = len(os.listdir("/proc/self/fd"))
    kept = [pool.expand(masks) for _ in range(400)]
    assert len(os.listdir("/proc/self/fd")) - descriptor_count < 200
    assert np.array_equal(kept[-1], kept[0])
