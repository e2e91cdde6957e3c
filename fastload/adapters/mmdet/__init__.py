"""The adapter for mmdetection 2 and 3, onedl-mmdetection and mmyolo, which docs/mmdet.md describes."""

from fastload.adapters.mmdet.framework import IS_VERSION_2
from fastload.adapters.mmdet.masks import CompactMasks
from fastload.adapters.mmdet.wrapper import FastloadDataset, collate

if IS_VERSION_2:
    from fastload.adapters.mmdet.hook_v2 import FastloadHook
else:
    from fastload.adapters.mmdet.hook import FastloadHook

__all__ = ["CompactMasks", "FastloadDataset", "FastloadHook", "collate"]
