"""Transfers a batch from a DataLoader worker to the trainer.

By default, torch creates a shared-memory file for every tensor, however small, and pipes NumPy arrays.
"""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import default_collate

from fastload.core.masks import InstanceMasks
from fastload.core.optional import get_loaded_type, is_in_loader_worker
from fastload.memory.buffer_pool import MIN_POOLED_BYTES, BufferPool
from fastload.memory.mask_pool import expand_masks, find_source_masks
from fastload.system.memfd import has_memory_files
from fastload.torch_utils.tensors import is_dense_on_cpu, reduce_tensor, transpose_to_memory_order
from fastload.transfer import shared_blocks

__all__ = ["SharedCollate", "allocate_outgoing_array"]

_pool = BufferPool()


class SharedCollate:
    """Wraps a DataLoader's `collate_fn`, so that the same batches pass from workers to the trainer faster.

    Large tensors and arrays are transferred in reused shared memory, small ones in one message, and masks
    from a `CachedDataset` in their compact form. A batch's memory is not reused while any view of it is
    referenced. With `num_workers=0`, or on a system without `memfd_create`, this only calls `collate_fn`.

    It must be the outermost collate function: `DataLoader(dataset, collate_fn=SharedCollate(collate_fn))`.

    Args:
        collate_fn: The function that makes a batch from a list of samples. The default is torch's.
    """

    def __init__(self, collate_fn: Callable[[Any], object] = default_collate) -> None:
        self.collate_fn = collate_fn
        weakref.finalize(self, shared_blocks.release_exited_workers).atexit = False

    def __call__(self, samples: object) -> Any:
        """Collate `samples` into a batch.

        Args:
            samples: The argument for `collate_fn`, usually a list of samples.

        Returns:
            The result of `collate_fn`. In a worker, an object that unpickles as that result in the trainer.

        Raises:
            Exception: `collate_fn` raised it, or pickle did because the batch cannot be serialised.
        """
        batch = self.collate_fn(samples)
        if not _can_use_shared_blocks() or isinstance(batch, _SerializedBatch):
            return batch
        # A dataset may run a loader of its own in the worker, and those batches stay there.
        return batch if sys._getframe(2).f_code.co_name == "_next_data" else _SerializedBatch(batch)


def allocate_outgoing_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array in reused memory, which a worker sends to the trainer without a copy."""
    return (shared_blocks.allocate_array if _can_use_shared_blocks() else _pool.allocate)(shape, dtype)


def _can_use_shared_blocks() -> bool:
    return is_in_loader_worker() and has_memory_files()


class _SerializedBatch:
    """A pickled batch with its large buffers in shared blocks. It unpickles as the batch itself."""

    def __init__(self, batch: object) -> None:
        stream, large_buffers = io.BytesIO(), []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < MIN_POOLED_BYTES:
                return True
            large_buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        pickler = _BatchPickler(stream, 5, buffer_callback=is_in_band)
        pickler.dispatch_table = ForkingPickler(stream).dispatch_table
        pickler.dump(batch)
        self._reduce_args = stream.getvalue(), shared_blocks.send_buffers(large_buffers)

    def __reduce__(self) -> tuple[object, ...]:
        return _deserialize_batch, self._reduce_args


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is np.ndarray and _is_small_numeric_array(value):
            # A batch can have thousands of polygons, and NumPy's reducer makes several calls for each.
            return np.ndarray, (value.shape, value.dtype, bytearray(value.tobytes()))
        if cls is np.ndarray and (masks := find_source_masks(value)) is not None:
            return _expand_to_dtype, (masks, value.dtype)
        if cls is np.ndarray and not (value.flags.c_contiguous and value.flags.writeable):
            ordered, axes = transpose_to_memory_order(value)
            return np.transpose, (ordered.copy(), axes)
        is_supported_type = cls is torch.Tensor or issubclass(
            cls, get_loaded_type("torchvision.tv_tensors", "TVTensor")
        )
        # default_collate stacks into torch's own shared memory, so another copy would only add time.
        if (
            is_supported_type
            and is_dense_on_cpu(value)
            and not (value.nbytes >= MIN_POOLED_BYTES and value.is_shared())
        ):
            return reduce_tensor(value)
        return NotImplemented


def _is_small_numeric_array(array: NDArray[np.generic]) -> bool:
    return array.nbytes < MIN_POOLED_BYTES and array.dtype.kind in "biuf" and array.flags.c_contiguous


def _expand_to_dtype(masks: InstanceMasks, dtype: DTypeLike) -> NDArray[np.generic]:
    return expand_masks(masks).view(dtype)


def _deserialize_batch(stream: bytes, handles: shared_blocks.BufferHandles) -> object:
    return pickle.loads(stream, buffers=shared_blocks.receive_buffers(handles))
