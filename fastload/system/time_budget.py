"""A limit on the fraction of wall time that optional work may take."""

import time

__all__ = ["TimeBudget"]


class TimeBudget:
    """Time spent in `with` blocks may average `share` of wall time, after a first `burst` of seconds."""

    def __init__(self, share: float, burst: float) -> None:
        self._fraction, self._burst_window_seconds = share, burst / share
        self._next_allowed_time = self._start_time = float("-inf")

    def has_time_left(self) -> bool:
        return time.monotonic() >= self._next_allowed_time

    def __enter__(self) -> None:
        self._start_time = time.monotonic()

    def __exit__(self, *_: object) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        self._next_allowed_time = (
            max(self._next_allowed_time, self._start_time - self._burst_window_seconds)
            + elapsed_seconds / self._fraction
        )
