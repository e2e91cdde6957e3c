"""Decoding and resizing JPEG files with DALI."""

import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from fastload.core.errors import SourceError
from fastload.readers.images import decode_image, get_plain_jpeg_size
from fastload.torch_utils.devices import resolve_device
from fastload.torch_utils.rank_cores import count_rank_cores
from fastload.transfer.copy_stream import CopyStream
from fastload.transfer.graph_capture import exclude_graph_capture, install_capture_lock
from fastload.transfer.upload import DeferredBatch, Uploader

__all__ = ["DaliDecoder", "Jpeg"]

_MAX_DEFAULT_THREADS, _MIN_BATCH_CAPACITY = 4, 8
_LATEST_SUPPORTED_PYTHON = (3, 14)  # Keep equal to the markers in pyproject.toml.


EncodedImage = bytes | bytearray | memoryview | NDArray[np.uint8] | torch.Tensor


class Jpeg(NamedTuple):
    data: bytes
    name: str
    size: tuple[int, int]
    """The (height, width) of the result."""


class DaliDecoder:
    """Decodes image files to (3, H, W) uint8 RGB tensors on a device. EXIF orientation is not applied.

    DALI decodes colour and grey JPEG files. Pillow decodes all others, so that they equal the CPU decoder's.

    Args:
        device: The device of the results. None is the current CUDA device, or the CPU if there is none.
        threads: The number of DALI's threads. By default, this rank's share of the cores, and at most 4.

    Raises:
        ModuleNotFoundError: If DALI is not installed.
        ValueError: If `device` does not exist, or `threads` is below 1.
    """

    def __init__(self, device: torch.device | str | int | None = None, *, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, got {threads}")
        self.device = resolve_device(device)
        self.threads = threads or min(count_rank_cores(), _MAX_DEFAULT_THREADS)
        self._pipeline: Any = None
        self._lock = threading.Lock()
        _import_dali()
        if self.device.type == "cuda":
            install_capture_lock()

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_decoder, (self.device, self.threads)

    def __call__(
        self,
        images: Sequence[EncodedImage],
        sizes: Sequence[tuple[int, int]] | None = None,
        names: Sequence[str] | None = None,
    ) -> list[torch.Tensor]:
        """Decode a batch of files.

        Args:
            images: The contents of the files, as bytes or as flat uint8 arrays or tensors.
            sizes: A (height, width) to resize each image to.
            names: The names that errors use. By default they use an image's index.

        Returns:
            One tensor for each file, which the current stream may use.

        Raises:
            SourceError: If a file cannot be decoded.
            TypeError: If an entry of `images` has another type.
            ValueError: If `sizes` or `names` has another length than `images`, or a size is below 1.
        """
        for argument_name, values in (("sizes", sizes), ("names", names)):
            if values is not None and len(values) != len(images):
                raise ValueError(f"got {len(images)} images but {len(values)} {argument_name}")
        uploader = Uploader(self.device)
        decoded: list[torch.Tensor] = uploader.finish(
            uploader.start(DeferredBatch(partial(self._decode_files, images, sizes, names)))
        )
        return decoded

    def _decode_files(
        self,
        images: Sequence[EncodedImage],
        sizes: Sequence[tuple[int, int]] | None,
        names: Sequence[str] | None,
        stream: CopyStream,
    ) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        jpegs: dict[int, Jpeg] = {}
        for index, image in enumerate(images):
            name = f"image {index} of the batch" if names is None else str(names[index])
            data, size = (
                _convert_to_bytes(image, name),
                None if sizes is None else _parse_size(sizes[index], name),
            )
            if file_size := get_plain_jpeg_size(data, name):
                jpegs[index] = Jpeg(data, name, size or file_size)
            else:
                (pixels,) = stream.upload_tensors([torch.from_numpy(decode_image(data, name))])
                results[index] = pixels if size is None else _resize_image(pixels, size)
        results.update(zip(jpegs, self.decode_jpegs(list(jpegs.values())), strict=True))
        return [results[index] for index in range(len(images))]

    def decode_jpegs(self, jpegs: Sequence[Jpeg]) -> list[torch.Tensor]:
        """Decode plain JPEG files. This waits for the current stream, so make the copy stream current."""
        if not jpegs:
            return []
        with self._lock, exclude_graph_capture() if self.device.type == "cuda" else nullcontext():
            if self._pipeline is None or self._pipeline.max_batch_size < len(jpegs):
                self._pipeline = self._build_pipeline(max(len(jpegs), _MIN_BATCH_CAPACITY))
            try:
                return self._convert_outputs(self._run_pipeline(jpegs))
            except RuntimeError as error:
                self._pipeline = None  # DALI does not allow it to be used again.
                for jpeg in jpegs:
                    decode_image(jpeg.data, jpeg.name)
                names = ", ".join(jpeg.name for jpeg in jpegs)
                raise SourceError(
                    f"DALI failed on a batch that Pillow can decode ({names}): {error}"
                ) from error

    def _convert_outputs(self, outputs: Any) -> list[torch.Tensor]:
        if self.device.type != "cuda":
            return [from_dlpack(output) for output in outputs]
        # Not DLPack: its deleter makes a DALI thread call cudaDeviceSynchronize at an arbitrary later time,
        # which CUDA forbids during a graph capture.
        copies = [torch.as_tensor(output, device=self.device).clone() for output in outputs]
        torch.cuda.current_stream(self.device).synchronize()  # DALI reuses the memory of released outputs.
        return copies

    def _run_pipeline(self, jpegs: Sequence[Jpeg]) -> Any:
        (outputs,) = self._pipeline.run(
            encoded=[np.frombuffer(jpeg.data, np.uint8) for jpeg in jpegs],
            size=np.array([jpeg.size for jpeg in jpegs], np.float32),
        )
        return outputs

    def _build_pipeline(self, capacity: int) -> Any:
        dali, is_cuda = _import_dali(), self.device.type == "cuda"
        fn, types = dali.fn, dali.types
        # The dynamic executor is the one that never overwrites an output.
        pipeline = dali.Pipeline(
            capacity, self.threads, self.device.index, prefetch_queue_depth=1, exec_dynamic=True
        )
        with pipeline:
            encoded, size = (fn.external_source(name=name) for name in ("encoded", "size"))
            image = fn.decoders.image(
                encoded,
                device="mixed" if is_cuda else "cpu",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,  # As libjpeg does.
                affine=False,  # Several ranks would pin their threads to the same cores.
            )
            image = fn.resize(image, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
            pipeline.set_outputs(fn.transpose(image, perm=[2, 0, 1]))
        pipeline.build()
        return pipeline


def _restore_decoder(device: torch.device, threads: int) -> DaliDecoder:
    return DaliDecoder(device, threads=threads)


def _convert_to_bytes(image: EncodedImage, name: str) -> bytes:
    array = image.numpy() if isinstance(image, torch.Tensor) else image
    is_flat_array = isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 1
    if not (is_flat_array or isinstance(array, (bytes, bytearray, memoryview))):
        raise TypeError(
            f"{name} must be a file's content, as bytes or a flat uint8 array; got {type(image).__name__}"
        )
    return bytes(array)


def _resize_image(image: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """Resize a (3, H, W) uint8 image bilinearly, with antialiasing."""
    shrinks = size[0] < image.shape[1] or size[1] < image.shape[2]
    # torch misreads the memory layout of an antialiased result that is one pixel across.
    if shrinks and size[1] == 1 < size[0]:
        return _resize_image(image.transpose(1, 2).contiguous(), size[::-1]).transpose(1, 2).contiguous()
    resized = torch.nn.functional.interpolate(image[None].float(), size, mode="bilinear", antialias=shrinks)
    return resized[0].round().byte().contiguous()


def _parse_size(size: Sequence[int], name: str) -> tuple[int, int]:
    height, width = map(int, size)
    if min(height, width) < 1:
        raise ValueError(f"{name} cannot be resized to {height}x{width}")
    return height, width


def _import_dali() -> Any:
    try:
        import nvidia.dali
    except ModuleNotFoundError as error:
        package = f"nvidia-dali-cuda{'120' if (torch.version.cuda or '').startswith('12') else '130'}"
        message = f"this decoder needs DALI, on Linux: pip install {package}"
        if sys.version_info[:2] > _LATEST_SUPPORTED_PYTHON:
            current, supported = (
                "{}.{}".format(*version) for version in (sys.version_info, _LATEST_SUPPORTED_PYTHON)
            )
            message += f". It has no build for Python {current}: use Python {supported}, or decoder='cpu'"
        raise ModuleNotFoundError(message) from error
    return nvidia.dali
