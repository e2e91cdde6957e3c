"""Measuring the input-bound ratio in Keras's `fit`."""

import sys
from importlib import import_module
from typing import Any

from fastload.starvation.report import Report
from fastload.starvation.step_timer import StepTimer

__all__ = ["InputBoundCallback"]


def InputBoundCallback() -> Any:
    """Create a Keras callback that measures how long training waits for input.

    Pass it last in `model.train(..., custom_callbacks=[...])`. It adds `input_bound` to each epoch's logs,
    and prints a report when training ends.

    Returns:
        A `keras.callbacks.Callback` whose `report()` returns the report at any time.

    Raises:
        RuntimeError: When training begins, if Keras is in eager mode.
    """
    keras = getattr(sys.modules.get("mrcnn.model"), "keras", None) or import_module("tensorflow").keras
    return type("InputBoundCallback", (_StepTimingMixin, keras.callbacks.Callback), {})()


class _StepTimingMixin:
    """Times the interval between steps, in which `fit` fetches a batch in graph mode."""

    model: object

    def __init__(self) -> None:
        super().__init__()
        self._timer = StepTimer()

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if hasattr(self.model, "make_train_function") and not any(
            cls.__module__.endswith("training_v1") for cls in type(self.model).__mro__
        ):
            raise RuntimeError(
                "InputBoundCallback needs Keras's graph mode, as after disable_eager_execution(). In eager "
                "mode, fit() fetches its batches inside the step, where a callback cannot time it"
            )

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._timer.start_epoch()

    def on_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._timer.start_step()

    def on_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._timer.end_step()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if logs is not None:
            logs["input_bound"] = self._timer.recorder.current().get("input_bound_ratio", float("nan"))

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        print(self.report())

    def report(self) -> Report:
        """Summarize how long training has waited for input.

        Returns:
            The report on all steps so far, as from `StarvationDetector.report`.
        """
        return self._timer.report()
