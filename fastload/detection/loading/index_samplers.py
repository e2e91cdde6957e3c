"""Samplers that repeat or weight the samples of a dataset."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.detection.loading.nested_datasets import MapDataset, is_built_cache, locate_sample
from fastload.detection.loading.planning import hash_integers

__all__ = ["IndexSampler", "RepeatFactorSampler", "count_occurrences", "draw_indices"]


class IndexSampler(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[int]: ...


class RepeatFactorSampler:
    """Repeats the images of rare classes, as LVIS's training does, in a random order.

    A class that occurs in a share `f` of the images has the factor `max(1, sqrt(threshold / f))`. An image
    has the largest factor of its classes. Fractions are rounded at random, and all epochs are equally long.

    Args:
        dataset: The dataset of the loader. Its annotations are read once.
        threshold: The share of images below which a class is repeated.

    Attributes:
        factors: The expected number of times that each image occurs in an epoch.
    """

    def __init__(self, dataset: MapDataset, threshold: float = 0.001) -> None:
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be between 0 and 1, got {threshold}")
        labels = [np.unique(_read_labels(dataset, index)) for index in range(len(dataset))]
        image_counts = np.bincount(np.concatenate([np.empty(0, np.int64), *labels]))
        class_factors = np.sqrt(threshold * len(dataset) / image_counts.clip(1))
        self.factors = np.array([class_factors[image_labels].max(initial=1) for image_labels in labels])

    def __len__(self) -> int:
        return round(float(self.factors.sum()))

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        counts = self.factors.astype(np.int64)
        if extra_count := len(self) - counts.sum():
            # Systematic sampling draws a fixed number of images, each with its fraction as the probability.
            order = rng.permutation(len(counts))
            edges = (self.factors - counts)[order].cumsum()
            points = (rng.random() + np.arange(extra_count)) * edges[-1] / extra_count
            np.add.at(counts, order[edges.searchsorted(points)], 1)
        return map(int, rng.permutation(np.arange(len(counts)).repeat(counts)))


def draw_indices(sampler: IndexSampler, seed: int, epoch: int, dataset_length: int) -> NDArray[np.intp]:
    """Return the sampler's indices for `epoch`, with torch's generators seeded from `seed` and `epoch`.

    A resumed run and all ranks then get the same indices from a sampler that draws from torch.
    """
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    generators = [torch.default_generator]
    if isinstance(own_generator := getattr(sampler, "generator", None), torch.Generator):
        generators.append(own_generator)
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(hash_integers(seed, epoch))
        indices = np.fromiter(sampler, np.intp)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
    if len(indices) != len(sampler):
        raise ValueError(f"the sampler has length {len(sampler)}, but gave {len(indices)} indices")
    if len(invalid := indices[(indices < 0) | (indices >= dataset_length)]):
        raise IndexError(
            f"the sampler gave the index {invalid[0]}, but the dataset has {dataset_length} samples"
        )
    return indices


def count_occurrences(indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return how often each entry's value has occurred before it."""
    order = indices.argsort(kind="stable")
    counts = np.empty_like(indices)
    counts[order] = np.arange(len(indices)) - indices[order].searchsorted(indices[order])
    return counts


def _read_labels(dataset: MapDataset, index: int) -> NDArray[np.int64]:
    member, index = locate_sample(dataset, index)
    return (member.annotations(index) if is_built_cache(member) else member[index]).labels  # type: ignore
