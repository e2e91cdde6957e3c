"""Measurement of the time of each loading stage, and of the time that a cache would save."""
