import random

import numpy as np
import pytest
import torch

from fastload.introspection.randomness import RandomGenerators

BIT_GENERATORS = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(0), lambda generator: generator.gauss(0, 1)),
        (np.random.RandomState(0), lambda generator: generator.standard_normal()),
        (np.random.RandomState(np.random.PCG64(0)), lambda generator: generator.standard_normal()),
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator).item()),
        (np.random.PCG64(0), lambda generator: generator.random_raw()),
        *[
            (np.random.Generator(cls(0)), lambda generator: generator.random(dtype=np.float32))
            for cls in BIT_GENERATORS
        ],
    ],
)
def test_every_draw_is_detected_and_can_be_undone(generator, draw):
    generators = RandomGenerators({("rng",): generator})
    for _ in range(2):  # The second draw only consumes a value that the first one buffered.
        snapshot = generators.snapshot_states()
        with generators.preserve_states():
            expected = draw(generator)
        assert generators.find_used_since(snapshot) is None
        assert draw(generator) == expected
        assert generators.find_used_since(snapshot) == "the generator at dataset.rng"
