"""Builds a detection cache from annotation files and images."""
