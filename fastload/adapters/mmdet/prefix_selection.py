"""Selecting how many of a pipeline's deterministic steps to cache, by timing them on a few samples."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import cv2
import numpy as np

from fastload.adapters.mmdet.cached_prefix import CachedPrefix, Step
from fastload.adapters.mmdet.framework import Results, copy_results, get_image_path
from fastload.cache.adapter_api import StepCache
from fastload.core.errors import RandomnessError
from fastload.introspection.opened_files import OpenedFiles
from fastload.introspection.randomness import requests_os_entropy
from fastload.introspection.state import DatasetState
from fastload.system.fingerprints import digest_bytes

__all__ = ["SelectedPrefix", "select_prefix"]

_TIME_BUDGET_SECONDS, _MIN_PROBE_SAMPLES, _REPEAT_COUNT = 2, 2, 2
# The longest prefix whose time saved per byte reaches this fraction of the best is selected, since it saves
# more time in total.
_MIN_RELATIVE_EFFICIENCY = 0.95


class SelectedPrefix(NamedTuple):
    prefix: CachedPrefix
    bytes_per_sample: float


class _Measurement(NamedTuple):
    saved_seconds: float
    record_bytes: int


_UNSTORABLE = _Measurement(0, 1 << 40)


def select_prefix(
    steps: Sequence[Step], samples: Iterable[Results], cache: StepCache, dataset_name: str
) -> SelectedPrefix | None:
    """Return the prefix that saves the most time per byte, or None if none saves time or no sample loads."""
    prefixes = [CachedPrefix(steps[: index + 1], cache) for index in range(len(steps))]
    loaded_samples: list[Results] = []
    measurements, deadline = [], time.monotonic() + _TIME_BUDGET_SECONDS
    with _use_one_opencv_thread(), _discard_opened_handles(steps):
        for sample in samples:
            if not _try_loading(steps, sample, is_first=not loaded_samples):
                continue
            loaded_samples.append(sample)
            measurements.append([_measure_prefix(prefix, sample) for prefix in prefixes])
            if len(loaded_samples) >= _MIN_PROBE_SAMPLES and time.monotonic() > deadline:
                break
        if not loaded_samples:
            return None
        saved_seconds, record_bytes = np.mean(measurements, axis=0).T
        efficiency, proposed_count = saved_seconds / record_bytes, 0
        if (best := efficiency.max()) > 0:
            proposed_count = int(np.flatnonzero(efficiency >= _MIN_RELATIVE_EFFICIENCY * best)[-1]) + 1
        # Timing is noisy, so the first selection is stored. Other ranks and later runs need the same keys.
        topic = digest_bytes(prefixes[-1].compute_identity() + dataset_name.encode(errors="replace"))
        if not (step_count := cache.get_or_set_shared_value(topic, proposed_count)):
            return None
        prefix = prefixes[step_count - 1]
        for sample in loaded_samples:  # This detects a change that no digest covers, as in a database.
            if key := prefix.build_key(sample):
                cache.verify_record(key, prefix.compute_changes(copy_results(sample)))
    return SelectedPrefix(prefix, float(record_bytes[step_count - 1]))


def _try_loading(steps: Sequence[Step], sample: Results, is_first: bool) -> bool:
    """Return whether `sample` passes all steps. Training raises its error, if it reads that sample."""
    results = copy_results(sample)
    try:
        for step in steps:
            if is_first and step.is_declared:
                _probe_declared_step(step, results)
            if (output := step.run(results)) is None:
                return False
            results = output
    except RandomnessError:
        raise
    except Exception:
        return False
    finally:
        for step in steps if is_first else ():
            step.state.learn_from_probes()
    return True


def _probe_declared_step(step: Step, results: Results) -> None:
    with OpenedFiles() as first_call:
        is_random = requests_os_entropy(lambda: step.run(copy_results(results)))
    if is_random:
        raise step.build_randomness_error("It seeds a generator of its own.")
    with OpenedFiles() as second_call:
        step.run(copy_results(results))
    # Every sample depends on a file that is read only in the first call, such as a lookup table.
    reopened_paths = {fingerprint.path for fingerprint in second_call.fingerprints}
    step.first_use_digest += b"".join(
        fingerprint.digest
        for fingerprint in first_call.fingerprints
        if fingerprint.path not in reopened_paths
    )


def _measure_prefix(prefix: CachedPrefix, sample: Results) -> _Measurement:
    cache, miss_seconds, hit_seconds, probes = prefix.cache, [], [], []
    for _ in range(_REPEAT_COUNT):
        results, start_time = copy_results(sample), time.perf_counter()
        changes = prefix.compute_changes(results)
        miss_seconds.append(time.perf_counter() - start_time)
        key = prefix.build_key(sample)
        if not (key and (probe := cache.encode_probe(key, changes))):
            return _UNSTORABLE
        probes.append(probe)
        start_time = time.perf_counter()
        prefix.build_key(sample)
        cache.decode_probe(probe)
        hit_seconds.append(time.perf_counter() - start_time)
    if (last_step := prefix.steps[-1]).is_declared and not cache.are_probes_equal(*probes):
        raise last_step.build_randomness_error(f"It returns different results for {get_image_path(sample)}.")
    return _Measurement(min(miss_seconds) - min(hit_seconds), len(probes[-1].stored_bytes))


@contextmanager
def _discard_opened_handles(steps: Sequence[Step]) -> Iterator[None]:
    """Drop the files that steps open inside the block, since forked workers would share their offsets."""
    initial_state = DatasetState([step.transform for step in steps], ())
    try:
        yield
    finally:
        initial_state.learn_from_probes()
        for step in steps:  # Without this, each step would treat the dropped handles as a user's edit.
            step.state.import_state(step.state.export_state())


@contextmanager
def _use_one_opencv_thread() -> Iterator[None]:
    """Match the timing of a worker, and start no OpenCV thread that would be missing after a fork."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
