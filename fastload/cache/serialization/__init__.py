"""Conversion of samples of any type to and from a restricted pickle stream and raw buffers."""
