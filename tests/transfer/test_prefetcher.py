import dataclasses
import gc
import signal
import threading
import time
import weakref
from collections import defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from generated_coco import list_fastload_threads
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from fastload import DevicePrefetcher, InstanceMasks
from fastload.transfer.copy_stream import CopyStream
from fastload.transfer.upload import Uploader

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class FrozenContainer:
    content: object


class RandomDataset:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(())


def test_batches_arrive_in_order_every_epoch():
    prefetcher = DevicePrefetcher([None, 1, "two", [3]], "cpu")
    assert list(prefetcher) == list(prefetcher) == [None, 1, "two", [3]]
    assert list(DevicePrefetcher([], "cpu")) == []
    assert not list_fastload_threads()


def test_tensors_move_and_containers_keep_their_types():
    one = torch.ones(1)
    batch = Pair([FrozenContainer(one), "text"], defaultdict(list, key=(one, 5)))
    uploader = Uploader(torch.device("meta"))  # A second device that every machine has.
    moved = uploader.finish(uploader.start(batch))
    assert moved.first[0].content.is_meta
    assert moved.second["key"][0].is_meta
    assert (moved.first[1], moved.second["key"][1], moved.second["new"]) == ("text", 5, [])
    assert batch.first[0].content is batch.second["key"][0] is one


def test_depth_batches_are_prefetched_while_the_consumer_works():
    fetched, has_reached_depth = [], threading.Event()

    def generate_batches():
        for number in range(100):
            fetched.append(number)
            if number == 3:
                has_reached_depth.set()
            yield number

    for _ in DevicePrefetcher(generate_batches(), "cpu", depth=3):
        assert has_reached_depth.wait(10)
        time.sleep(0.05)
        break
    assert fetched == [0, 1, 2, 3]
    assert not list_fastload_threads()


def test_an_exception_arrives_after_the_batches_before_it():
    def generate_then_raise():
        yield from range(3)
        raise KeyError("batch 3")

    delivered = []
    with pytest.raises(KeyError, match="batch 3") as caught:
        delivered.extend(DevicePrefetcher(generate_then_raise(), "cpu"))
    assert delivered == [0, 1, 2]
    assert caught.traceback[-1].name == "generate_then_raise"
    assert not list_fastload_threads()


@pytest.mark.parametrize("worker_count", [0, 1])
def test_a_seeded_run_is_unchanged(worker_count, start_method):
    def run_loop(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(RandomDataset(), 2, shuffle=True, num_workers=worker_count))
        return [(batch.tolist(), torch.rand(()).item()) for _ in range(2) for batch in loader]

    assert run_loop(lambda loader: DevicePrefetcher(loader, "cpu")) == run_loop(lambda loader: loader)


def test_an_abandoned_pass_takes_no_batch_from_the_next():
    class SharedIteratorLoader:
        """Shares one iterator between passes, as a DataLoader with persistent workers does."""

        def __iter__(self):
            self.numbers = iter(range(6))
            return (time.sleep(0.01) or next(self.numbers) for _ in range(6))

    prefetcher = DevicePrefetcher(SharedIteratorLoader(), "cpu")
    abandoned = iter(prefetcher)
    next(abandoned)
    assert list(prefetcher) == list(range(6))


def test_length_and_attributes_are_forwarded_to_the_loader():
    loader = DataLoader(range(10), 4)
    prefetcher = DevicePrefetcher(loader, "cpu")
    prefetcher.timeout = 5
    assert (len(prefetcher), prefetcher.dataset, loader.timeout) == (3, range(10), 5)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="is absent"):
        DevicePrefetcher([], "cuda:99")
    with pytest.raises(ValueError, match="depth"):
        DevicePrefetcher([], "cpu", depth=0)


class MovableFields:
    """Like detectron2's Instances, its `to` takes only a device and leaves some fields on the host."""

    def __init__(self, boxes, on_host, inner=None):
        self.boxes, self.on_host, self.inner = boxes, on_host, inner

    def to(self, device):
        return MovableFields(self.boxes.to(device), self.on_host, self.inner and self.inner.to(device))


def test_objects_move_themselves_and_small_tensors_share_a_copy(monkeypatch):
    boxes = tv_tensors.BoundingBoxes(torch.rand(2, 4), format="XYXY", canvas_size=(5, 6))
    masks, array = InstanceMasks.from_numpy(np.ones((2, 5, 6))), np.ones(2)
    sequence = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    batch = [MovableFields(torch.ones(2), torch.ones(2), MovableFields(boxes, None)) for _ in range(20)]
    copies, copy_to_device = [], CopyStream._copy_to_device
    monkeypatch.setattr(
        CopyStream,
        "_copy_to_device",
        lambda copy_stream, staged: copies.append(staged.dtype) or copy_to_device(copy_stream, staged),
    )
    uploader = Uploader(torch.device("meta"))
    upload = uploader.start((batch, masks, array, sequence, torch.ones(1 << 20)))
    (moved, *_), moved_masks, moved_array, moved_sequence, _ = uploader.finish(upload)
    assert (moved.boxes.is_meta, moved.on_host.is_cpu, moved_array is array) == (True, True, True)
    assert (moved_sequence.data.is_meta, moved_sequence.batch_sizes.is_cpu) == (True, True)
    inner = moved.inner.boxes
    assert (type(inner), inner.is_meta, inner.canvas_size) == (tv_tensors.BoundingBoxes, True, (5, 6))
    assert (type(moved_masks), moved_masks.device_plan.bits.is_meta) == (InstanceMasks, True)
    assert copies.count(torch.float32) == 2
    assert {id(moved.boxes), id(inner), id(moved_masks.device_plan.bits)} <= set(map(id, upload.tensors))


def test_a_generator_that_draws_from_a_global_generator_is_read_on_the_callers_thread():
    def run_loop(wrap):
        torch.manual_seed(0)
        batches = wrap(torch.rand(()) for _ in range(10))
        return [(time.sleep(0.002), batch.item(), torch.rand(()).item()) for batch in batches]

    assert run_loop(lambda loader: DevicePrefetcher(loader, "cpu")) == run_loop(iter)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_the_state_is_that_of_the_last_batch_delivered(worker_count, start_method):
    loader_class = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make_prefetcher():
        return DevicePrefetcher(loader_class(range(20), 2, num_workers=worker_count), "cpu", depth=3)

    batches, resumed = iter(prefetcher := make_prefetcher()), make_prefetcher()
    assert [next(batches)[0] for _ in range(3)] == [0, 2, 4]
    time.sleep(0.1)
    batches.close()
    resumed.load_state_dict(prefetcher.state_dict())
    assert [batch[0] for batch in resumed] == list(range(6, 20, 2))
    assert len(list(resumed)) == 10
    assert not hasattr(DevicePrefetcher([], "cpu"), "state_dict")


def test_an_interrupt_leaves_no_thread_and_no_batch():
    references = []

    def generate_batches():
        for number in range(100):
            references.append(weakref.ref(batch := torch.ones(1)))
            if number == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.1)
            yield batch

    with pytest.raises(KeyboardInterrupt):
        deque(DevicePrefetcher(generate_batches(), "cpu"), maxlen=0)
    gc.collect()
    assert not list_fastload_threads()
    assert not any(reference() is not None for reference in references)


def test_a_state_dict_error_is_raised_only_when_the_state_is_requested():
    prefetcher = DevicePrefetcher(type("Loader", (list,), {"state_dict": lambda _: 1 / 0})([1, 2]), "cpu")
    for _ in prefetcher:
        with pytest.raises(ZeroDivisionError):
            prefetcher.state_dict()
    assert list(prefetcher) == [1, 2]
