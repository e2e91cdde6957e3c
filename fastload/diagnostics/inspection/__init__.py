"""Summarizes the contents of a source or a cache, and verifies a cache."""
