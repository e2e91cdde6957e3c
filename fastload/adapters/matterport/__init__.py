"""The adapter for Matterport's Mask R-CNN and its TF2 forks, which docs/matterport.md describes."""

from fastload.adapters.matterport.acceleration import accelerate
from fastload.adapters.matterport.callback import InputBoundCallback

__all__ = ["InputBoundCallback", "accelerate"]
