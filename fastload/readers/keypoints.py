"""Derives from keypoint names which keypoints swap in a horizontal flip."""

import re
from collections.abc import Iterable, Sequence

__all__ = ["infer_flip_indices"]

_OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
# This splits left_eye, leftEye, LEye, lefteye and eye.L into words.
_WORD = re.compile(r"(?i:left|right)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+?(?=left\b|right\b|[^a-z]|$)|[^\W_]")


def infer_flip_indices(name_lists: Iterable[Sequence[str]], keypoint_count: int) -> list[int] | None:
    """Return the index of each keypoint's mirror image, given the keypoint names of each category.

    The result is None if the names do not determine it: no name has a side, a name has no counterpart, or
    two categories need different permutations.
    """
    flip_indices: dict[int, int] = {}
    for names in name_lists:
        keys = [tuple(word.lower() for word in _WORD.findall(name)) for name in names]
        indices = {key: index for index, key in enumerate(keys)}
        mirrored_keys = [tuple(_OPPOSITE_SIDES.get(word, word) for word in key) for key in keys]
        if keys and (mirrored_keys == keys or len(indices) < len(keys) or set(mirrored_keys) != set(keys)):
            return None
        for index, key in enumerate(mirrored_keys):
            if flip_indices.setdefault(index, indices[key]) != indices[key]:
                return None
    return list(flip_indices.values()) if len(flip_indices) == keypoint_count else None
