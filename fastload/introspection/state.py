"""Detection of changes to a dataset, which ignores the internal state that loading itself changes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TypeVar

from fastload.introspection.dependency_graph import CONTENT, DependencyGraph, Path, Reference
from fastload.introspection.digests import digest_value
from fastload.system.fingerprints import digest_bytes

__all__ = ["ChangeDetector", "DatasetState", "digest_parts"]

_MAX_REFERENCES, _MAX_CONTAINERS, _MAX_SAMPLERS = 160, 48, 16
_CODE_TYPES = (type, BuiltinFunctionType, FunctionType, ModuleType)
# Pickle and `typing` add these members to a class on first use.
_LAZY_CLASS_MEMBERS = ("__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")

_T = TypeVar("_T")


class DatasetState:
    """The in-memory state that a dataset's samples depend on, summarised in `digest`.

    The digest excludes internal state that loading changes, such as counters, memoized results and files
    that are opened on first use.
    """

    _detector: "ChangeDetector"

    def __init__(self, dataset: object, excluded: Collection[tuple[int, object]]) -> None:
        self._dataset, self._excluded = dataset, excluded
        self._internal_paths: set[Path] = set()
        self._set_on_first_use: set[Path] = set()
        self._edits: dict[Path, object] = {}
        self.dependency_graph = DependencyGraph(dataset, excluded, max_value_count=math.inf)
        self._baseline = self.dependency_graph.parts
        self._unused_memoized_functions = [
            function
            for function in self.dependency_graph.memoized_functions
            if not function.cache_info().currsize
        ]
        self._initial_keys = {
            path: set(container)
            for path, container in self.dependency_graph.sized.items()
            if _is_small_dict(container)
        }
        self._reset_detectors()
        self.digest = self._base_digest = digest_parts(self._baseline.items())

    def import_state(self, exported_state: tuple[bytes, set[Path]]) -> None:
        """Adopt the digest and the internal paths that `export_state` returned in another process."""
        self._base_digest, self._internal_paths = exported_state
        self.digest = self._base_digest
        self._reset_detectors()

    def export_state(self) -> tuple[bytes, set[Path]]:
        return self.digest, self._internal_paths

    def learn_from_probes(self) -> None:
        """Classify everything that the probe loads changed as internal state. Call this after the probes."""
        after = DependencyGraph(self._dataset, self._excluded, max_value_count=math.inf)
        changed = _find_changed_paths(self._baseline, after.parts)
        # Data that loading extends or annotates stays in the digest with its initial value.
        counters = {path for path in changed if not _is_data(path, self._baseline.get(path))}
        converted = self._find_converted_paths(changed)
        counters -= converted
        kept_parts = ((path, part) for path, part in self._baseline.items() if not _is_under(path, counters))
        self.digest = self._base_digest = digest_parts(kept_parts)
        self._internal_paths = {path[:-1] if path[-1:] == (CONTENT,) else path for path in changed} - {()}
        self._set_on_first_use = converted | {path for path in changed if self._baseline.get(path) == "None"}
        self._close_handles(after)
        self._reset_detectors()

    def is_probably_unchanged(self) -> bool:
        """Check for changes within microseconds. This misses most edits inside large containers."""
        return self._detector.is_unchanged()

    def is_unchanged(self) -> bool:
        """Check all the data for changes. The code is not checked."""
        graph = self.dependency_graph
        for path, value in graph.digested_values.items():
            if not self._is_internal(path) and digest_value(value)[0] != graph.parts[path]:
                return False
        return all(self._is_internal(path) for path in self._full_detector.find_changed_paths())

    def accept_changes_by_load(self) -> None:
        """Classify the changes since the last check as internal state. Call this after a load."""
        if self._detector.is_unchanged():
            return
        changed = self._detector.find_changed_paths()
        # An attribute that loading never assigns was set by another thread, for example in `set_epoch`.
        if any(isinstance(path[-1], str) and not self._may_assign(path) for path in changed if path):
            return
        self._set_on_first_use |= {path for path in changed if self._baseline.get(path) == "None"}
        self._set_on_first_use |= self._find_converted_paths(changed)
        self._internal_paths |= changed - {()} - self._detector.find_equal_reassignments()
        self._detector = ChangeDetector(self.dependency_graph, self._is_watched, is_limited=True)

    def refresh(self, excluded: Collection[tuple[int, object]]) -> None:
        """Rebuild the dependency graph, and update `digest`."""
        # The user has assigned these paths, so they are no longer internal.
        self._internal_paths -= self._detector.find_changed_paths() & self._set_on_first_use
        self._excluded = excluded
        self.dependency_graph = DependencyGraph(self._dataset, excluded, max_value_count=math.inf)
        parts = self.dependency_graph.parts
        changed = [path for path in _find_changed_paths(self._baseline, parts) if not self._is_internal(path)]
        # A user's edit stays in the digest after loading has converted its value.
        self._edits = {path: part for path, part in self._edits.items() if self._is_internal(path)}
        self._edits.update({path: parts.get(path) for path in changed})
        edits = sorted(self._edits.items(), key=repr)
        self.digest = digest_bytes(self._base_digest + digest_parts(edits)) if edits else self._base_digest
        self._reset_detectors()

    def _reset_detectors(self) -> None:
        self._detector = ChangeDetector(self.dependency_graph, self._is_watched, is_limited=True)
        self._full_detector = ChangeDetector(self.dependency_graph, self._is_watched, is_limited=False)

    def _find_converted_paths(self, changed: set[Path]) -> set[Path]:
        """Return the attributes whose type loading changed, as in `self.size = pair(self.size)`.

        A counter never changes its type, so these attributes are settings.
        """
        return {
            reference.path
            for reference in self.dependency_graph.references
            if reference.path in changed
            and isinstance(reference.path[-1], str)
            and reference.value is not None
            and type(reference.read(reference.owner, reference.key)) is not type(reference.value)
        }

    def _may_assign(self, path: Path) -> bool:
        return (
            path[-1] in self.dependency_graph.assigned
            or path in self.dependency_graph.sized
            or path in self.dependency_graph.samplers
            or path in self.dependency_graph.class_dicts
        )

    def _is_internal(self, path: Path) -> bool:
        return _is_under(path, self._internal_paths)

    def _is_watched(self, path: Path) -> bool:
        return path in self._set_on_first_use or not self._is_internal(path)

    def _close_handles(self, after: DependencyGraph) -> None:
        """Discard the handles that the probes opened, since forked workers would share their file offsets."""
        for function in self._unused_memoized_functions:
            function.cache_clear()
        opened = {path[:length] for path in after.opaque for length in range(len(path) + 1)}
        assigned_paths = {
            reference.path for reference in self.dependency_graph.references if reference.value is not None
        }
        owners = {
            id(reference.owner)
            for reference in after.references
            if reference.path in opened and reference.path not in assigned_paths
        }
        # Restore all attributes of the owner, because a flag or an offset may belong to the handle.
        for reference in self.dependency_graph.references:
            if id(reference.owner) in owners and isinstance(reference.owner, dict):
                reference.owner[reference.key] = reference.value
        for path, keys in self._initial_keys.items():
            if id(owner := self.dependency_graph.sized[path]) in owners:
                for key in owner.keys() - keys:
                    del owner[key]


class ChangeDetector:
    """A snapshot of the references in a dependency graph, arranged to be compared in a few calls.

    With `is_limited`, only the references that are nearest to the dataset are compared.
    """

    def __init__(self, graph: DependencyGraph, is_watched: Callable[[Path], bool], is_limited: bool) -> None:
        def get_priority(reference: Reference) -> tuple[bool, bool, int]:
            return len(reference.path) > 1, reference.key not in graph.names, len(reference.path)

        references = [
            reference
            for reference in graph.references
            if is_watched(reference.path) and _can_change(reference)
        ]
        references.sort(key=get_priority)
        self._references = (
            references[: _MAX_REFERENCES + sum(len(reference.path) == 1 for reference in references)]
            if is_limited
            else references
        )
        self._groups = []
        for read in {reference.read for reference in self._references}:
            owners, keys = zip(
                *((item.owner, item.key) for item in self._references if item.read is read), strict=True
            )
            self._groups.append((read, owners, keys, list(map(read, owners, keys))))
        max_count = _MAX_CONTAINERS if is_limited else None
        self._sized = _select_nearest(graph.sized, is_watched, max_count)
        self._ordered_dicts = _select_nearest(graph.ordered_dicts, is_watched, max_count)
        self._class_dicts = _select_nearest(graph.class_dicts, is_watched, max_count)
        self._keys = list(map(list, self._ordered_dicts.values()))
        self._class_lengths = list(map(len, self._class_dicts.values()))
        self._member_counts = list(map(_count_class_members, self._class_dicts.values()))
        self._samplers = _select_nearest(graph.samplers, is_watched, _MAX_SAMPLERS if is_limited else None)
        self._lengths = list(map(len, self._sized.values()))
        self._samples = [sampler() for sampler in self._samplers.values()]
        self._values = [reference.read(reference.owner, reference.key) for reference in self._references]

    def is_unchanged(self) -> bool:
        if list(map(len, self._sized.values())) != self._lengths:
            return False
        if self._keys and list(map(list, self._ordered_dicts.values())) != self._keys:
            return False
        if (class_lengths := list(map(len, self._class_dicts.values()))) != self._class_lengths:
            if list(map(_count_class_members, self._class_dicts.values())) != self._member_counts:
                return False
            self._class_lengths = class_lengths
        for read, owners, keys, values in self._groups:
            if not all(map(is_, map(read, owners, keys), values)):
                return False
        return not self._samplers or [sampler() for sampler in self._samplers.values()] == self._samples

    def find_equal_reassignments(self) -> set[Path]:
        """Return the attributes that refer to a new object with an equal value."""
        return {
            reference.path
            for reference, value in zip(self._references, self._values, strict=True)
            if isinstance(reference.path[-1], str)  # A list item may have been removed.
            and type(value) in (int, float, str, tuple)
            and (current := reference.read(reference.owner, reference.key)) is not value
            and digest_value(current)[0] == digest_value(value)[0]
        }

    def find_changed_paths(self) -> set[Path]:
        changed: set[Path] = set()
        for (path, container), length in zip(self._sized.items(), self._lengths, strict=True):
            if len(container) != length and path[-1:] == ("__dict__",):
                changed.update((*path[:-1], name) for name in list(container)[length:])
            elif len(container) != length:
                changed.add(path)
        for reference, value in zip(self._references, self._values, strict=True):
            if (
                not _is_under(reference.path, changed)
                and reference.read(reference.owner, reference.key) is not value
            ):
                changed.add(reference.path)
        for (path, container), keys in zip(self._ordered_dicts.items(), self._keys, strict=True):
            if list(container) != keys:
                changed.add(path)
        for (path, members), count in zip(self._class_dicts.items(), self._member_counts, strict=True):
            if _count_class_members(members) != count:
                changed.add(path)
        samples = zip(self._samplers.items(), self._samples, strict=True)
        return changed | {path for (path, sampler), sample in samples if sampler() != sample}


def _can_change(reference: Reference) -> bool:
    # Class members that are code are not watched, because file readers are replaced during a load.
    is_code = isinstance(reference.value, _CODE_TYPES) and "__class__" in reference.path
    return not (is_code or isinstance(reference.owner, tuple))


def _count_class_members(members: Mapping[str, object]) -> int:
    return len(members.keys() - _LAZY_CLASS_MEMBERS)


def _select_nearest(
    values: dict[Path, _T], is_watched: Callable[[Path], bool], max_count: int | None
) -> dict[Path, _T]:
    return {path: values[path] for path in sorted(filter(is_watched, values), key=len)[:max_count]}


def _find_changed_paths(before: dict[Path, object], after: dict[Path, object]) -> set[Path]:
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}


def _is_under(path: Path, roots: set[Path]) -> bool:
    return bool(roots) and any(path[:length] in roots for length in range(1, len(path) + 1))


def _is_data(path: Path, part: object) -> bool:
    return path[-1:] in ((CONTENT,), ("keys",)) or (isinstance(part, tuple) and part[0] == "dict")


def _is_small_dict(container: object) -> bool:
    return isinstance(container, dict) and len(container) <= 1000


def digest_parts(parts: Iterable[tuple[Path, object]]) -> bytes:
    return digest_bytes(repr(list(parts)).encode(errors="surrogatepass"))
