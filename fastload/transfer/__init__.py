"""Transfers batches from workers to the trainer, and from the host to the device."""
