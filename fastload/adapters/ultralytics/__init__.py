"""Ultralytics trainers whose training batches come from `DetectionLoader`."""

from fastload.adapters.ultralytics.trainers import FastloadDetectionTrainer, FastloadSegmentationTrainer

__all__ = ["FastloadDetectionTrainer", "FastloadSegmentationTrainer"]
