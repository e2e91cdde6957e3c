"""Measures a loop whose loader cannot be wrapped, from callbacks at the start and end of its steps."""

import time

from fastload.starvation.columns import FIRST
from fastload.starvation.frameworks import detect_framework
from fastload.starvation.live.recorder import Recorder
from fastload.starvation.report import Report, make_report

__all__ = ["StepTimer"]


class StepTimer:
    """Requires steps that block until the device is idle, and a loop that only fetches between them."""

    def __init__(self) -> None:
        self.recorder = Recorder(None)
        self.recorder.framework = detect_framework()
        self.start_epoch()

    def start_epoch(self) -> None:
        self._edge = FIRST
        self._step_end_time = self._step_start_time = time.perf_counter()

    def start_step(self) -> None:
        self._step_start_time = time.perf_counter()

    def end_step(self) -> None:
        wait_seconds, self._step_end_time = self._step_start_time - self._step_end_time, time.perf_counter()
        work_seconds = self._step_end_time - self._step_start_time
        self.recorder.add_row([0, self._edge, wait_seconds, wait_seconds, work_seconds, 0, 0, 0, 0, 0])
        self._edge = 0

    def report(self) -> Report:
        return make_report(self.recorder.build_timeline())
