import copy

import numpy as np
import pytest
import torch

from fastload import CachedDataset
from fastload.cache import counters, probing
from fastload.introspection.bytecode import is_indexed_by_argument
from fastload.introspection.state import DatasetState


@pytest.fixture(autouse=True)
def _cache_without_spot_checks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(counters, "get_spot_check_rate", lambda *args: 0)
    monkeypatch.setattr(probing, "is_worth_caching", lambda *args: True)


class RowDataset:
    def __init__(self):
        self.rows = [[1], [], [3], [4]]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return np.array(self.rows[index])


class SubscriptFallback(RowDataset):
    def __getitem__(self, index):
        if not self.rows[index]:
            return self[(index + 1) % len(self)]
        return np.array(self.rows[index])


class MethodFallback(RowDataset):
    def __getitem__(self, index):
        if not self.rows[index]:
            return self.__getitem__(index + 1)
        return np.array(self.rows[index])


class FallbackBeforeTransform(RowDataset):
    transform = None

    def __getitem__(self, index):
        sample = np.array(self.rows[index]) if self.rows[index] else self[index + 1]
        if self.transform:
            sample = self.transform(sample)
        return sample


class RenamedReceiver(RowDataset):
    def __getitem__(this, index):
        return np.array(this.rows[index]) if this.rows[index] else this[index + 1]


class AttributeTest(RowDataset):
    def __getitem__(self, index):
        return self.rows[index] if hasattr(self, "rows") else None


@pytest.mark.parametrize("cls", [SubscriptFallback, MethodFallback, FallbackBeforeTransform, RenamedReceiver])
def test_sample_that_falls_back_to_another_index_follows_edits_of_that_row(cls):
    dataset = cls()
    dataset.rows += [[5]] * 100  # The items of a short list are compared individually on every read.
    cached = CachedDataset(dataset)
    assert cached[1].tolist() == [3]
    dataset.rows[2][0] = 30
    assert cached[1].tolist() == [30]


@pytest.mark.parametrize("cls", [RowDataset, AttributeTest])
def test_attribute_read_only_at_the_argument_is_recognised(cls):
    assert is_indexed_by_argument("rows", cls.__getitem__, [cls.__getitem__])


@pytest.mark.parametrize("name", ["scale", "offset"])
def test_new_class_attribute_invalidates_samples(name):
    class Base(RowDataset):
        scale = 1

        def __getitem__(self, index):
            return index * self.scale + getattr(self, "offset", 0)

    class Derived(Base):
        pass

    cached = CachedDataset(dataset := Derived())
    assert cached[3] == 3
    setattr(Derived, name, 2)
    assert cached[3] == dataset[3] != 3


@pytest.mark.parametrize("edited", [{"dog": None, "cat": None}, {"cat": None, "bird": None}])
def test_reordered_or_replaced_keys_invalidate_samples(edited):
    class ClassNames(RowDataset):
        def __getitem__(self, index):
            return list(self.classes)

    dataset = ClassNames()
    dataset.classes = {"cat": None, "dog": None}
    cached = CachedDataset(dataset)
    assert cached[1] == ["cat", "dog"]
    dataset.classes.clear()
    dataset.classes.update(edited)
    assert cached[1] == list(edited)


class SpawningDataset(RowDataset):
    def __init__(self):
        super().__init__()
        self.source = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.source.spawn(1)[0].random() if index == 1 else 0


class ReseedingDataset(RowDataset):
    def __getitem__(self, index):
        generator = torch.Generator()
        generator.seed()
        return torch.rand(4, generator=generator).tolist() if index == 1 else 0


@pytest.mark.parametrize("cls", [SpawningDataset, ReseedingDataset])
def test_draw_from_a_new_generator_in_an_unprobed_sample_is_not_frozen(cls):
    if cls is SpawningDataset and not hasattr(np.random.Generator, "spawn"):
        pytest.skip("Generator.spawn requires NumPy 1.25")
    cached = CachedDataset(cls())
    assert cached[1] != cached[1]


class Scaler:
    factor = 1

    def __init__(self):
        self.offsets = {"first": 0, "second": 10}

    def __call__(self, value):
        return value * self.factor + next(iter(self.offsets.values()))


def shadow_inherited_attribute(scaler):
    type(scaler).factor = 2


def reorder_keys(scaler):
    scaler.offsets["first"] = scaler.offsets.pop("first")


@pytest.mark.parametrize("edit", [shadow_inherited_attribute, reorder_keys])
def test_edit_of_a_helper_object_invalidates_records(edit):
    class ScaledDataset(RowDataset):
        def __getitem__(self, index):
            return self.scaler(index)

    dataset = ScaledDataset()
    dataset.scaler = type("DerivedScaler", (Scaler,), {})()
    cached = CachedDataset(dataset)
    assert [cached[2], cached[2], cached.stats().hits] == [2, 2, 1]
    edit(dataset.scaler)
    assert cached[2] == dataset[2] != 2


@pytest.mark.parametrize("edit", [shadow_inherited_attribute, reorder_keys])
def test_dataset_state_detects_class_attributes_and_key_order(edit):
    scaler = type("DerivedScaler", (Scaler,), {})()
    state = DatasetState([scaler], ())
    digest = state.digest
    copy.copy(scaler)  # This adds `__slotnames__` to the class, which is not an edit.
    assert state.is_probably_unchanged()
    edit(scaler)
    assert not state.is_probably_unchanged()
    assert not state.is_unchanged()
    state.refresh(())
    assert state.digest != digest
