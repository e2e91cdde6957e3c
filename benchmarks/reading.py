"""Reading annotations of COCO's size against pycocotools, and `verify` against reading the cache's file."""

import json
import os
import subprocess
import sys
from functools import partial

from common import (
    format_target_cells,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)

from fastload.detection.building.build import build_cache
from fastload.diagnostics.inspection.verify import verify_cache

IMAGE_COUNT, INSTANCE_COUNT, VERIFIED_IMAGE_COUNT = 118_000, 860_000, 4000
READERS = {
    "pycocotools": "from pycocotools.coco import COCO; COCO(sys.argv[1])",
    "fastload": "from fastload.readers.formats import open_source; open_source(pathlib.Path(sys.argv[1]))",
}


def write_source(directory, image_count, instance_count, is_distinct):
    """Repeat the real images and annotations. `is_distinct` makes files differ, since equal ones share a
    record.
    """
    real = json.loads((get_coco_directory() / "instances.json").read_text())
    by_image = {image["id"]: [] for image in real["images"]}
    for annotation in real["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    content = {"categories": real["categories"], "images": [], "annotations": []}
    (directory / "images").mkdir(parents=True)
    for index in range(image_count):
        image, path = real["images"][index % len(real["images"])], directory / f"images/{index:012}.jpg"
        original = get_coco_directory() / "images" / image["file_name"]
        path.write_bytes(original.read_bytes() + b"%d" % index) if is_distinct else path.symlink_to(original)
        content["images"].append(image | {"id": index, "file_name": path.name})
        max_annotation_count = instance_count * (index + 1) // image_count - len(content["annotations"])
        for annotation in by_image[image["id"]][:max_annotation_count]:
            content["annotations"].append(annotation | {"id": len(content["annotations"]), "image_id": index})
    (directory / "instances.json").write_text(json.dumps(content))
    return directory / "instances.json", len(content["annotations"])


def benchmark_reading(directory):
    file, count = write_source(directory, IMAGE_COUNT, INSTANCE_COUNT, is_distinct=False)
    peaks = {}

    def run_reader(name):
        program = f"import sys, pathlib; {READERS[name]}; print(open('/proc/self/status').read())"
        status = subprocess.check_output([sys.executable, "-c", program, file], text=True)
        peaks[name] = int(status.partition("VmHWM:")[2].split()[0]) / 1000

    timings = measure_interleaved({name: partial(time_call, partial(run_reader, name)) for name in READERS})
    title = f"{IMAGE_COUNT:,} images, {count:,} instances, {file.stat().st_size / 1e6:.0f} MB"
    rows = [["Seconds", *timings.values()], ["Peak MB", *peaks.values()]]
    print_table(
        [title, *READERS, "Ratio", "Target"],
        [[*row, *format_target_cells(row[2] / row[1], 0.5, True)] for row in rows],
    )


def benchmark_verifying(directory):
    source, _ = write_source(directory, VERIFIED_IMAGE_COUNT, 8 * VERIFIED_IMAGE_COUNT, is_distinct=True)
    rows = []
    for decoded in ("all", "none"):
        size = build_cache(source, cache := directory / "cache", decoded=decoded).bytes

        def read_file(cache=cache):
            with open(cache / "data.mdb", "rb", buffering=0) as file:
                buffer = bytearray(1 << 20)
                while file.readinto(buffer):
                    pass

        def time_cold(function, cache=cache):
            with open(cache / "data.mdb", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return time_call(function)

        for state, timer in (("the page cache", time_call), ("disk", time_cold)):
            timings = measure_interleaved(
                {"read": partial(timer, read_file), "verify": partial(timer, partial(verify_cache, cache))}
            )
            title = f"`--decoded {decoded}`, {size / 1e9:.1f} GB, from {state}"
            rows.append(
                [title, *timings.values(), *format_target_cells(timings["read"] / timings["verify"], 0.5)]
            )
    print_table(["Cache", "Read, s", "`verify`, s", "Speed", "Target"], rows)


if __name__ == "__main__":
    run_parts([benchmark_reading, benchmark_verifying], "pycocotools", "msgspec", "lmdb")
