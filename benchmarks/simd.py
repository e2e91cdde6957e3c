"""The same pipelines on Pillow and on Pillow-SIMD, each in a process of its own."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import peers
from common import (
    ROOT,
    ensure_stack,
    format_ratio,
    get_coco_directory,
    measure_images_per_second,
    measure_interleaved,
    print_paragraph,
    print_table,
    run_parts,
)
from plain_datasets import lower_spot_check_rate
from torchvision.transforms import v2
from unusual_cases import Case, write_case

from fastload import CachedDataset, SharedCollate
from fastload.system.resources import count_usable_cores

PHOTOS = Case("", image_count=32, size=(1536, 2048))
PYTHONS = {"Pillow": [sys.executable], "Pillow-SIMD": [ROOT / "tools/stack.sh", "simd"]}


def make_pil_loader(directory, is_cached):
    steps = v2.Compose([v2.RandomHorizontalFlip(), v2.Resize(800, max_size=1333), v2.ToImage()])
    dataset = peers.wrap_dataset_for_transforms_v2(
        peers.make_coco_detection(directory, steps), ("boxes", "labels")
    )
    if is_cached:
        return peers.make_data_loader(
            lower_spot_check_rate(CachedDataset(dataset)), count_usable_cores(), collate=SharedCollate(list)
        )
    return peers.make_data_loader(dataset, count_usable_cores())


def list_pipelines(scratch_directory):
    return {
        "torchvision on PIL images, with boxes: COCO": partial(make_pil_loader, get_coco_directory(), False),
        "The same with `CachedDataset` and `SharedCollate`": partial(
            make_pil_loader, get_coco_directory(), True
        ),
        "torchvision on PIL images: 3-megapixel photos": partial(
            make_pil_loader, scratch_directory / "photos", False
        ),
    }


def serve_measurements(scratch_directory):
    """Read pipeline names from stdin, and write the images per second of each to stdout."""
    response_file, sys.stdout = sys.stdout, sys.stderr
    name = loader = None
    for line in sys.stdin:
        if line != name:
            name, loader = line, list_pipelines(scratch_directory)[line.strip()]()
            measure_images_per_second(loader, 1)
        print(measure_images_per_second(loader, len(loader.dataset)), file=response_file, flush=True)


def benchmark_pillow_simd(scratch_directory):
    if not ensure_stack("simd"):
        return print_paragraph("**Skipped: Pillow-SIMD could not be built.**")
    write_case(PHOTOS, scratch_directory / "photos")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = {
        name: subprocess.Popen([*python, __file__, "--serve", scratch_directory], **pipes)
        for name, python in PYTHONS.items()
    }

    def request_measurement(server, pipeline):
        print(pipeline, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    rows = []
    for pipeline in list_pipelines(scratch_directory):
        plain, simd = measure_interleaved(
            {name: partial(request_measurement, server, pipeline) for name, server in servers.items()}
        ).values()
        rows.append([pipeline, plain, simd, format_ratio(simd / plain)])
    for server in servers.values():
        server.communicate()
    version = subprocess.check_output([*PYTHONS["Pillow-SIMD"], "-c", "import PIL; print(PIL.__version__)"])
    print_table(["Pipeline", "Pillow, images/s", f"Pillow-SIMD {version.decode().strip()}", "Ratio"], rows)


if __name__ == "__main__":
    serve_measurements(Path(sys.argv[2])) if "--serve" in sys.argv else run_parts(
        [benchmark_pillow_simd], "pillow", "torchvision"
    )
