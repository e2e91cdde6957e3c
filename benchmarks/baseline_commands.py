"""Plain equivalents of fastload's commands. Usage: baseline_commands.py JOB DIRECTORY

The jobs are `decode`, which stores nothing, `store` and `count`.
"""

import multiprocessing
import os
import sys
import tempfile
from collections import Counter, deque

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

job, directory = sys.argv[1:]
coco = COCO(f"{directory}/instances.json")


def open_image(image_id):
    return Image.open(f"{directory}/images/{coco.imgs[image_id]['file_name']}")


def decode_sample(image_id):
    image = np.asarray(open_image(image_id).convert("RGB"))
    masks = (coco.annToMask(annotation) for annotation in coco.imgToAnns[image_id])
    if job == "store":
        np.savez(f"{output_directory}/{image_id}", image, [np.packbits(mask.T) for mask in masks])
    else:
        deque(masks, maxlen=0)


if job != "count":
    output_directory = tempfile.mkdtemp(dir=directory) if job == "store" else None
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(decode_sample, coco.imgs)
    if output_directory:
        os.sync()
else:
    print(Counter(open_image(image_id).size for image_id in coco.imgs))
    print(Counter(annotation["category_id"] for annotation in coco.anns.values()))
