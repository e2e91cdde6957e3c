"""The table of library decoders and rasterisers that are pure functions of their arguments and input file.

A handler gets `fetch`, the library's function and the call's arguments. `fetch(subject, inputs, compute)`
returns the result of `compute()`, from the cache if `inputs` and the files that it read are unchanged.
"""

import io
import os
import stat
import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from fastload.core.optional import get_loaded_type
from fastload.introspection.digests import fingerprint_value
from fastload.system.fingerprints import NO_STAT_SIGNATURE, compute_stat_signature, digest_bytes

__all__ = ["DECODERS", "ENCODERS", "Fetch"]

Fetch = Callable[[str | None, Any, Callable[[], Any]], Any]
"""The first argument is the subject: a path, or None for encoded data in memory."""
_Decoder = Callable[..., object]
_Kwargs = dict[str, object]

_MAX_HASHED_BYTES = 1 << 24
_SCALAR_TYPES = (type(None), bool, int, float, str, Enum)


def _decode_source(fetch: Fetch, function: _Decoder, args: tuple[Any, ...], kwargs: _Kwargs) -> object:
    """Handle a decoder whose arguments are a path or encoded bytes, followed by scalar options."""
    compute, option_values = partial(function, *args, **kwargs), (*args[1:], *kwargs.values())
    # An array among the options is an output buffer, and tifffile's `out` requests a memory map.
    if not args or "out" in kwargs or not all(isinstance(option, _SCALAR_TYPES) for option in option_values):
        return compute()
    source, settings = args[0], repr((args[1:], kwargs))
    if isinstance(source, (str, os.PathLike)):
        path = os.fsdecode(source)

        def read_file() -> object:
            os.stat(path)  # This call records the dependency, even if the library opens the file from C.
            return compute()

        return fetch(path, settings, read_file) if os.path.isfile(path) else compute()
    if type(source) is get_loaded_type("torch", "Tensor") and source.is_cpu and not source.requires_grad:
        source = source.numpy()
    if type(source) is np.ndarray and source.dtype == np.uint8 and source.flags.c_contiguous:
        return fetch(None, (digest_bytes(source.data), source.shape, settings), compute)  # type: ignore[arg-type]
    return compute()


def _identify_stream(stream: object) -> tuple[str | None, object] | None:
    """Return the path and the stat signature of an open file, or else the digest of the stream's content."""
    if type(stream) is io.BytesIO:
        return None, digest_bytes(stream.getvalue())
    if type(stream) is io.BufferedReader and not stream.closed and isinstance(stream.name, str):
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode):
            if (signature := compute_stat_signature(status)) != NO_STAT_SIGNATURE:
                return stream.name, signature
            if status.st_size <= _MAX_HASHED_BYTES:  # The file was written within the last clock tick.
                return None, digest_bytes(os.pread(stream.fileno(), status.st_size, 0))
    return None


def _load_pillow_image(fetch: Fetch, function: _Decoder, args: tuple[Any, ...], kwargs: _Kwargs) -> object:
    """Handle `ImageFile.load`. Only the pixels are cached, so Pillow parses the metadata on every read."""
    image = args[0]
    is_supported = type(image) in (
        get_loaded_type("PIL.JpegImagePlugin", "JpegImageFile"),
        get_loaded_type("PIL.PngImagePlugin", "PngImageFile"),
    )
    if not is_supported or len(image.tile) != 1 or getattr(image, "is_animated", False):
        return function(image)
    if (source := _identify_stream(image.fp)) is None:
        return function(image)

    def decode_pixels() -> object:
        function(image)
        return np.frombuffer(image.tobytes(), np.uint8)

    allows_truncation = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    settings = repr((image.mode, image.size, image.tile, image.decoderconfig, allows_truncation))
    pixels = fetch(source[0], (source[1], settings), decode_pixels)
    if image.tile:
        image.load_prepare()
        image.fp.seek(image.tile[0][2])
        image.tile, image.readonly = [], 0
        image.frombytes(pixels.data)
        image.load_end()
        if image._exclusive_fp and image._close_exclusive_fp_after_loading:
            image.fp.close()
        image.fp = None
    return sys.modules["PIL.Image"].Image.load(image)


def _read_npz_member(fetch: Fetch, function: _Decoder, args: tuple[Any, ...], kwargs: _Kwargs) -> object:
    archive, name = args
    source = archive.zip and not archive.allow_pickle and _identify_stream(archive.zip.fp)
    if not source or not any(member.compress_type for member in archive.zip.filelist):
        return function(*args)
    return fetch(source[0] and f"{source[0]}:{name}", (source[1], name), partial(function, *args))


def _decode_rle(fetch: Fetch, function: _Decoder, args: tuple[object, ...], kwargs: _Kwargs) -> object:
    return fetch(None, fingerprint_value((args, kwargs)), partial(function, *args, **kwargs))


DECODERS: dict[tuple[str, str], Callable[[Fetch, _Decoder, tuple[object, ...], _Kwargs], object]] = {
    ("cv2", "imread"): _decode_source,
    ("cv2", "imdecode"): _decode_source,
    ("PIL.ImageFile", "ImageFile.load"): _load_pillow_image,
    **{
        ("torchvision.io", name): _decode_source
        for name in ("decode_image", "read_image", "decode_jpeg", "decode_png")
    },
    ("tifffile", "imread"): _decode_source,
    ("numpy.lib.npyio", "NpzFile.__getitem__"): _read_npz_member,
    ("pycocotools.mask", "decode"): _decode_rle,
}
"""The handler of each decoder, by module name and function name."""

ENCODERS = (
    ("cv2", "imencode"),
    ("PIL.Image", "Image.save"),
    ("torchvision.io", "encode_jpeg"),
    ("pycocotools.mask", "encode"),
)
"""Data that a read has just encoded, as JPEG compression augmentation does, is unlikely to recur."""
