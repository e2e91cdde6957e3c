"""Size limits that reject a source before it can exhaust memory. docs/formats.md lists them."""

__all__ = [
    "MAX_COORDINATE",
    "MAX_FILE_BYTES",
    "MAX_INSTANCES",
    "MAX_KEYPOINTS",
    "MAX_MASK_BYTES",
    "MAX_PERIMETER_PIXELS",
    "MAX_PIXELS",
]

MAX_PIXELS = 170_000_000
MAX_INSTANCES = 50_000
MAX_KEYPOINTS = 1000
MAX_FILE_BYTES = 1_000_000_000
"""The limit for an image file, and for an annotation file that describes one image."""
MAX_MASK_BYTES = 250_000_000
"""The limit for all masks of one image, at one bit for each pixel of their boxes."""
# pycocotools allocates memory in proportion to a polygon's perimeter, and crashes if the allocation fails.
MAX_COORDINATE = 1_000_000
MAX_PERIMETER_PIXELS = 5_000_000
