"""Shared benchmark code: data paths, interleaved timing and Markdown output."""

import argparse
import datetime
import itertools
import math
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

try:
    from fastload.system.resources import count_usable_cores
except ImportError:  # Benchmarks that use only public names also run against older versions of fastload.
    from os import process_cpu_count as count_usable_cores

ROOT = Path(__file__).resolve().parents[1]
ROUND_COUNT = 5
distinct_budgets = itertools.count(1 << 40)
"""Values for `max_bytes`. In-memory caches with different values share no samples."""
_report_file = sys.stdout


def get_coco_directory():
    """Return the directory that contains `instances.json` and `images/`."""
    if "FASTLOAD_DATA" not in os.environ:
        sys.exit("Set FASTLOAD_DATA to a directory with coco/instances.json and coco/images")
    return Path(os.environ["FASTLOAD_DATA"]) / "coco"


def run_parts(functions, *packages):
    """Call each of `functions` with a scratch directory, or only those named on the command line.

    The command-line name of a function omits its `benchmark_` prefix.
    The versions of `packages` are printed last.
    """
    global _report_file
    parts = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    requested_names = parser.parse_args().parts or list(parts)
    if unknown_names := [name for name in requested_names if name not in parts]:
        parser.error(f"unknown part {unknown_names[0]!r}; choose from {', '.join(parts)}")
    multiprocessing.set_start_method("fork", force=True)  # The fastest start method, for peers too.
    # Redirect stdout to stderr, to keep the frameworks' own output out of the tables.
    _report_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name, part in parts.items():
        if name in requested_names:
            with tempfile.TemporaryDirectory() as scratch_directory:
                part(Path(scratch_directory))
    print_paragraph(describe_machine(*packages))


def describe_machine(*packages):
    processor_name = (
        re.search("model name.*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or platform.machine()
    )
    installed = (package for name in packages for package in itertools.islice(distributions(name=name), 1))
    versions = "".join(f", {package.name} {package.version}" for package in installed)
    cores = f"{count_usable_cores()} cores of an {processor_name}"
    return f"*{datetime.date.today()}, {cores}, Python {platform.python_version()}{versions}.*"


def is_installed(module, name):
    with suppress(ModuleNotFoundError):
        if find_spec(module):
            return True
    print_paragraph(f"**Skipped: {name} is not installed.**")
    return False


def ensure_stack(name):
    """Install the framework environment `name` if necessary, and return whether it is usable."""
    return not subprocess.run([ROOT / "tools/stack.sh", name, "-c", ""], stdout=sys.stderr).returncode


def get_checkout_path(variable):
    if variable not in os.environ:
        print_paragraph(f"**Skipped: `{variable}` names no checkout.**")
    return os.environ.get(variable)


def time_call(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure_mean_seconds(function, min_seconds):
    """Return the mean duration of `function`, over calls that total at least `min_seconds`."""
    call_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < min_seconds:
        function()
        call_count += 1
    return elapsed / call_count


def exhaust_iterable(iterable):
    for _ in iterable:
        pass


def make_python_command(*args):
    """Return a function that runs Python with `args`."""
    return partial(subprocess.run, [sys.executable, *args], check=True, capture_output=True)


def measure_images_per_second(loader, image_count):
    """Measure over whole epochs of `image_count` images, for at least one second."""
    return image_count / measure_mean_seconds(partial(exhaust_iterable, loader), 1)


def find_best_setting(candidates, image_count, measure_rate=measure_images_per_second):
    """Return the description of the fastest candidate, and a function that measures it again.

    `candidates` maps descriptions to loader factories.
    """
    best = (0,)
    for description, make_loader in candidates.items():
        next(iter(loader := make_loader()))  # Starts the workers.
        speed = (measure := partial(measure_rate, loader, image_count))()
        print(f"  {description}: {speed:.0f} images/s", file=sys.stderr)
        best = max(best, (speed, description, measure), key=lambda candidate: candidate[0])
    return best[1:]


def measure_interleaved(measurements, round_count=ROUND_COUNT):
    """Return the median of each measurement. They alternate, so that background load affects all."""
    results = [{name: measure() for name, measure in measurements.items()} for _ in range(round_count)]
    return {name: statistics.median(result[name] for result in results) for name in measurements}


def format_number(value):
    """Format with three significant digits, or with all digits before the decimal point."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}" if value else "0"


def format_ratio(value):
    return f"{format_number(value) if value >= 1 else format(value, '.2f')}x"


def format_target_cells(value, target, at_most=False, unit="x"):
    """Return two table cells: `value`, and `target` with a marker if it was missed."""
    is_met = value <= target if at_most else value >= target
    target_text = f"{'At most ' * at_most}{target:,}{unit}"
    return format_ratio(value) if unit == "x" else format_number(
        value
    ) + unit, target_text if is_met else f"{target_text}, **missed**"


def print_table(header, rows):
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    cells = ([cell if isinstance(cell, str) else format_number(cell) for cell in line] for line in lines)
    print_paragraph("\n".join(f"| {' | '.join(line)} |" for line in cells))


def print_paragraph(text):
    print(text, end="\n\n", file=_report_file, flush=True)
