import os

import checkouts
import framework_stubs
import pytest
from plain_values import read_epoch, seed_all, to_plain_values
from snippets import get_snippet, run_python
from torch.utils.data import ConcatDataset, DataLoader

from fastload import CachedDataset, DevicePrefetcher, SharedCollate


@pytest.fixture(scope="module")
def framework():
    checkout = os.environ.get("FASTLOAD_MASKRCNN_BENCHMARK")
    return (
        checkouts.load_maskrcnn_benchmark(checkout)
        if checkout
        else framework_stubs.make_maskrcnn_benchmark_stub()
    )


@pytest.fixture
def baseline(framework, source):
    annotations = source.content["annotations"]
    annotations[:] = [annotation for annotation in annotations if type(annotation["segmentation"]) is list]
    source.save()
    return framework.COCODataset(
        str(source.json_path), str(source.directory / "images"), True, framework.augmentation((64, 96), 200)
    )


def test_images_are_cached_before_augmentation(baseline):
    cached = CachedDataset(baseline)
    assert [read_epoch(cached, seed) for seed in range(3)] == [
        read_epoch(baseline, seed) for seed in range(3)
    ]
    assert read_epoch(cached, 0) != read_epoch(cached, 1)
    assert cached.stats().misses == len(baseline)


def test_attributes_for_grouping_and_evaluation_are_forwarded(framework, baseline):
    cached = CachedDataset(baseline)
    assert isinstance(cached, framework.COCODataset)
    assert cached.get_img_info(3) is baseline.get_img_info(3)
    for name in ("id_to_img_map", "contiguous_category_id_to_json_id", "coco"):
        assert getattr(cached, name) is getattr(baseline, name)
    assert cached.stats().misses == 0
    assert ConcatDataset([cached, cached])[len(baseline) + 2][2] == 2


def test_batches_through_workers(framework, baseline, fork_start_method):
    def read_batches(dataset, collate):
        seed_all(0)
        return to_plain_values(list(DataLoader(dataset, 2, shuffle=True, num_workers=2, collate_fn=collate)))

    cached, collate = CachedDataset(baseline), framework.BatchCollator(32)
    assert (
        read_batches(cached, SharedCollate(collate))
        == read_batches(cached, collate)
        == read_batches(baseline, collate)
    )


def test_prefetching(framework, baseline, device, fork_start_method):
    loader = DataLoader(baseline, 2, collate_fn=SharedCollate(framework.BatchCollator(32)), num_workers=1)
    images, targets, indices = next(iter(DevicePrefetcher(loader, device)))
    tensors = images.tensors, targets[1].bbox, targets[1].extra_fields["labels"]
    assert ({tensor.device for tensor in tensors}, indices) == ({device}, (0, 1))
    assert to_plain_values(targets[1].extra_fields["masks"])  # This fails unless they are on the host.
    with pytest.raises(TypeError, match="non_blocking"):
        targets[0].to(device, non_blocking=True)


def test_documented_snippet(framework, baseline, fork_start_method):
    seen = []
    names = {"collator": framework.BatchCollator(32), "model": lambda images, targets: seen.extend(targets)}
    cached = run_python(
        get_snippet("docs/maskrcnn-benchmark.md", "CachedDataset("), dataset=baseline, **names
    )["dataset"]
    assert len(seen) == len(baseline) == cached.stats().entries
