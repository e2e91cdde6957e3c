"""Clocks that record events on the host's or the device's timeline."""

import sys
import time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    import torch

__all__ = ["HOST_CLOCK", "Clock", "DeviceMemory", "DeviceSpec", "select_clock"]

EventT = TypeVar("EventT")
DeviceSpec: TypeAlias = "torch.device | str | int | None"


class DeviceMemory(NamedTuple):
    allocated: int = 0
    peak: int = 0
    retries: int = 0


class DeviceClock(Protocol[EventT]):
    name: str
    has_memory: bool

    def read_memory(self) -> DeviceMemory: ...

    def record_event(self) -> EventT:
        """Return an event that completes when the device has finished all work submitted so far."""

    def record_phase_event(self) -> EventT | None:
        """Return such an event inside a step, or None if none can be recorded now."""

    def is_complete(self, event: EventT) -> bool: ...

    def wait_for_event(self, event: EventT) -> None: ...

    def get_elapsed_seconds(self, start: EventT, end: EventT) -> float: ...


# A clock only receives events that it recorded, so its callers do not depend on the event type.
Clock = DeviceClock[Any]


class HostClock:
    name, has_memory = "cpu", False

    def read_memory(self) -> DeviceMemory:
        return DeviceMemory()

    def record_event(self) -> float:
        return time.perf_counter()

    record_phase_event = record_event

    def is_complete(self, event: float) -> bool:
        return True

    def wait_for_event(self, event: float) -> None:
        pass

    def get_elapsed_seconds(self, start: float, end: float) -> float:
        return end - start


class CudaClock:
    """Records CUDA events on the compute stream. A host wait is invisible while the GPU has queued work."""

    has_memory = True

    def __init__(self, device: "torch.device") -> None:
        import torch

        self.name, self._device, self._cuda = str(device), device, torch.cuda
        self._stream: torch.cuda.Stream | None = None

    def read_memory(self) -> DeviceMemory:
        """Read the allocator's statistics. The peak is never reset, because the program may log it too."""
        stats = self._cuda.memory_stats_as_nested_dict(self._device)
        allocated = stats["allocated_bytes"]["all"]
        return DeviceMemory(allocated["current"], allocated["peak"], stats["num_alloc_retries"])

    def record_event(self) -> "torch.cuda.Event":
        self._stream = self._cuda.current_stream(self._device)
        return self._record()

    def record_phase_event(self) -> "torch.cuda.Event | None":
        """Record on the loop's stream. FSDP runs collectives on others, whose events are unordered."""
        # During a capture, the event would become part of a CUDA graph.
        return None if self._cuda.is_current_stream_capturing() else self._record()

    def is_complete(self, event: "torch.cuda.Event") -> bool:
        with self._cuda.device(self._device):  # A query may create a context on the current device.
            return bool(event.query())

    def wait_for_event(self, event: "torch.cuda.Event") -> None:
        with self._cuda.device(self._device):
            event.synchronize()

    def get_elapsed_seconds(self, start: "torch.cuda.Event", end: "torch.cuda.Event") -> float:
        return float(start.elapsed_time(end)) / 1000

    def _record(self) -> "torch.cuda.Event":
        event: torch.cuda.Event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


def select_clock(device: DeviceSpec) -> Clock:
    """Return the clock for `device`. None selects the GPU with the most reserved memory, or the CPU."""
    torch = sys.modules.get("torch")
    if device is None and torch and torch.cuda.is_initialized():
        # Do not use the current device: an event would create a CUDA context on it even if the program does
        # not use it.
        reserved_bytes = [torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count())]
        device = reserved_bytes.index(max(reserved_bytes)) if any(reserved_bytes) else None
    if device is None or str(device) == "cpu":
        return HOST_CLOCK
    from fastload.torch_utils.devices import resolve_device

    resolved = resolve_device(device)
    return CudaClock(resolved) if resolved.type == "cuda" else HOST_CLOCK


HOST_CLOCK: Clock = HostClock()
