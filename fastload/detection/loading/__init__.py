"""Turns the samples of a detection cache into training batches."""
