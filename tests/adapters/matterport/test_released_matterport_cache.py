"""A cache that commit ac267e0 wrote must still open. Never regenerate the fixture.

It holds three generated images and their masks, padded to 128 by 128 pixels.
"""

from pathlib import Path

import msgspec
import numpy as np
import pytest
from generated_coco import run_command
from plain_values import to_plain_values
from real_mrcnn import Coco, make_config, model, utils
from released_caches import extract_fixture

from fastload import InstanceMasks
from fastload.adapters.matterport import accelerate
from fastload.adapters.matterport.stages import Resized
from fastload.cache.serialization.codec import Codec, Encoded
from fastload.storage.lmdb_store import LmdbStore

CONFIG = make_config(IMAGE_MIN_DIM=128, IMAGE_MAX_DIM=128, USE_MINI_MASK=False)


@pytest.fixture(autouse=True)
def _extract_cache(tmp_path, monkeypatch):
    extract_fixture("matterport-ac267e0.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_released_cache_is_intact():
    result = run_command("verify", "cache")
    assert (result.exit_code, "are intact" in result.output) == (0, True)


def test_released_records_decode_to_resized_samples():
    (data_path,) = Path("cache").absolute().glob("*/data.mdb")
    baseline, store, codec = Coco(Path("source")), LmdbStore(data_path), Codec()
    # A record can use only types that the codec has encoded.
    codec.encode(Resized._make([InstanceMasks.from_numpy(np.ones((1, 2, 2)))] * len(Resized._fields)))
    for index in range(3):
        key = msgspec.msgpack.encode((0, ("resized", index, "square", 128, 128, 0)))
        (stream, names, _), arrays = store.read(key)
        _, sample = codec.decode(Encoded(stream, names, arrays))
        image, window, scale, padding, _ = utils.resize_image(
            baseline.load_image(index), 128, 128, 0, "square"
        )
        masks = utils.resize_mask(baseline.load_mask(index)[0], scale, padding)
        assert type(sample) is Resized
        assert np.array_equal(sample.image, image)
        assert np.array_equal(np.moveaxis(sample.masks.to_numpy(), 0, 2), masks)
        assert (sample.foreground, sample.class_ids.tolist(), sample.mini_masks) == (True, [1, 2], None)
        assert (sample.original_shape, sample.window, sample.scale) == ((96, 128, 3), window, scale)


def test_released_cache_opens_and_is_filled_again(caplog):
    """The cache key covers the code of `Stages`, which has changed, so no released record is a hit."""
    baseline, accelerated = Coco(Path("source")), accelerate(Coco(Path("source")), CONFIG, "cache")
    for index in [*range(3)] * 2:
        actual, expected = (
            model.load_image_gt(dataset, CONFIG, index) for dataset in (accelerated, baseline)
        )
        assert to_plain_values(actual) == to_plain_values(expected)
    assert (accelerated.stats().misses, accelerated.stats().hits) == (3, 3)
    assert "caching in memory" not in caplog.text
