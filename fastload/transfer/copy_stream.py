"""Host-to-device copies on a side stream. Without CUDA, the same steps run synchronously."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.transfer.graph_capture import ignore_captures_of_other_threads

__all__ = ["CopyStream"]

_MAX_PACKED_BYTES = 1 << 18
_ALIGNMENT_ELEMENTS = 64  # Some kernels need an aligned start address.


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one side stream of `device`. torch's allocator keeps a separate memory pool per stream."""
    # torch reuses 32 streams of each priority, and captures graphs on one of the default priority.
    return torch.cuda.Stream(device, priority=-1)


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"

    def prepare_thread(self) -> None:
        """Prepare a background thread, which would otherwise use device 0 and abort graph captures."""
        if self._is_cuda:
            torch.cuda.set_device(self.device)
            ignore_captures_of_other_threads()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Make the side stream current for the block."""
        if not self._is_cuda:
            yield
            return
        # On its own, the stream guard restores the current device's stream, which creates a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(_get_side_stream(self.device)):
            yield

    def wait_for_current_stream(self) -> None:
        """Order the side stream after the work queued on the current stream, which may produce the batch."""
        if self._is_cuda:
            _get_side_stream(self.device).wait_stream(torch.cuda.current_stream(self.device))

    def record_event(self) -> torch.cuda.Event | None:
        return _get_side_stream(self.device).record_event() if self._is_cuda else None

    def wait_for_event(self, event: torch.cuda.Event | None) -> None:
        """Make the current stream wait for `event`, without blocking the host."""
        if event is not None:
            torch.cuda.current_stream(self.device).wait_event(event)

    def record_consumer_stream(self, tensors: Iterable[torch.Tensor]) -> None:
        """Prevent reuse of the memory of `tensors` until the current stream has finished with it."""
        if self._is_cuda:
            consumer = torch.cuda.current_stream(self.device)
            for tensor in tensors:
                tensor.record_stream(consumer)

    def upload_tensors(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Queue copies of dense host `tensors`, which may be modified afterwards. Call it in `use_stream`."""
        copies: dict[int, torch.Tensor] = {}
        small_indices_by_dtype = defaultdict(list)
        for index, tensor in enumerate(tensors):
            if tensor.nbytes <= _MAX_PACKED_BYTES and tensor.is_contiguous():
                # Tensors are packed by dtype, since torch.save rejects a storage with mixed dtypes.
                small_indices_by_dtype[tensor.dtype].append(index)
            else:
                copies[index] = self._copy_to_device(self._stage_tensor(tensor))
        for indices in small_indices_by_dtype.values():
            copies.update(
                zip(indices, self._upload_packed([tensors[index] for index in indices]), strict=True)
            )
        return [copies[index] for index in range(len(tensors))]

    def _upload_packed(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        *offsets, element_count = accumulate(
            (-(-tensor.numel() // _ALIGNMENT_ELEMENTS) * _ALIGNMENT_ELEMENTS for tensor in tensors), initial=0
        )
        # A new buffer for each copy is safe: torch reuses pinned memory only after its copies have finished.
        staging = torch.empty(element_count, dtype=tensors[0].dtype, device="cpu", pin_memory=self._is_cuda)
        for tensor, offset in zip(tensors, offsets, strict=True):
            _fill_staging(staging[offset : offset + tensor.numel()], tensor)
        packed = self._copy_to_device(staging)
        # Views would share a version counter, so modifying one would invalidate a backward pass through
        # another.
        storage = packed.untyped_storage()
        return [
            packed.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
            for tensor, offset in zip(tensors, offsets, strict=True)
        ]

    def _stage_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` to pinned memory, even if it is pinned: a loader may overwrite its own buffer."""
        staging = torch.empty_like(tensor, pin_memory=self._is_cuda)
        _fill_staging(staging, tensor)
        return staging

    def _copy_to_device(self, staging: torch.Tensor) -> torch.Tensor:
        return staging.to(self.device, non_blocking=True)


def _fill_staging(staging: torch.Tensor, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        staging.copy_(tensor)
    elif tensor.numel():  # NumPy does the copy, since torch would start a thread pool for this thread.
        _view_as_bytes(staging)[:] = _view_as_bytes(tensor)


def _view_as_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
