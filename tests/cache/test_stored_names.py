"""The names in pickle streams are part of the cache format, and do not depend on function names."""

import pickletools

import numpy as np
import pytest
import torch
from cacheable_datasets import assert_identical
from PIL import Image
from torchvision import tv_tensors

from fastload import InstanceMasks
from fastload.cache.serialization.codec import Codec

VALUES_BY_STORED_NAME = {
    "_array": np.arange(3),
    "_buffer": np.arange(3000),
    "_named": range(3),
    "array_subclass": np.rec.array([(1, 2.0)], names="a,b"),
    "image": Image.new("RGB", (2, 2)),
    "masks": tv_tensors.Mask(torch.ones(4, 1024, 1024, dtype=torch.uint8)),
    "object_array": np.array([1, "a"], object),
    "scalar": np.float32(1),
    "tensor": torch.ones(2),
}


@pytest.mark.parametrize("stored_name", VALUES_BY_STORED_NAME)
def test_stream_uses_the_stored_name(stored_name):
    codec, value = Codec(), VALUES_BY_STORED_NAME[stored_name]
    encoded = codec.encode(value)
    assert stored_name in [argument for _, argument, _ in pickletools.genops(encoded.stream)]
    assert_identical(codec.decode(encoded.copy()), value)


def test_instance_masks_keep_their_stored_path():
    encoded = Codec().encode(InstanceMasks.from_numpy(np.eye(3)[None]))
    assert "fastload.core.masks:InstanceMasks" in encoded.names
