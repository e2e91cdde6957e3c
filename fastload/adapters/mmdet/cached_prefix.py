"""The deterministic prefix of a pipeline, served from the cache."""

import io
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from operator import is_
from typing import Any, NamedTuple

import cv2
import mmcv
import PIL

from fastload.adapters.mmdet.framework import Results, Transform, get_image_path
from fastload.adapters.mmdet.shortcuts import find_edits, run_step
from fastload.adapters.mmdet.steps import get_step_name, is_known_deterministic, reads_local_files
from fastload.cache.adapter_api import CacheKey, ComputeResult, StepCache
from fastload.core.errors import RandomnessError
from fastload.introspection.code import digest_framework_checkouts
from fastload.introspection.randomness import RandomGenerators
from fastload.introspection.state import DatasetState
from fastload.system.fingerprints import digest_bytes

__all__ = ["CachedPrefix", "Changes", "Step"]

# mmyolo passes the dataset itself in each sample.
_KEYS_NEVER_READ = frozenset({"dataset"})
# No known step reads these keys, and a dataset may sample its texts randomly.
_KEYS_NOT_READ_BY_KNOWN_STEPS = _KEYS_NEVER_READ | {"sample_idx", "text", "texts"}

Changes = tuple[list[str], Results]
"""The keys of the output, and its new or changed values. Records store this as a plain tuple."""


class _PickledStep(NamedTuple):
    transform: Transform
    exported_state: Any
    first_use_digest: bytes


class Step:
    """A transform, with a digest of its settings and code that is updated after any edit."""

    def __init__(self, transform: Transform) -> None:
        self.transform, self.is_declared = transform, not is_known_deterministic(transform)
        self.state = DatasetState([transform], ())
        self.first_use_digest = b""
        """The digests of the files that the transform reads only in its first call."""

    def __getstate__(self) -> _PickledStep:
        return _PickledStep(self.transform, self.state.export_state(), self.first_use_digest)

    def __setstate__(self, pickled: _PickledStep) -> None:
        Step.__init__(self, pickled.transform)
        self.state.import_state(pickled.exported_state)
        self.first_use_digest = pickled.first_use_digest

    def refresh_state(self) -> None:
        """Detect edits even inside large containers, which is too slow for `compute_identity`."""
        if not self.state.is_unchanged():
            self.state.refresh(())

    def compute_identity(self) -> bytes:
        if not self.state.is_probably_unchanged():
            self.state.refresh(())
        # `state` does not cover BitmapMasks or mmcv, whose edits must invalidate the cached masks too.
        edits = find_edits(self.transform)
        return self.state.digest + self.first_use_digest + (repr(edits).encode() if edits else b"")

    def run(self, results: Results) -> Results | None:
        # Known steps are checked for randomness too, since users edit their copy of mmdet.
        generators = RandomGenerators(self.state.dependency_graph.generators)
        initial_states = generators.snapshot_states()
        try:
            output = run_step(self.transform, results)
        finally:
            self.state.accept_changes_by_load()
        generator_name = generators.find_used_since(initial_states)
        if generator_name and not generators.are_in_use_elsewhere():
            raise self.build_randomness_error(f"It draws from {generator_name}.")
        return output

    def build_randomness_error(self, evidence: str) -> RandomnessError:
        """Return the error for a random step. `evidence` is a sentence that states what was observed."""
        name = get_step_name(self.transform)
        if self.is_declared:
            return RandomnessError(
                f"{name} is declared deterministic, but is random. {evidence} "
                "A cache would repeat one of its results, so remove it from `deterministic`"
            )
        return RandomnessError(
            f"your copy of {name} is random. {evidence} "
            "A cache would repeat one of its results, so move that change into a subclass"
        )


class CachedPrefix:
    def __init__(self, steps: Sequence[Step], cache: StepCache) -> None:
        self.steps, self.cache = steps, cache
        self._transforms = [step.transform for step in steps]
        self._has_declared_step = any(step.is_declared for step in steps)
        self._unread_keys = _KEYS_NEVER_READ if self._has_declared_step else _KEYS_NOT_READ_BY_KNOWN_STEPS

    def is_prefix_of(self, transforms: Sequence[Transform]) -> bool:
        """Return whether `transforms` still starts with `steps`, and none of them has been made random."""
        if len(transforms) < len(self.steps) or not all(map(is_, self._transforms, transforms)):
            return False
        return all(step.is_declared or is_known_deterministic(step.transform) for step in self.steps)

    def compute_identity(self) -> bytes:
        """Return the part of the cache key that is the same for all samples."""
        libraries = f"{cv2.__version__} {PIL.__version__} {mmcv.__version__} {mmcv.image.io.imread_backend}"
        environment = (libraries + digest_framework_checkouts()).encode()
        return b"".join([environment, *(step.compute_identity() for step in self.steps)])

    def build_key(self, results: Results) -> CacheKey | None:
        """Return None if `results` holds a value that cannot be pickled."""
        inputs = _serialize_value(
            {key: value for key, value in results.items() if key not in self._unread_keys}
        )
        if inputs is None:
            return None
        identity = digest_bytes(self.compute_identity() + inputs)
        return CacheKey(get_image_path(results) or identity.hex(), identity)

    def __call__(self, results: Results) -> Results | None:
        if (cache_key := self.build_key(results)) is None:
            changes = self.compute_changes(results)
        else:
            changes = self.cache.load_result(
                cache_key, lambda: self._compute_outcome(results), self._has_declared_step
            )
        if changes is None:
            return None
        keys, changed = changes
        forwarded = {key: results[key] for key in self._unread_keys if key in results}
        return forwarded | {key: changed[key] if key in changed else results[key] for key in keys}

    def compute_changes(self, results: Results) -> Changes | None:
        """Run the steps, and return None if one of them drops the sample.

        Only changes are stored, since unchanged polygons would take as long to read as the image.
        """
        forwarded = {key: results[key] for key in self._unread_keys if key in results}
        inputs = {key: _serialize_value(value) for key, value in results.items() if key not in forwarded}
        for step in self.steps:
            if (output := step.run(results)) is None:
                return None
            results = output
        keys = [key for key in results if key not in forwarded or results[key] is not forwarded[key]]
        return keys, {
            key: results[key]
            for key in keys
            if inputs.get(key) is None or inputs[key] != _serialize_value(results[key])
        }

    def _compute_outcome(self, results: Results) -> ComputeResult:
        # `exists` also records the file as a dependency, in case a user's step opens it from C code.
        is_local = os.path.exists(get_image_path(results)) and all(map(reads_local_files, self._transforms))
        return ComputeResult(self.compute_changes(results), is_local)


def _serialize_value(value: object) -> bytes | None:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 4)
    pickler.fast = True  # With the pickler's memo, the bytes would depend on the identity of equal objects.
    with suppress(Exception):
        pickler.dump(value)
        return stream.getvalue()
    return None
