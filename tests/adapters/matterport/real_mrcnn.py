"""Matterport's own code, and datasets for it. The benchmark uses these too.

PYTHONPATH can name a fork's checkout. Mock modules replace a missing TensorFlow, which no data code uses.
"""

import json
import os
import random
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import setuptools  # noqa: F401  It provides distutils, which mrcnn imports.
import skimage.draw
import skimage.io
from pycocotools.coco import COCO


def _install_keras_modules():
    layers = {
        "": "",
        ".backend": ".backend",
        ".layers": ".layers",
        ".engine": ".layers",
        ".models": ".models",
    }
    if find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import tf_keras

        sys.modules.update(
            {f"keras{name}": getattr(tf_keras, real[1:], tf_keras) for name, real in layers.items()}
        )
        sys.modules["keras"].engine = tf_keras.layers
        return
    empty = MagicMock(__version__="2.2", __path__=[], __spec__=None)
    empty.Layer = empty.BatchNormalization = empty.Sequence = empty.Model = empty.Callback = type(
        "Empty", (), {}
    )
    empty.keras = empty.backend = empty.layers = empty.engine = empty.models = empty.utils = (
        empty.callbacks
    ) = empty
    names = [f"{root}{name}" for root in ("keras", "tensorflow.keras") for name in (*layers, ".utils")]
    names += [
        "tensorflow",
        "tensorflow.python",
        "tensorflow.python.eager",
        "tensorflow.compat",
        "tensorflow.compat.v1",
    ]
    sys.modules.update(dict.fromkeys(names, empty))


_install_keras_modules()
from mrcnn import model, utils  # noqa: E402
from mrcnn.config import Config  # noqa: E402

IS_UPSTREAM = hasattr(model, "data_generator")
_original_resize = utils.resize


def resize_with_bool_support(image, *args, **kwargs):
    """scikit-image no longer interpolates bool, so mini masks need this conversion to float."""
    return _original_resize(image.astype(float) if image.dtype == bool else image, *args, **kwargs)


utils.resize = resize_with_bool_support


def make_config(**settings):
    return type("Settings", (Config,), {"NAME": "test", "IMAGES_PER_GPU": 1, "NUM_CLASSES": 81, **settings})()


def make_generator(dataset, config, module=model, **kwargs):
    if hasattr(module, "data_generator"):
        return module.data_generator(dataset, config, batch_size=config.BATCH_SIZE, **kwargs)
    batches = module.DataGenerator(dataset, config, **kwargs)
    return (batches[0] for _ in iter(int, 1))


def seed_generators(value):
    import imgaug

    for function in (imgaug.seed, random.seed, np.random.seed):  # imgaug first draws from NumPy.
        function(value)


class Coco(utils.Dataset):
    def __init__(self, directory, count=None):
        super().__init__()
        coco = COCO(directory / "instances.json")
        for category in coco.cats.values():
            self.add_class("coco", category["id"], category["name"])
        for image in list(coco.imgs.values())[:count]:
            path, annotations = str(directory / "images" / image["file_name"]), coco.imgToAnns[image["id"]]
            self.add_image("coco", image["id"], path, size=image, annotations=annotations)
        self.prepare()

    def load_mask(self, image_id):
        info, rasterizer = self.image_info[image_id], COCO()
        if not info["annotations"]:
            return super(self.__class__, self).load_mask(image_id)  # As in Matterport's samples.
        rasterizer.imgs = {info["id"]: info["size"]}
        masks = np.stack([rasterizer.annToMask(annotation) for annotation in info["annotations"]], axis=2)
        classes = [
            self.map_source_class_id(f"coco.{annotation['category_id']}")
            * (-1 if annotation["iscrowd"] else 1)
            for annotation in info["annotations"]
        ]
        return masks.astype(bool), np.array(classes, np.int32)


class Balloons(utils.Dataset):
    def __init__(self, directory):
        super().__init__()
        self.add_class("balloon", 1, "balloon")
        for entry in json.loads((directory / "via_region_data.json").read_text()).values():
            shapes = [region["shape_attributes"] for region in entry["regions"].values()]
            path = str(directory / entry["filename"])
            self.add_image("balloon", path, path, size=skimage.io.imread(path).shape[:2], shapes=shapes)
        self.prepare()

    def load_mask(self, image_id):
        info = self.image_info[image_id]
        masks = np.zeros((*info["size"], len(info["shapes"])), np.uint8)
        for index, shape in enumerate(info["shapes"]):
            rows, columns = skimage.draw.polygon(shape["all_points_y"], shape["all_points_x"], info["size"])
            masks[rows, columns, index] = 1
        return masks.astype(bool), np.ones(masks.shape[2], np.int32)


class Nuclei(utils.Dataset):
    """Its masks are files that `image_info` does not name."""

    def __init__(self, directory):
        super().__init__()
        self.add_class("nucleus", 1, "nucleus")
        for path in sorted(directory.glob("*/images/*.png")):
            self.add_image("nucleus", path.stem, str(path))
        self.prepare()

    def load_mask(self, image_id):
        files = sorted((Path(self.image_info[image_id]["path"]).parents[1] / "masks").glob("*.png"))
        masks = np.stack([skimage.io.imread(file).astype(bool) for file in files], axis=2)
        return masks, np.ones(len(files), np.int32)
