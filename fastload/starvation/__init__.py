"""Measuring how long the device waits for input."""
