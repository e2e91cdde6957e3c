"""A simulated clock, which makes ratios exact, and traces of simulated jobs."""

import numpy as np

from fastload import StarvationDetector
from fastload.starvation.columns import COLUMNS, FIRST
from fastload.starvation.live.clocks import DeviceMemory
from fastload.starvation.sources import read_run
from fastload.starvation.traces import format as trace_format
from fastload.starvation.traces.writer import TraceWriter


class SimulatedMachine:
    """A host, and a device that works through its queue asynchronously."""

    name, has_memory = "simulated", False

    def __init__(self):
        self.now = self.device_done = 0
        self.device_memory = DeviceMemory()

    def advance_time(self, seconds):
        self.now += seconds

    def launch(self, seconds):
        self.device_done = self.record_event() + seconds

    def read_memory(self):
        return self.device_memory

    def record_event(self):
        return max(self.now, self.device_done)

    record_phase_event = record_event

    def is_complete(self, event):
        return event <= self.now

    def wait_for_event(self, event):
        self.now = max(self.now, event)

    def get_elapsed_seconds(self, start, end):
        assert self.is_complete(end)
        return end - start


class Loader:
    def __init__(self, machine, wait, start=0, steps=20):
        self.machine, self.wait, self.start, self.steps = machine, wait, start, steps

    def __iter__(self):
        self.machine.advance_time(self.start)
        return (self.machine.advance_time(self.wait) for _ in range(self.steps))


def run_loop(machine, loader, step, epochs=1, **kwargs):
    detector = StarvationDetector(loader, device="cpu", **kwargs)
    for epoch in range(epochs):
        machine.advance_time(100 if epoch else 0)  # Validation must not dilute the ratio.
        for _ in detector:
            machine.advance_time(step)
    return detector.report()


def write_job(directory, wait, forward, backward=0.0, memory=None):
    """Times are (ranks, steps). Ranks meet at the end of backward. `memory(step)` gives readings."""
    wait, forward, backward = np.broadcast_arrays(*map(np.atleast_2d, (wait, forward, backward)))
    arrival = wait + forward + backward
    directory.mkdir(exist_ok=True)
    for rank in range(len(wait)):
        rows = np.zeros((wait.shape[1], 1 + len(COLUMNS)))
        rows[0, 1] = FIRST
        rows[:, 2], rows[:, 4], rows[:, 5] = wait[rank], forward[rank], backward[rank]
        rows[:, 7] = arrival.max(0) - arrival[rank]
        writer = TraceWriter(directory)
        writer._rank_and_world_size = rank, len(wait)
        writer.register_loader(trace_format.Loader(0, "simulated"))
        size = max(10, len(rows) // 100)
        for start in range(0, len(rows), size):
            writer.add_steps(rows[start : start + size], "cpu")
            if memory:
                writer.add(trace_format.Memory(memory(start + size)))
        writer.write()
    return directory


def report_job(directory, *times, **kwargs):
    return read_run(write_job(directory, *times, **kwargs)).report


def list_finding_kinds(report):
    return [finding.kind for finding in report.findings]
