"""Attribution of loading time to stages, by the functions on the call stack."""

import gc
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any

__all__ = ["CACHE", "DECODE", "MASKS", "OTHER", "PIXELS", "READ", "divide_time"]

READ = "read"
DECODE = "decode"
MASKS = "masks"
OTHER = "other loading"
CACHE = "cache"
PIXELS = "render pixels"

# Regular expressions that are searched for in "path:function_name". The first stage that matches applies.
# Time goes to the innermost stage on the stack, so a lazy decode inside a transform counts as decoding.
# A test checks that each pattern that starts with "fastload/" matches a function, so list one per entry.
_STAGE_PATTERNS = {
    CACHE: (
        r"fastload/cache/function_cache.py:get_or_compute",
        r"fastload/cache/methods.py:build_cache_key",
        r"fastload/introspection/transforms.py:run_transform",
        r"fastload/introspection/transforms.py:run_remaining_steps",
        r"fastload/adapters/mmdet/cached_prefix.py:__call__",
    ),
    PIXELS: (r"fastload/augmentation/rendering/cpu_images.py:render_image",),
    MASKS: (
        r"pycocotools/mask.py:|pycocotools/coco.py:annTo|PIL/ImageDraw.py:|skimage/draw/",
        r"fastload/memory/mask_pool.py:",
    ),
    READ: (
        r"numpy/lib/_?npyio\w*.py:|torch/serialization.py:|h5py/|/json/|/xml/|pandas/io/|mmengine/fileio/",
        r"torchvision/io/image.py:read_file",
        r"fastload/storage/lmdb_store.py:",
        r"fastload/detection/dataset.py:",
    ),
    DECODE: (
        r"PIL/ImageFile.py:load|PIL/Image.py:(open|convert)$|PIL/\w+Plugin.py:load|skimage/io/|imageio/",
        r"torchvision/io/image.py:|tifffile/|turbojpeg|mmcv/image/io.py:",
        r"fastload/readers/images.py:",
    ),
}
# This function may do the work of the mmdet transform in its first argument without calling it.
_MMDET_STEP_RUNNER_PATTERN = r"fastload/adapters/mmdet/shortcuts.py:run_step$"
_NATIVE_FUNCTION_STAGES = {
    **dict.fromkeys(("imread", "imdecode"), DECODE),
    **dict.fromkeys(
        ("open", "read", "readinto", "readall", "readlines", "fromfile", "stat", "listdir"), READ
    ),
    **dict.fromkeys(("fillPoly", "fillConvexPoly", "drawContours"), MASKS),
}
_TRANSFORM_METHOD_NAMES = ("__call__", "_wrapped_call_impl", "forward", "apply")
_MAX_OVERHEAD_FRACTION = 0.9


def divide_time(
    function: Callable[[], object], seconds: float, transforms: Iterable[object]
) -> dict[str, float]:
    """Run `function` under a profiler, and divide `seconds`, its unprofiled duration, among stages.

    Each of `transforms` is a stage of its own. The result is ordered by first appearance.
    """
    profiler, was_gc_enabled = _StageProfiler(transforms), gc.isenabled()
    gc.disable()  # One collection can take longer than the pass, and would be charged to one stage.
    sys.setprofile(profiler)
    try:
        function()
    finally:
        sys.setprofile(None)
        if was_gc_enabled:
            gc.enable()
    # The profiler adds a constant overhead per event, which inflates stages written in Python the most.
    excess_per_event = max(sum(profiler.seconds.values()) - seconds, 0) / profiler.event_counts.total()
    # A scheduling pause also adds to the excess, so the stage with the fastest events bounds the overhead.
    min_seconds_per_event = min(
        elapsed / profiler.event_counts[stage] for stage, elapsed in profiler.seconds.items()
    )
    overhead_per_event = min(excess_per_event, _MAX_OVERHEAD_FRACTION * min_seconds_per_event)
    shares = {
        stage: elapsed - overhead_per_event * profiler.event_counts[stage]
        for stage, elapsed in profiler.seconds.items()
    }
    return {stage: seconds * share / sum(shares.values()) for stage, share in shares.items()}


class _StageProfiler:
    def __init__(self, transforms: Iterable[object]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.event_counts: Counter[str] = Counter()
        self._names: dict[int, str] = {}
        self._live_keys: list[object] = []  # These references keep the ids in `_names` unique.
        for transform in transforms:
            self._register_transform(transform)
        self._stack, self._event_start = [OTHER], time.perf_counter()

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        stage = self._stack[-1]
        self.seconds[stage] += time.perf_counter() - self._event_start
        self.event_counts[stage] += 1
        if event == "call":
            self._stack.append(
                self._get_transform_name(frame) or _resolve_stage(stage, _classify_code(frame.f_code))
            )
        elif event == "c_call":
            is_unpickling = function.__name__ == "load" and function.__module__ == "_pickle"
            self._stack.append(
                _resolve_stage(
                    stage, READ if is_unpickling else _NATIVE_FUNCTION_STAGES.get(function.__name__)
                )
            )
        elif len(self._stack) > 1:
            self._stack.pop()
        self._event_start = time.perf_counter()

    def _get_transform_name(self, frame: FrameType) -> str | None:
        code = frame.f_code
        if _is_mmdet_step_runner(code):
            return (
                None if self._stack[-1] == CACHE else self._names.get(id(frame.f_locals[code.co_varnames[0]]))
            )
        if code.co_name not in _TRANSFORM_METHOD_NAMES or not code.co_argcount:
            return self._names.get(id(code))
        owner = frame.f_locals.get(code.co_varnames[0])
        if _get_composed_steps(owner) is not None:
            self._register_transform(owner)
        return self._names.get(id(owner))

    def _register_transform(self, transform: object) -> None:
        if (steps := _get_composed_steps(transform)) is not None:
            for step in steps:
                self._register_transform(step)
            return
        function = getattr(transform, "func", transform)
        if id(key := getattr(function, "__code__", transform)) not in self._names:
            name = getattr(function, "__name__", type(function).__name__)
            duplicate_count = sum(
                registered_name.partition(" #")[0] == name for registered_name in self._names.values()
            )
            self._names[id(key)] = f"{name} #{duplicate_count + 1}" if duplicate_count else name
            self._live_keys.append(key)


def _resolve_stage(outer: str, inner: str | None) -> str:
    return outer if inner is None or outer == CACHE else inner


def _get_composed_steps(value: object) -> Sequence[object] | None:
    steps = getattr(value, "transforms", None) if "Compose" in type(value).__name__ else None
    return steps if isinstance(steps, (list, tuple)) else None


@cache
def _classify_code(code: CodeType) -> str | None:
    location = _format_location(code)
    for stage, patterns in _STAGE_PATTERNS.items():
        if any(re.search(pattern, location) for pattern in patterns):
            return stage
    return None


@cache
def _is_mmdet_step_runner(code: CodeType) -> bool:
    return re.search(_MMDET_STEP_RUNNER_PATTERN, _format_location(code)) is not None


def _format_location(code: CodeType) -> str:
    return f"{code.co_filename.replace(os.sep, '/')}:{code.co_name}"
