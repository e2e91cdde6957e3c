"""Reads annotation formats and decodes images."""
