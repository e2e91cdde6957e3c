"""Every supported release is recognised, so that its faster equivalents are used."""

import pytest

pytest.importorskip("mmdet")

from fastload.adapters.mmdet.framework import IS_VERSION_2, LoadAnnotations
from fastload.adapters.mmdet.recognition import find_mask_edits, find_step_edits


def test_the_installed_release_is_recognised():
    steps = [LoadAnnotations(with_mask=True)]
    if not IS_VERSION_2:
        from mmdet.datasets.transforms import PackDetInputs, YOLOXHSVRandomAug

        steps += [PackDetInputs(), YOLOXHSVRandomAug()]
    assert [find_mask_edits(), *map(find_step_edits, steps)] == [{}] * (1 + len(steps))


def test_a_method_replaced_on_one_instance_is_an_edit():
    step = LoadAnnotations(with_mask=True)
    step._poly2mask = lambda *args: None
    assert list(find_step_edits(step)) == ["LoadAnnotations._poly2mask"]
