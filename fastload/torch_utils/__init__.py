"""Helpers for torch devices, ranks, tensors and nested batches."""
