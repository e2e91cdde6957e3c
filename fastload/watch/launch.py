"""Running a command so that each Python process in it writes a trace."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fastload.starvation.traces.writer import DIRECTORY_VARIABLE, LAUNCH_VARIABLE

__all__ = ["run_watched"]

_FORWARDED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")


def run_watched(command: Sequence[str], directory: Path, launch_id: str) -> int:
    """Run `command` with this process's streams and process group. Return its exit code, as a shell would."""
    paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        DIRECTORY_VARIABLE: str(directory),
        LAUNCH_VARIABLE: launch_id,
    }
    child: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int, _: object) -> None:
        if child is None:
            pending_signals.append(signal_number)
        # The terminal sends keyboard signals to the whole foreground group, including the child.
        elif not (signal.Signals(signal_number).name in _KEYBOARD_SIGNALS and _is_in_foreground()):
            child.send_signal(signal_number)

    signal_numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, stays ignored.
    previous_handlers = {
        number: signal.signal(number, forward_signal)
        for number in signal_numbers
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
        for signal_number in pending_signals:
            child.send_signal(signal_number)
        exit_code = child.wait()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    return exit_code if exit_code >= 0 else 128 - exit_code


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
