"""Timers around torch's backward pass, optimizer step and collectives, which separate a step's phases.

A rank that waits for a late peer spends that time in `sync`, so the late rank is known without communication.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from fastload.starvation.live.loop_timer import LoopTimer, thread_state
from fastload.starvation.live.segments import Segment

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

__all__ = ["install_probes"]

P = ParamSpec("P")
T = TypeVar("T")

# Name prefixes of ProcessGroup's methods. The functions in torch.distributed are not wrapped, because
# torch.compile recognizes them by identity.
_COLLECTIVES = (
    *("allreduce", "all_reduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all"),
    *("reduce", "_reduce_scatter", "broadcast", "gather", "scatter", "send", "recv"),
    *("barrier", "monitored_barrier"),
)
_SHARED_STEPS_REASON = (
    "Several detectors traced the same steps, so the trace counts their time more than once. Wrap the "
    "combined iterable, such as zip(a, b), in one StarvationDetector, or use `fastload watch`."
)

_wrapped_collectives: set[str] = set()


def install_probes(*, time_collectives: bool) -> None:
    """Install the probes if the program has imported torch. A missing name disables only its own probe."""
    if (torch := sys.modules.get("torch")) is None:
        return
    if not hasattr(torch.autograd.backward, "is_timed"):
        torch.autograd.backward = _wrap_backward(torch, torch.autograd.backward)
        _hide_from_compiler(torch, torch.autograd.backward)
        _register_optimizer_hook(torch)
    if time_collectives and not _wrapped_collectives:
        group = _find_attribute(torch, "distributed.ProcessGroup")
        for owner, name in (
            *((group, name) for name in dir(group) if name.startswith(_COLLECTIVES)),
            (_find_attribute(torch, "distributed.Work"), "wait"),
            (torch.distributed, "_broadcast_coalesced"),
        ):
            with suppress(AttributeError, TypeError):
                setattr(owner, name, _wrap_collective(getattr(owner, name)))
                _wrapped_collectives.add(name)
        _hide_from_compiler(torch, _wrap_collective(print))  # All wrappers share one code object.


def _find_attribute(root: object, *paths: str) -> Any:
    """Return the value at the first of the dotted `paths` that exists under `root`, or None."""
    for path in paths:
        with suppress(AttributeError):
            return attrgetter(path)(root)
    return None


def _find_is_compiling(torch: ModuleType) -> Callable[[], bool]:
    paths = ("compiler.is_dynamo_compiling", "compiler.is_compiling", "_utils.is_compiling")
    return _find_attribute(torch, *paths) or bool


def _hide_from_compiler(torch: ModuleType, function: Callable[..., object]) -> None:
    """Make torch.compile skip `function` and its callees.

    `torch.compiler.disable` would import the compiler and add overhead to every call.
    """
    with suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):  # torch 2.6 and earlier cannot skip the callees.
            frames.skip_code(function.__code__)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _register_optimizer_hook(torch: ModuleType) -> None:
    is_compiling = _find_is_compiling(torch)

    def end_optimizer_step(optimizer: object, args: object, kwargs: object) -> None:
        if is_compiling():
            return
        for reference in thread_state.timers:
            segment = (timer := reference()) and timer.segment
            if segment and segment.update_start is not None and (event := segment.record_event()) is not None:
                segment.update_start = event

    optimizers = sys.modules.get("torch.optim.optimizer")
    if register_hook := _find_attribute(optimizers, "register_optimizer_step_post_hook"):
        _hide_from_compiler(torch, end_optimizer_step)
        register_hook(end_optimizer_step)


def _wrap_backward(torch: ModuleType, backward: Callable[P, T]) -> Callable[P, T]:
    is_compiling = _find_is_compiling(torch)
    get_graph_task_id = _find_attribute(torch, "_C._current_graph_task_id") or (lambda: -1)
    queue_callback = _find_attribute(torch, "autograd.Variable._execution_engine.queue_callback")

    @wraps(backward)
    def time_backward(*args: P.args, **kwargs: P.kwargs) -> T:
        # Activation checkpointing calls backward from inside backward, where the graph task id is not -1.
        if is_compiling() or get_graph_task_id() != -1:
            return backward(*args, **kwargs)
        thread_state.has_run_backward = True
        segments: list[Segment] = []
        hook = None
        for reference in thread_state.timers:
            if (timer := reference()) and (segment := timer.start_backward()):
                if segments:
                    _detect_shared_steps()
                segments.append(segment)
                if timer.has_peers and queue_callback and not hook:
                    with suppress(Exception):  # `backward` raises the right error for invalid arguments.
                        hook = _hook_last_gradient(torch, queue_callback, args[0], segments)
        try:
            return backward(*args, **kwargs)
        finally:
            if hook:
                hook.remove()
                for segment in segments:
                    segment.end_sync()
            for segment in segments:
                segment.backward_end = segment.update_start = segment.record_event()

    vars(time_backward)["is_timed"] = True
    return time_backward


def _list_active_timers() -> list[LoopTimer]:
    return [timer for reference in thread_state.timers if (timer := reference()) and timer.segment]


def _detect_shared_steps() -> None:
    """Invalidate each trace in which two timers record the current backward pass."""
    traces = [
        timer.recorder.trace
        for timer in _list_active_timers()
        if timer.segment and timer.segment.backward_start is not None and timer.segment.backward_end is None
    ]
    for trace in traces:
        if trace and traces.count(trace) > 1:
            trace.invalidate(_SHARED_STEPS_REASON)


def _hook_last_gradient(
    torch: ModuleType,
    queue_callback: Callable[[Callable[[], object]], None],
    roots: Any,
    segments: list[Segment],
) -> "RemovableHandle | None":
    """Start a sync interval in `segments` once all gradients are computed.

    Final callbacks run in order, so one that is queued at the root runs before DDP's, which waits for peers.
    """
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return None

    def queue_sync_start(_: object) -> None:
        queue_callback(lambda: [segment.start_sync() for segment in segments])

    root = roots if isinstance(roots, torch.Tensor) else roots[0]
    handle: RemovableHandle = root.register_hook(queue_sync_start)
    return handle


def _wrap_collective(collective: Callable[P, T]) -> Callable[P, T]:
    @wraps(collective)
    def time_collective(*args: P.args, **kwargs: P.kwargs) -> T:
        timers = _list_active_timers()
        segments = [timer.segment for timer in timers if timer.segment and timer.segment.start_sync()]
        try:
            return collective(*args, **kwargs)
        finally:
            for segment in segments:
                segment.end_sync()

    return time_collective
