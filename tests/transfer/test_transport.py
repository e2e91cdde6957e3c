import gc
import os
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from fastload import InstanceMasks, SharedCollate
from fastload.transfer.transport import allocate_outgoing_array

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs memfd"),
    pytest.mark.usefixtures("start_method"),
]
Pair = namedtuple("Pair", "first second")


class GeneratedDataset:
    def __init__(self, make_sample, sample_count):
        self.make_sample, self.sample_count = make_sample, sample_count

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        return self.make_sample(index)


def make_loader(make_sample, sample_count, collate=list, batch_size=1, **kwargs):
    kwargs = {"num_workers": 1, **kwargs}
    return DataLoader(
        GeneratedDataset(make_sample, sample_count), batch_size, collate_fn=SharedCollate(collate), **kwargs
    )


def make_filled_tensor(index):
    return torch.full((100_000 + 30_000 * (index % 3),), index, dtype=torch.int32)


def make_shared_tensor(index):
    array = allocate_outgoing_array((100_000,), np.int32)
    array[:] = index
    return torch.from_numpy(array)


def make_mixed_sample(index):
    generator = torch.Generator().manual_seed(index)
    image = torch.randint(255, (200, 300, 3), dtype=torch.uint8, generator=generator)
    read_only_array = np.arange(50_000.0)
    read_only_array.flags.writeable = False
    return {
        "tensors": [
            image,
            image.permute(2, 0, 1),
            image[::2],
            image[:0],
            torch.tensor(index),
            image.bfloat16(),
        ],
        "arrays": Pair(
            read_only_array, [image.numpy().T, np.array(["a", None]), np.zeros((0, 4)), image.numpy()[::-1]]
        ),
        "boxes": tv_tensors.BoundingBoxes([[1.0, 2, 3, index]], format="XYWH", canvas_size=(9, 8)),
        # torch 2.1 cannot send a sparse tensor between processes.
        "sparse": torch.eye(3) if torch.__version__ < "2.2" else torch.eye(3).to_sparse(),
        "masks": InstanceMasks.from_numpy(image.numpy().T > 99),
        "again": image,
    }


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"], indirect=True)
def test_batches_equal_the_samples_of_the_dataset():
    for index, (actual,) in enumerate(make_loader(make_mixed_sample, 3)):
        expected = make_mixed_sample(index)
        torch.testing.assert_close(actual["tensors"], expected["tensors"], rtol=0, atol=0)
        np.testing.assert_equal(actual["arrays"], expected["arrays"])
        assert actual["tensors"][1].stride() == expected["tensors"][1].stride()
        assert actual["arrays"].first.flags.writeable
        assert (actual["boxes"].format.name, actual["boxes"].canvas_size, actual["boxes"][0, 3]) == (
            "XYWH",
            (9, 8),
            index,
        )
        assert torch.equal(actual["sparse"].to_dense(), torch.eye(3))
        assert np.array_equal(actual["masks"], expected["masks"])
        assert actual["again"] is actual["tensors"][0]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_default_collation_is_torchs(workers):
    data = [(torch.full((200, 200), index), index) for index in range(6)]
    batches = DataLoader(data, 2, collate_fn=SharedCollate(), num_workers=workers)
    torch.testing.assert_close(list(batches), list(DataLoader(data, 2)))


@pytest.mark.parametrize("make_sample", [make_filled_tensor, make_shared_tensor])
@pytest.mark.parametrize("persistent", [False, True])
def test_kept_views_never_change_while_memory_is_reused(make_sample, persistent):
    batches, kept, addresses = (
        make_loader(make_sample, 120, num_workers=2, persistent_workers=persistent),
        [],
        set(),
    )
    rng = np.random.default_rng(0)
    for _ in range(2):
        for index, (tensor,) in enumerate(batches):
            assert (tensor == index).all()
            addresses.add(tensor.data_ptr())
            if rng.random() < 0.1:
                kept.append((index, tensor.numpy()[5:] if index % 2 else tensor[5:]))
    assert all((view == index).all() for index, view in kept)
    assert len(addresses) < len(kept) + 50


def test_keeping_every_batch_takes_few_descriptors():
    descriptor_count = len(os.listdir("/proc/self/fd"))
    kept = [tensor for batch in make_loader(make_filled_tensor, 600, batch_size=20) for tensor in batch]
    assert [int(tensor[-1]) for tensor in kept] == list(range(600))
    assert len(os.listdir("/proc/self/fd")) < descriptor_count + 10


def test_abandoned_passes_release_their_memory():
    batches = make_loader(make_shared_tensor, 50, persistent_workers=True)
    assert len({next(iter(batches))[0].data_ptr() for _ in range(40)}) < 10


def test_nothing_stays_mapped_after_the_loader():
    for _ in range(3):
        assert sum(map(len, make_loader(make_filled_tensor, 4))) == 4
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert "fastload-batches" not in maps.read()


def test_a_block_is_not_reused_while_a_forked_process_holds_it():
    batches, (read_descriptor, write_descriptor) = iter(make_loader(make_shared_tensor, 90)), os.pipe()
    (first,), (second,) = next(batches), next(batches)
    if not (child := os.fork()):
        del second  # The parent still holds this batch.
        os.read(read_descriptor, 1)
        os._exit(int(first.numpy().any()))
    address = first.data_ptr()
    del first
    assert address not in {next(batches)[0].data_ptr() for _ in range(40)}
    os.write(write_descriptor, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert (second == 1).all()
    assert address in {tensor.data_ptr() for (tensor,) in batches}


def make_closure(index):
    return lambda: index


def test_a_batch_that_cannot_be_sent_raises_and_does_not_hang():
    with pytest.raises(Exception, match="local object"):
        list(make_loader(make_closure, 2, timeout=30))


def test_small_arrays_of_every_dtype_are_unchanged():
    shapes, dtypes = [(), (0, 4), (3, 5)], ["?", "u1", ">i4", "f8", "c8", "M8[s]", "U3", "O"]
    arrays = [np.ones(shape, "i8").astype(dtype) for shape in shapes for dtype in dtypes]
    arrays += [np.arange(6).reshape(2, 3).T, np.frombuffer(b"read-only", np.uint8)]
    (batch,) = DataLoader(arrays, len(arrays), num_workers=1, collate_fn=SharedCollate(list))
    for actual, expected in zip(batch, arrays, strict=True):
        assert np.array_equal(actual, expected)
        assert (actual.dtype.kind, actual.flags.writeable, actual.flags.aligned) == (
            expected.dtype.kind,
            True,
            True,
        )


def read_from_inner_loader(index):
    return list(make_loader(make_filled_tensor, 2, num_workers=0))[index][0]


def test_a_loader_inside_a_worker_gives_plain_batches():
    assert [int(tensor[0]) for (tensor,) in make_loader(read_from_inner_loader, 2)] == [0, 1]
