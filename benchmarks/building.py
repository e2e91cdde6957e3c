"""`fastload build-cache` against one parallel pass that stores nothing, and command start-up times."""

import shutil
from functools import partial

from common import (
    ROOT,
    format_target_cells,
    get_coco_directory,
    make_python_command,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)

FASTLOAD = "-m", "fastload"


def benchmark_building(scratch_directory):
    def time_build(decoded):
        shutil.rmtree(cache := scratch_directory / decoded, ignore_errors=True)
        source = get_coco_directory() / "instances.json"
        return time_call(
            make_python_command(*FASTLOAD, "build-cache", source, "-o", cache, "--decoded", decoded)
        )

    time_baseline = partial(
        time_call,
        make_python_command(ROOT / "benchmarks/baseline_commands.py", "decode", get_coco_directory()),
    )
    timings = measure_interleaved(
        {"pass": time_baseline} | {mode: partial(time_build, mode) for mode in ("all", "none")}
    )
    rows = [
        [
            "One parallel pass of Pillow and pycocotools that stores nothing",
            baseline_seconds := timings.pop("pass"),
        ]
    ]
    for mode, elapsed in timings.items():
        rows.append(
            [
                f"`build-cache --decoded {mode}`",
                elapsed,
                *format_target_cells(elapsed / baseline_seconds, 1.5, at_most=True),
            ]
        )
    print_table(["Command", "Seconds", "Over one pass", "Target"], rows)


def benchmark_startup(scratch_directory):
    runs = {
        "`python -c pass`": make_python_command("-c", "pass"),
        "`fastload --help`": make_python_command(*FASTLOAD, "--help"),
        "`fastload --version`, which asks torch for the device": make_python_command(*FASTLOAD, "--version"),
        "`fastload watch -- true`": make_python_command(*FASTLOAD, "watch", "--", "true"),
    }
    rows = {
        name: [elapsed]
        for name, elapsed in measure_interleaved(
            {name: partial(time_call, run) for name, run in runs.items()}
        ).items()
    }
    rows["`fastload --help`"] = format_target_cells(*rows["`fastload --help`"], 0.3, at_most=True, unit=" s")
    print_table(["Command", "Seconds", "Target"], [[name, *cells] for name, cells in rows.items()])


if __name__ == "__main__":
    run_parts([benchmark_building, benchmark_startup], "pillow", "pycocotools")
