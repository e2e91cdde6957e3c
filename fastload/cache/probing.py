"""Selection of the methods to cache, by static analysis and by probe calls when a dataset is wrapped."""

import copy
import inspect
import random
import re
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from fastload.cache.methods import CachedMethod
from fastload.cache.serialization.codec import Codec, Encoded
from fastload.cache.serialization.reduction import UnstorableError
from fastload.introspection.bytecode import find_impure_operation, locate_function
from fastload.introspection.code import is_user_defined
from fastload.introspection.dependencies import UncacheableError
from fastload.introspection.dependency_graph import DependencyGraph
from fastload.introspection.digests import digest_value, get_buffer_view
from fastload.introspection.opened_files import OpenedFiles
from fastload.introspection.randomness import RandomGenerators
from fastload.introspection.replacements import unwrap_replacement
from fastload.introspection.splitting import split_getitem
from fastload.introspection.transforms import get_steps, is_stateless, list_cacheable_prefix_lengths
from fastload.system.fingerprints import digest_bytes

__all__ = ["create_method", "find_loading_methods", "is_worth_caching", "probe_method"]

_LOADER_NAME_PATTERN = re.compile(r"_*(load|read|get|pull|parse|decode)(_|$)")
_HIT_SECONDS, _HIT_BYTES_PER_SECOND = 30e-6, 3e9
_COST_SAMPLE_COUNT = 16
_CONCLUSIVE_SPEEDUP = 10  # Probes that are all this many times slower than a hit need no further samples.


class _LoadCost(NamedTuple):
    seconds: float
    byte_count: int


def is_worth_caching(compute_seconds: float, byte_count: int) -> bool:
    """Return whether a hit of `byte_count` bytes is expected to take less than `compute_seconds`."""
    return compute_seconds > _HIT_SECONDS + byte_count / _HIT_BYTES_PER_SECOND


def create_method(dataset: object, name: str, is_declared: bool) -> CachedMethod:
    """Return a CachedMethod for `dataset.name`. Raise UncacheableError if its code cannot be cached."""
    function = unwrap_replacement(inspect.getattr_static(dataset, name, None))
    if not isinstance(function, FunctionType) or name in getattr(dataset, "__dict__", {}):
        raise UncacheableError(f"{type(dataset).__name__}.{name} is not an instance method in Python")
    split = split_getitem(dataset, function) if name == "__getitem__" and not is_declared else None
    return CachedMethod(dataset, name, function, split, is_declared)


def find_loading_methods(graph: DependencyGraph, dataset: object) -> list[str]:
    """Return the methods that `__getitem__` can reach, that take one index and have a loader's name."""
    names = []
    for name in sorted(filter(_LOADER_NAME_PATTERN.match, graph.names)):
        function = unwrap_replacement(inspect.getattr_static(type(dataset), name, None))
        if isinstance(function, FunctionType):
            code = function.__code__
            required_count = code.co_argcount - len(function.__defaults__ or ())
            if required_count == 2 and re.fullmatch(r"i|idx|index|item|\w*_id[x]?", code.co_varnames[1]):
                names.append(name)
    return names


def probe_method(
    method: CachedMethod, codec: Codec, available_bytes: int, requires_speedup: bool
) -> dict[object, Any]:
    """Call `method` on the first and the last index, and return the results by index.

    Raises:
        UncacheableError: A call is impure, its result cannot be stored, or a hit would not be faster.
    """
    results: dict[object, Any] = {}
    location, costs = locate_function(method.function), []
    for index in _list_probe_indices(method.dataset):
        try:
            inputs = method.dependencies.list_inputs(index)
            with _preserve_state(method.dependencies.dependency_graph, inputs), OpenedFiles() as files:
                observation = method.run_and_observe((index,), {})
                impurity = observation.impurity
                if not impurity and not results:
                    encoded = codec.encode(observation.value).copy()
                    observation = method.run_and_observe((index,), {})
                    impurity = observation.impurity
                    if not impurity and not codec.are_same(encoded, codec.encode(observation.value)):
                        impurity = f"{location} gives different results for one index"
            encoded = codec.encode(observation.value)
        except UnstorableError as error:
            raise UncacheableError(f"{location} returns a value that cannot be stored: {error}") from None
        except Exception:
            continue  # Reading this index raises the error again, as it would without a cache.
        if impurity and not method.dependencies.generators.are_in_use_elsewhere():
            raise UncacheableError(impurity)
        results[index] = observation.value
        costs.append(_LoadCost(observation.seconds, encoded.size))
        evidence, content = method.evidence, digest_value(codec.decode(encoded.copy()))[0]
        evidence.content = digest_bytes(evidence.content + content)
        evidence.identity = digest_bytes(evidence.identity + (b"\0".join(files.paths) or content))
        evidence.opened.update(files.paths)
        evidence.written |= files.written
    if not results and not method.is_declared and method.name != "__getitem__":
        raise UncacheableError(f"{location} fails for the first and the last index")
    if method.split and results:
        _select_cached_prefix(method, list(map(codec.encode, results.values())), codec, available_bytes)
        if method.step_count:
            results = {index: method.run_and_observe((index,), {}).value for index in results}
        _compare_with_dataset(method, results, codec)
    if requires_speedup and costs and not method.step_count and not _is_slower_than_hit(method, codec, costs):
        raise UncacheableError(f"{location} is faster than a cache hit")
    return results


