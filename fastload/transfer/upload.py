"""Moves a batch of any structure to a device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fastload.core.masks import InstanceMasks
from fastload.core.optional import get_loaded_type
from fastload.torch_utils.nested_batches import list_leaves, map_leaves
from fastload.transfer.copy_stream import CopyStream

__all__ = ["DeferredBatch", "Upload", "Uploader", "move_batch"]

_MAX_OBJECT_DEPTH = 4
_MAX_SPECULATIVE_BYTES = 1 << 16


@dataclass
class DeferredBatch:
    """A batch that is created on the device. `create_batch` runs with the side stream current."""

    create_batch: Callable[[CopyStream], object]


class Upload(NamedTuple):
    batch: object
    tensors: list[torch.Tensor]
    done_event: torch.cuda.Event | None


class _UploadedTensor(NamedTuple):
    source: torch.Tensor
    """This reference keeps the id of the source, which is the lookup key, from being reused."""
    copy: torch.Tensor


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self.device, self.copy_stream = device, CopyStream(device)

    def start(self, batch: object) -> Upload:
        """Queue the copies. The caller may be on any thread."""
        if isinstance(batch, DeferredBatch):
            with self.copy_stream.use_stream():
                created_batch = batch.create_batch(self.copy_stream)
            return Upload(
                created_batch,
                list(_iterate_tensors(created_batch, self.device)),
                self.copy_stream.record_event(),
            )
        tensors = list(_iterate_tensors(batch))
        if not all(tensor.is_cpu for tensor in tensors):
            self.copy_stream.wait_for_current_stream()
        elif self.device.type == "cpu":
            return Upload(batch, [], None)
        with self.copy_stream.use_stream():
            mover = _BatchMover(self.copy_stream, batch, tensors)
            moved = map_leaves(mover.move_leaf, batch, _has_to_method)
        return Upload(
            moved,
            [*mover.device_tensors, *_iterate_tensors(moved, self.device)],
            self.copy_stream.record_event(),
        )

    def finish(self, upload: Upload) -> Any:
        """Return the batch, which is safe to use on the current stream. The host does not block."""
        self.copy_stream.wait_for_event(upload.done_event)
        self.copy_stream.record_consumer_stream({id(tensor): tensor for tensor in upload.tensors}.values())
        return upload.batch


def move_batch(copy_stream: CopyStream, batch: object) -> Any:
    """Queue the copies on the current stream."""
    return map_leaves(
        _BatchMover(copy_stream, batch, _iterate_tensors(batch)).move_leaf, batch, _has_to_method
    )


class _BatchMover(TorchFunctionMode):
    """Moves the leaves of a batch. It intercepts an object's own `to`, to do its copies and track results."""

    def __init__(self, copy_stream: CopyStream, batch: object, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._copy_stream = copy_stream
        self.device_tensors: list[torch.Tensor] = []
        self._plans = {
            id(leaf): leaf.plan() for leaf in list_leaves(batch) if isinstance(leaf, InstanceMasks)
        }
        leaf_tensors = [
            leaf
            for leaf in list_leaves([batch, self._plans], _is_movable_object)
            if isinstance(leaf, torch.Tensor)
        ]
        # An object's `to` may leave a tensor on the host, so only its small ones are uploaded speculatively.
        candidates = [
            *leaf_tensors,
            *(
                tensor
                for tensor in tensors
                if _is_uploadable(tensor) and tensor.nbytes < _MAX_SPECULATIVE_BYTES
            ),
        ]
        self._uploaded = self._upload_tensors(
            {id(tensor): tensor for tensor in candidates if _is_uploadable(tensor)}
        )

    def move_leaf(self, leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            return self._move_tensor(leaf)
        if isinstance(leaf, InstanceMasks):
            return leaf.with_plan(map_leaves(self.move_leaf, self._plans.get(id(leaf)) or leaf.plan()))
        if not _has_to_method(leaf):
            return leaf
        with self:
            moved = leaf.to(self._copy_stream.device)
        return leaf if moved is None else moved

    def __torch_function__(
        self,
        function: Callable[..., object],
        _: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        to_args = [*args[1:], *(value for name, value in kwargs.items() if name != "non_blocking")]
        is_move_to_device = (
            function is torch.Tensor.to and len(to_args) == 1 and to_args[0] is self._copy_stream.device
        )
        result = self._move_tensor(args[0]) if is_move_to_device else function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and _is_dense_on_device(result, self._copy_stream.device):
            self.device_tensors.append(result)
        return result

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_uploadable(tensor):
            return tensor.to(self._copy_stream.device)
        if id(tensor) not in self._uploaded:
            self._uploaded |= self._upload_tensors({id(tensor): tensor})
        return self._uploaded[id(tensor)].copy

    def _upload_tensors(self, tensors: dict[int, torch.Tensor]) -> dict[int, _UploadedTensor]:
        copies = self._copy_stream.upload_tensors(
            [_as_tensor_class(tensor, torch.Tensor) for tensor in tensors.values()]
        )
        uploaded = {}
        for (key, tensor), base_tensor in zip(tensors.items(), copies, strict=True):
            vars(copy := _as_tensor_class(base_tensor, type(tensor))).update(vars(tensor))
            uploaded[key] = _UploadedTensor(tensor, copy)
        return uploaded


def _as_tensor_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    return tensor if type(tensor) is cls else tensor.as_subclass(cls)


def _has_to_method(value: object) -> bool:
    return callable(getattr(type(value), "to", None)) and not hasattr(type(value), "__array_interface__")


def _is_movable_object(value: object) -> bool:
    return _has_to_method(value) and not isinstance(value, torch.Tensor)


def _is_uploadable(tensor: torch.Tensor) -> bool:
    is_supported_type = type(tensor) is torch.Tensor or isinstance(
        tensor, get_loaded_type("torchvision.tv_tensors", "TVTensor")
    )
    if not (is_supported_type and tensor.is_cpu and tensor.layout is torch.strided):
        return False
    return not (
        tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def _is_dense_on_device(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device == device and tensor.layout is torch.strided


def _iterate_tensors(
    batch: object, device: torch.device | None = None, depth: int = 0
) -> Iterator[torch.Tensor]:
    """Yield the tensors of `batch`, also those in objects with `to`. `device` optionally filters them."""
    for leaf in list_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            yield from [leaf] * (device is None or _is_dense_on_device(leaf, device))
        elif isinstance(leaf, InstanceMasks):
            yield from _iterate_tensors(leaf.device_plan, device)
        elif depth < _MAX_OBJECT_DEPTH and _has_to_method(leaf):
            yield from _iterate_tensors(getattr(leaf, "__dict__", ()), device, depth + 1)
