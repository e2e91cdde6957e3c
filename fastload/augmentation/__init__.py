"""Transforms, and the renderers that compute their pixels."""
