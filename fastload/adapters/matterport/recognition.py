"""Detecting edits to Matterport's functions. An edited function must run instead of its equivalent."""

import ast
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from fastload.introspection.syntax_digests import digest_function, is_assignment_to, parse_code

__all__ = ["ORIGINAL_ATTRIBUTE", "get_original_function", "is_unedited", "read_mask_augmenters"]

ORIGINAL_ATTRIBUTE = "before_fastload"
"""The attribute of a patched function that holds the original."""

# The syntax digests of upstream's functions, and of the forks' functions that have another signature.
_KNOWN_DIGESTS: dict[str, tuple[str, ...]] = {
    "load_image_gt": ("a27c863a4fb09a23", "3f40d34874eaf834"),
    "build_rpn_targets": ("77b4c27aa5ce5a5f",),
    "mold_image": ("b125141caf2abc45",),
    "compute_iou": ("0f6bbe1c0f24c0b2",),
    "compute_overlaps": ("8b91ef24ddb852b1",),
    "extract_bboxes": ("3900da0cd3bd7640",),
    "resize_image": ("79ea4eb48d1b993f",),
    "resize_mask": ("592b743f1dc66611",),
}
_AUGMENTER_LIST = "MASK_AUGMENTERS"


def is_unedited(module: ModuleType, *names: str) -> bool:
    return all(
        digest_function(get_original_function(module, name), _AUGMENTER_LIST) in _KNOWN_DIGESTS[name]
        for name in names
    )


def get_original_function(module: ModuleType, name: str) -> Any:
    function = getattr(module, name, None)
    return getattr(function, ORIGINAL_ATTRIBUTE, function)


@cache
def read_mask_augmenters(load_image_gt: FunctionType) -> list[str]:
    """Return the names of the imgaug classes that are applied to masks too. Users often extend this list."""
    nodes = ast.walk(parse_code(load_image_gt.__code__))
    return list(
        ast.literal_eval(next(node.value for node in nodes if is_assignment_to(node, _AUGMENTER_LIST)))
    )