def _is_slower_than_hit(method: CachedMethod, codec: Codec, costs: list[_LoadCost]) -> bool:
    """Return whether the mean load is slower than a hit. `costs` are those of the first and the last index.

    Those two may be atypical, and any one call may be delayed by the scheduler or by cold CPU caches. So
    other indices are timed too, until the total without the slowest call exceeds that of as many hits.
    """
    if all(is_worth_caching(cost.seconds / _CONCLUSIVE_SPEEDUP, cost.byte_count) for cost in costs):
        return True
    costs, indices = list(costs), _sample_indices(method.dataset)
    call_count = len(costs) + len(indices) - 1
    for index in indices:
        with suppress(Exception):  # Reading this index raises the error again.
            with _preserve_state(
                method.dependencies.dependency_graph, method.dependencies.list_inputs(index)
            ):
                observation = method.run_and_observe((index,), {})
            costs.append(_LoadCost(observation.seconds, codec.encode(observation.value).size))
        if method.has_changed_state:
            raise UncacheableError(observation.impurity)
        counted = sorted(costs)[:-1]
        seconds, byte_count = sum(cost.seconds for cost in counted), sum(cost.byte_count for cost in counted)
        if counted and is_worth_caching(seconds / call_count, byte_count // len(counted)):
            return True
    return False


def _sample_indices(dataset: Any) -> Sequence[object]:
    """Return pseudorandom indices. Evenly spaced ones could coincide with a period in the data."""
    population: Sequence[object] = range(len(dataset) if isinstance(dataset, Sized) else 1)
    if hasattr(type(dataset), "keys"):
        population = list(islice(dataset.keys(), 1 << 16))
    return random.Random(0).choices(population, k=_COST_SAMPLE_COUNT)


def _list_probe_indices(dataset: Any) -> Sequence[object]:
    if hasattr(type(dataset), "keys"):
        return list(islice(dataset.keys(), 2))
    count = len(dataset) if isinstance(dataset, Sized) else 1
    return sorted({0, count - 1}) if count else []


@contextmanager
def _preserve_state(graph: DependencyGraph, inputs: list[object]) -> Iterator[None]:
    """Undo a probe's draws and its changes to attributes and containers, such as a lazily opened file."""
    containers: list[Any] = [value for value in graph.sized.values() if isinstance(value, (dict, list, set))]
    containers += _list_mutable_parts(inputs)
    snapshots = [(value, copy.copy(value)) for value in containers if _is_snapshot_cheap(value)]
    try:
        with RandomGenerators(graph.generators).preserve_states():
            yield
    finally:
        for container, snapshot in snapshots:
            if isinstance(container, np.ndarray):
                if container.tobytes() != snapshot.tobytes():
                    container[...] = snapshot
            elif isinstance(container, list):
                container[:] = snapshot
            elif isinstance(container, set):
                container ^= container ^ snapshot
            else:
                for key in container.keys() - snapshot.keys():
                    del container[key]
                container.update(
                    {key: item for key, item in snapshot.items() if container.get(key) is not item}
                )


def _is_snapshot_cheap(value: Sized) -> bool:
    return isinstance(value, np.ndarray) or len(value) <= 1 << 16


def _list_mutable_parts(values: list[object]) -> list[object]:
    """Return the containers in `values` at any depth, and views of the arrays and tensors."""
    visited: dict[int, tuple[object, object]] = {}
    pending = list(values)
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        if isinstance(value, (dict, list, set, tuple)):
            pending += value.values() if isinstance(value, dict) else value
            visited[id(value)] = value, None if isinstance(value, tuple) else value
        else:
            visited[id(value)] = value, get_buffer_view(value)
    return [part for _, part in visited.values() if part is not None]


def _compare_with_dataset(method: CachedMethod, results: dict[object, Any], codec: Codec) -> None:
    """Compare sample mode with the unwrapped dataset, unless an extra run of the tail could have effects."""
    assert method.split
    if method.split.tail_has_other_calls or find_impure_operation(method.function):
        return
    graph = DependencyGraph(method.dataset)
    has_user_transform = any(
        is_user_defined(function) and function is not method.function for _, function in graph.functions
    )
    if has_user_transform or not graph.is_complete or not is_stateless(method.get_transform()):
        return
    dataset: Any = method.dataset
    index, variables = next(iter(results.items()))
    try:
        with _preserve_state(graph, method.dependencies.list_inputs(index)):
            expected = codec.encode(dataset[index]).copy()
        with _preserve_state(graph, method.dependencies.list_inputs(index)):
            actual = codec.encode(method.run_tail(index, codec.decode(codec.encode(variables).copy())))
    except Exception:
        return  # The transform fails in the same way when the sample is read.
    if not codec.are_same(expected, actual) and not RandomGenerators({}).are_in_use_elsewhere():
        raise UncacheableError(
            f"{locate_function(method.function)} returns a different sample from cached values"
        )


def _select_cached_prefix(
    method: CachedMethod, encoded_samples: list[Encoded], codec: Codec, available_bytes: int
) -> None:
    """Cache a leading resize if it shrinks the sample, or if the dataset still fits in `spare_bytes`.

    The choice depends on sizes and not on timing, so that all ranks and runs make the same one.
    """
    sample_count = len(method.dataset) if isinstance(method.dataset, Sized) else available_bytes
    steps = get_steps(method.get_transform())
    for step_count in list_cacheable_prefix_lengths(steps):
        with suppress(Exception):  # The step fails in the same way on every read.
            size = 0
            for encoded in encoded_samples:
                method.apply_steps(steps[:step_count], variables := codec.decode(encoded.copy()))
                size += codec.encode(variables).size
            if size <= sum(
                encoded.size for encoded in encoded_samples
            ) or size * sample_count <= available_bytes * len(encoded_samples):
                method.set_cached_prefix(step_count)
