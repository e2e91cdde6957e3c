"""Conversion of samples and batches to plain values that compare with ==."""

import random
from enum import Enum

import numpy as np
import torch
import xxhash
from PIL import Image

CLASSES = ("dog", "car", "brush")


def seed_all(seed):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def read_epoch(dataset, seed=0):
    seed_all(seed)
    return [to_plain_values(dataset[index]) for index in range(len(dataset))]


def to_plain_values(value):
    if isinstance(value, torch.Tensor):
        return type(value).__name__, to_plain_values(value.numpy()), to_plain_values(vars(value))
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
    if isinstance(value, Image.Image):
        return to_plain_values(np.asarray(value))
    if any(cls.__name__ == "BitmapMasks" for cls in type(value).__mro__):
        return "BitmapMasks", value.height, value.width, to_plain_values(value.masks)
    if isinstance(value, Enum):
        return value
    if isinstance(value, dict):
        return {key: to_plain_values(item) for key, item in value.items() if key != "dataset"}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [to_plain_values(item) for item in value]
    return (type(value).__name__, to_plain_values(vars(value))) if hasattr(value, "__dict__") else value
