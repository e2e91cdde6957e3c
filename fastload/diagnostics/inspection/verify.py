"""Validates a cache's records, and compares a detection cache with its source."""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from fastload.core.errors import CacheError, SourceError
from fastload.detection.cache_format import CACHE_KIND, INDEX_KEY, CacheIndex, encode_annotations
from fastload.readers.formats import open_source
from fastload.readers.reader import Reader
from fastload.readers.text import escape_control_characters
from fastload.storage import records
from fastload.storage.cache_directory import CacheDirectory, read_cache_kind
from fastload.storage.lmdb_store import LmdbStore, has_valid_tree
from fastload.storage.parallel_writer import get_process_context
from fastload.storage.records import BadRecordError
from fastload.system.resources import count_usable_cores

__all__ = ["VerificationResult", "verify_cache"]

_RECORD_NAMES = {b"a": "annotations", b"e": "image file", b"p": "pixels"}


class VerificationResult(NamedTuple):
    errors: list[str]
    success_message: str
    repair_advice: str


class _SampleError(NamedTuple):
    sample_index: int
    message: str


def verify_cache(path: Path) -> VerificationResult:
    """Validate every checksum of the cache at `path`. For a detection cache, check the source files too."""
    if (cache_kind := read_cache_kind(path) or CACHE_KIND) != CACHE_KIND:
        CacheDirectory(path, cache_kind).check_has_no_other_content()
        return _verify_stores(sorted(path.glob("*/data.mdb")))
    store = CacheDirectory(path, cache_kind).open()
    sample_errors = _find_corrupt_samples(store)
    cache_index = CacheIndex.from_record(store.read(INDEX_KEY), path.absolute())
    sample_errors += _find_changed_samples(cache_index)
    label_files, image_files = cache_index.annotation_files, cache_index.image_files
    errors = [
        f"{label_files.get_path(index)} has changed"
        for index in label_files.find_changed()
        if index < cache_index.file_offsets[0]
    ]
    if errors:
        # If the source cannot be read any more, only the changed files are reported.
        with suppress(OSError, SourceError):
            errors += _compare_labels(store, cache_index, sample_errors)
    messages = defaultdict[int, list[str]](list)
    for index, message in sample_errors:
        messages[index].append(message)
    errors += [
        f"sample {index} ({image_files.get_name(index)}): {'; '.join(messages[index])}"
        for index in sorted(messages)
    ]
    if any(os.path.exists(image_files.get_path(index)) for index in range(len(cache_index))):
        success_message = f"{len(cache_index):,} samples are intact, and the source is unchanged"
    else:
        success_message = f"{len(cache_index):,} samples are intact, and its images are absent"
    return VerificationResult(
        list(map(escape_control_characters, errors)),
        success_message,
        "run `fastload build-cache` again, which rebuilds only those samples",
    )


def _verify_stores(paths: list[Path]) -> VerificationResult:
    errors, record_count = [], 0
    for path in paths:
        if has_valid_tree(path):
            store = LmdbStore(path)
            record_count += store.count_entries()
            errors += [
                f"{path}: the record {key.hex()} fails its checksum" for key in store.find_corrupt_keys()
            ]
        else:
            errors.append(f"{path} is truncated, or its LMDB tree is corrupt")
    return VerificationResult(
        errors,
        f"{record_count:,} records are intact",
        "those samples will be loaded again when they are used",
    )


def _find_corrupt_samples(store: LmdbStore) -> list[_SampleError]:
    """Validate the records in subprocesses, because a wrong length in the LMDB tree causes SIGBUS."""
    shard_count, advice = count_usable_cores(), "Run `fastload build-cache` again"
    try:
        with ProcessPoolExecutor(shard_count, get_process_context()) as pool:
            shards = pool.map(partial(_verify_shard, store, shard_count), range(shard_count))
            store.check_integrity()
            return [error for shard in shards for error in shard]
    except BadRecordError as error:
        raise CacheError(f"{store} is corrupt, and its index cannot be read: {error}. {advice}") from error
    except BrokenProcessPool as error:
        raise CacheError(f"{store} is corrupt: its LMDB tree is invalid. {advice}") from error


def _verify_shard(store: LmdbStore, shard_count: int, shard_index: int) -> list[_SampleError]:
    cache_index = CacheIndex.from_record(store.read(INDEX_KEY), store.path.parent)
    start, stop = (len(cache_index) * boundary // shard_count for boundary in (shard_index, shard_index + 1))
    indices_by_key: dict[bytes, list[int]] = defaultdict(list)
    for index in range(start, stop):
        for key in filter(None, cache_index.get_keys(index)):
            indices_by_key[key].append(index)
    return [
        _SampleError(index, f"the record of its {_RECORD_NAMES[key[:1]]} is corrupt")
        for key in store.find_corrupt_keys(indices_by_key)
        for index in indices_by_key[key]
    ]


def _find_changed_samples(cache_index: CacheIndex) -> Iterator[_SampleError]:
    for index in cache_index.image_files.find_changed():
        yield _SampleError(index, f"{cache_index.image_files.get_path(index)} has changed")
    for file_index in cache_index.annotation_files.find_changed():
        if (index := int(cache_index.file_offsets.searchsorted(file_index, "right")) - 1) >= 0:
            yield _SampleError(index, f"{cache_index.annotation_files.get_path(file_index)} has changed")


def _compare_labels(
    store: LmdbStore, cache_index: CacheIndex, sample_errors: list[_SampleError]
) -> list[str]:
    """Append the samples whose labels changed to `sample_errors`. Return an error for each uncached image."""
    manifest, label_files = cache_index.manifest, cache_index.annotation_files
    image_directory = manifest.options.images and str(cache_index.image_files.directory)
    reader = open_source(
        label_files.directory / (manifest.source or label_files.get_name(0)),
        msgspec.structs.replace(manifest.options, images=image_directory),
    )
    entry_indices = {
        (entry.relative_path, entry.image_id): index for index, entry in enumerate(reader.entries)
    }
    for index in range(len(cache_index)):
        with suppress(BadRecordError):
            record = store.read(cache_index.get_keys(index).annotations)
            image_id, _ = record.fields
            entry_index = entry_indices.pop((cache_index.image_files.get_name(index), image_id), None)
            if entry_index is None:
                sample_errors.append(_SampleError(index, "it is no longer a valid sample of the source"))
            elif not _matches_source(
                reader, entry_index, cache_index.annotation_digests[index].tobytes(), record
            ):
                sample_errors.append(_SampleError(index, "its labels have changed"))
    return [f"{relative_path} is not in the cache" for relative_path, _ in entry_indices]


def _matches_source(
    reader: Reader, entry_index: int, annotation_digest: bytes, record: records.Record
) -> bool:
    with suppress(OSError, SourceError):
        geometry = reader.read_header_geometry(entry_index)
        fingerprints = reader.fingerprint_label_files(entry_index)
        if reader.compute_annotation_digest(entry_index, geometry, fingerprints) == annotation_digest:
            return True
        expected_record = encode_annotations(reader.build_annotations(entry_index, geometry))
        return records.encode_record(b"", expected_record) == records.encode_record(b"", record)
    return False
