import numpy as np
import pytest

from fastload import CacheError, RandomnessError
from fastload.cache.adapter_cache import AdapterCache, CacheKey, ComputeResult


def load_and_verify(cache, identity, subject="a.jpg"):
    value = cache.load_result(
        CacheKey(subject, identity), lambda: ComputeResult(np.frombuffer(identity * 9000, "u1").copy())
    )
    assert value.tobytes() == identity * 9000
    value[:] = 0


def get_counts(cache):
    stats = cache.stats()
    return stats.hits, stats.misses, stats.entries


def test_new_identity_replaces_a_record_only_from_an_earlier_run(tmp_path):
    for identities, expected in (
        (b"aa", (1, 1, 1)),
        (b"bb", (1, 1, 1)),
        (b"cbcb", (2, 2, 2)),
        (b"bc", (2, 0, 2)),
    ):
        cache = AdapterCache("", tmp_path / "cache", None)
        for identity in identities:
            load_and_verify(cache, bytes([identity]))
        assert get_counts(cache) == expected


def test_memory_store_is_shared_by_name():
    first, second, other = (
        AdapterCache("one", None, None),
        AdapterCache("one", None, None),
        AdapterCache("two", None, None),
    )
    for cache in (first, second, other):
        load_and_verify(cache, b"a")
    assert [cache.stats().hits for cache in (first, second, other)] == [0, 1, 0]
    assert [
        cache.get_or_set_shared_value(b"prefix", index) for index, cache in enumerate((first, second, other))
    ] == [
        0,
        0,
        2,
    ]


@pytest.mark.parametrize("corruption", ["truncate", "overwrite"])
def test_corrupt_file_causes_only_misses(corruption, tmp_path):
    for index in range(20):
        load_and_verify(AdapterCache("", tmp_path / "cache", None), b"%d" % index, str(index))
    data = (data_path := tmp_path / "cache/records/data.mdb").read_bytes()
    data_path.write_bytes(
        data[: len(data) // 2] if corruption == "truncate" else data.replace(b"77777", b"77778")
    )
    cache = AdapterCache("", tmp_path / "cache", None)
    for index in range(20):
        load_and_verify(cache, b"%d" % index, str(index))
    assert cache.stats().misses > 0


def test_read_only_cache_serves_existing_records(tmp_path, monkeypatch):
    load_and_verify(AdapterCache("", tmp_path / "cache", None), b"a")
    monkeypatch.setattr(
        "fastload.cache.adapter_cache.get_read_only_reason", lambda path: f"{path} is not writable"
    )
    cache = AdapterCache("", tmp_path / "cache", None)
    for identity in (b"a", b"b", b"b"):
        load_and_verify(cache, identity)
    assert get_counts(cache) == (1, 2, 1)
    assert not AdapterCache("", tmp_path / "absent", None).is_on_disk


def test_spot_check_detects_a_varying_value():
    cache, values = AdapterCache("varies", None, None), iter(range(9999))
    with pytest.raises(RandomnessError, match="a.jpg no longer gives"):  # noqa: PT012, RUF043
        for _ in range(5000):
            cache.load_result(CacheKey("a.jpg", b"a"), lambda: ComputeResult(next(values)), spot_checks=True)
    assert cache.stats().entries == 0


def test_another_cache_kind_raises(source):
    with pytest.raises(CacheError, match="is a 'detection' cache"):
        AdapterCache("", source.build(), None)
