"""Pools that reuse the memory of delivered batches."""
