"""A cache that commit ac267e0 wrote must still open. Never regenerate the fixture.

It holds the results of `PIPELINE` for three generated images, with paths relative to the archive's root.
"""

import sys
from pathlib import Path

import cv2
import mmcv
import mmdet
import numpy as np
import PIL
import pytest
from generated_coco import run_command
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope
from plain_values import read_epoch, to_plain_values
from released_caches import extract_fixture

from fastload.adapters.mmdet import CompactMasks, FastloadDataset
from fastload.cache.serialization.codec import Codec, Encoded
from fastload.storage.lmdb_store import LmdbStore
from fastload.system.fingerprints import digest_bytes

PIPELINE = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_mask": True}]
CONFIG = {
    "type": "CocoDataset",
    "metainfo": {"classes": ("dog", "car")},
    "data_root": "source",
    "ann_file": "instances.json",
    "data_prefix": {"img": "images/"},
    "pipeline": PIPELINE,
}
# The cache key covers these versions. The fixture was written in the stack `onedl`.
HAS_FIXTURE_VERSIONS = sys.version_info[:2] == (3, 14) and [
    module.__version__ for module in (mmdet, mmcv, cv2, PIL, np)
] == ["3.5.1", "2.3.6", "4.11.0", "13.1.0", "2.5.5"]


@pytest.fixture(autouse=True)
def _extract_cache(tmp_path, monkeypatch):
    extract_fixture("mmdet-ac267e0.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastload.adapters.mmdet.prefix_selection._MIN_RELATIVE_EFFICIENCY", -np.inf)
    init_default_scope("mmdet")


def test_released_cache_is_intact():
    result = run_command("verify", "cache")
    assert (result.exit_code, "are intact" in result.output) == (0, True)


def test_released_records_decode_to_compact_masks():
    baseline, codec = DATASETS.build(CONFIG), Codec()
    codec.encode(FastloadDataset(CONFIG, max_bytes=0)[0])  # A record can use only types that the codec knows.
    store = LmdbStore(Path("cache/records/data.mdb").absolute())
    for index in range(3):
        fields, arrays = store.read(b"s" + digest_bytes(f"source/images/{index}.png".encode()))
        _, _, _, stream, names, _ = fields
        _, changed = codec.decode(Encoded(stream, names, arrays))
        assert type(changed["gt_masks"]) is CompactMasks
        assert np.array_equal(
            changed["img"][:, :, ::-1], (np.arange(36864).reshape(96, 128, 3) + index) % 251
        )
        for key in ("gt_masks", "gt_bboxes", "gt_bboxes_labels"):
            assert to_plain_values(changed[key]) == to_plain_values(baseline[index][key])


def test_released_cache_serves_correct_samples():
    cached = FastloadDataset(CONFIG, "cache")
    assert read_epoch(cached) == read_epoch(cached) == read_epoch(DATASETS.build(CONFIG))
    stats = cached.pipeline.cached_prefix.cache.stats()
    assert stats.hits + stats.misses == 6
    assert stats.hits >= 3


@pytest.mark.skipif(not HAS_FIXTURE_VERSIONS, reason="the cache key differs with these library versions")
def test_released_records_are_all_hits():
    cached = FastloadDataset(CONFIG, "cache")
    assert read_epoch(cached) == read_epoch(DATASETS.build(CONFIG))
    stats = cached.pipeline.cached_prefix.cache.stats()
    assert (stats.hits, stats.misses) == (3, 0)
