"""The entries of a pycocotools `COCO` object that belong to one sample.

The object is too large to check for edits on every read, so a record depends only on the entries of its own
image. A miss runs on a view of the object, which detects any access to other entries.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

import numpy as np

__all__ = ["select_coco_entries", "view_dataset"]

Entries = dict[str, dict[object, object]]
"""The selected items of each of the attributes `imgs`, `imgToAnns`, `anns` and `cats`."""


def select_coco_entries(coco: Any, index: object, values: Iterable[Any]) -> Entries:
    """Return the entries of the images that sample `index` probably reads. A wrong guess only costs a miss.

    An image's id may be `index`, the item at `index` of a sequence among `values`, or that item's "id".
    """
    rows = [index]
    if isinstance(index, Integral):
        for value in values:
            if type(value) in (list, tuple, np.ndarray):
                with suppress(IndexError):
                    rows.append(value[index])
    keys = (row.get("id") if type(row) is dict else row for row in rows)
    images = {key: coco.imgs[key] for key in keys if isinstance(key, (Integral, str)) and key in coco.imgs}
    annotation_lists = {key: coco.imgToAnns.get(key, []) for key in images}
    annotations = [
        annotation for annotation_list in annotation_lists.values() for annotation in annotation_list
    ]
    return {
        "imgs": images,
        "imgToAnns": annotation_lists,
        "anns": {row.get("id"): coco.anns.get(row.get("id")) for row in annotations},
        "cats": {row.get("category_id"): coco.cats.get(row.get("category_id")) for row in annotations},
    }


@contextmanager
def view_dataset(
    dataset: object, attribute: str, entries: Entries, violations: list[str]
) -> Iterator[object]:
    """Yield a copy of `dataset` whose `COCO` object, under `attribute`, is a view of the real one.

    The name of each index that is read outside `entries` is appended to `violations`. Assignments to the
    attributes of the copy or of the view are applied to the originals at the end.
    """
    coco = vars(dataset)[attribute]
    indexes = {
        name: _IndexView(value, entries.get(name, ()), f"{attribute}.{name}", violations)
        for name, value in vars(coco).items()
        if isinstance(value, dict)
    }
    with _copy_instance(coco, indexes) as view, _copy_instance(dataset, {attribute: view}) as copy:
        yield copy


@contextmanager
def _copy_instance(original: object, overrides: Mapping[str, object]) -> Iterator[object]:
    copy = object.__new__(type(original))
    vars(copy).update(initial := {**vars(original), **overrides})
    try:
        yield copy
    finally:
        for name in initial.keys() - vars(copy).keys():
            vars(original).pop(name, None)
        for name, value in vars(copy).items():
            if name not in initial or initial[name] is not value:
                vars(original)[name] = value


class _IndexView(Mapping[object, object]):
    def __init__(
        self, index: dict[object, object], keys: Collection[object], name: str, violations: list[str]
    ) -> None:
        self._index, self._keys, self._name, self._violations = index, keys, name, violations

    def __getitem__(self, key: object) -> object:
        return self._record_access(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._record_access(key)

    def get(self, key: object, default: object = None) -> object:
        return self._record_access(key).get(key, default)

    def __setitem__(self, key: object, value: object) -> None:
        self._record_access(...)[key] = value

    def __iter__(self) -> Iterator[object]:
        return iter(self._record_access(...))

    def __len__(self) -> int:
        return len(self._record_access(...))

    def __getattr__(self, name: str) -> object:
        return getattr(self._record_access(...), name)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self._record_access(...),)

    def _record_access(self, key: object) -> dict[object, object]:
        """Return the real index. Record a violation unless `key` is selected; `...` means all keys."""
        if key not in self._keys:
            self._violations.append(self._name)
        return self._index
