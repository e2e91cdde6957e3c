"""Ten datasets with the loading structure of public training code, written for these tests."""

import json
import random
import warnings
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from torch.utils.data import Dataset
from torchvision.datasets import CocoDetection

SAMPLE_COUNT, HEIGHT, WIDTH = 6, 40, 56


def write_dataset_files(root):
    rng, images, annotations = np.random.default_rng(0), [], []
    for index in range(SAMPLE_COUNT):
        pixels = rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"{index}.jpg")
        Image.fromarray(pixels[..., 0] // 100).save(root / f"{index}_mask.png")
        np.savez_compressed(root / f"{index}.npz", image=pixels, label=pixels[..., 0] // 100)
        (root / f"{index}.txt").write_text(f"{index} 4 20 30")
        (root / f"{index}.xml").write_text(
            f"<a><object><x>{index}</x><x>4</x><x>20</x><x>30</x></object></a>"
        )
        images.append({"id": index, "file_name": f"{index}.jpg", "height": HEIGHT, "width": WIDTH})
        geometry = {"bbox": [index, 4, 20, 26], "segmentation": [[index, 4, 25, 4, 25, 30]], "iscrowd": 0}
        annotations.append({"id": index, "image_id": index, "category_id": 1, **geometry})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (root / "coco.json").write_text(json.dumps(content))
    return root


def flip_in_place(image, boxes):
    image = np.array(image)
    if random.random() < 0.5:
        boxes[:, [0, 2]] = WIDTH - boxes[:, [2, 0]]
        image = image[:, ::-1].copy()
    return image, boxes


class FileDataset(Dataset):
    def __init__(self, root):
        self.root, self.transform = Path(root), flip_in_place
        self.stems = [str(root / str(index)) for index in range(SAMPLE_COUNT)]

    def __len__(self):
        return len(self.stems)


class SsdDataset(FileDataset):
    """As in amdegroot/ssd.pytorch: a helper method loads and also augments."""

    def __getitem__(self, index):
        return self.pull_item(index)[:2]

    def pull_item(self, index):
        tree, image = ElementTree.parse(self.stems[index] + ".xml"), cv2.imread(self.stems[index] + ".jpg")
        boxes = np.array([[float(node.text) for node in item] for item in tree.iter("object")])
        augmented, boxes = self.transform(image, boxes[:, :4])
        return torch.from_numpy(augmented[..., (2, 1, 0)]), np.hstack((boxes, [[1]])), image.shape


class DetrDataset(CocoDetection):
    """As in facebookresearch/detr: a subclass rasterises polygons, and has its own transform attribute."""

    def __init__(self, root):
        super().__init__(root, root / "coco.json")
        self._transforms = flip_in_place

    def __getitem__(self, idx):
        image, objects = super().__getitem__(idx)
        rles = [coco_mask.frPyObjects(item["segmentation"], HEIGHT, WIDTH) for item in objects]
        target = {"id": self.ids[idx], "masks": torch.as_tensor(np.stack(list(map(coco_mask.decode, rles))))}
        boxes = np.array([item["bbox"] for item in objects])
        if self._transforms is not None:
            image, target["boxes"] = self._transforms(image, boxes)
        return image, target


class EfficientDetDataset(FileDataset):
    """As in zylo117/Yet-Another-EfficientDet-Pytorch: two loading methods over the COCO API."""

    def __init__(self, root):
        super().__init__(root)
        self.coco = COCO(root / "coco.json")
        self.image_ids = self.coco.getImgIds()

    def __getitem__(self, idx):
        sample = self.load_image(idx), self.load_annotations(idx)
        if self.transform:
            sample = self.transform(*sample)
        return sample

    def load_image(self, image_index):
        (entry,) = self.coco.loadImgs(self.image_ids[image_index])
        return cv2.imread(str(self.root / entry["file_name"])).astype(np.float32) / 255

    def load_annotations(self, image_index):
        objects = self.coco.loadAnns(self.coco.getAnnIds(imgIds=[self.image_ids[image_index]]))
        return np.array([item["bbox"] for item in objects], float)


class UnetDataset(FileDataset):
    """As in milesial/Pytorch-UNet: a glob for each sample, and static methods."""

    @staticmethod
    def preprocess(image, resample):
        return np.asarray(image.resize((WIDTH // 2, HEIGHT // 2), resample))

    def __getitem__(self, idx):
        (mask_path,) = self.root.glob(f"{idx}_mask.*")
        image, mask = Image.open(self.stems[idx] + ".jpg"), Image.open(mask_path)
        image, mask = self.preprocess(image, Image.BICUBIC), self.preprocess(mask, Image.NEAREST)
        return {"image": torch.as_tensor(image / 255), "mask": torch.as_tensor(mask.copy()).long()}


class RetinaFaceDataset(FileDataset):
    """As in biubug6/Pytorch_Retinaface: an early return, and a transform named `preproc`."""

    def __init__(self, root):
        super().__init__(root)
        self.preproc, self.faces = flip_in_place, [[[1.0, 2, 9, 9]] * (i % 3) for i in range(SAMPLE_COUNT)]

    def __getitem__(self, index):
        image = cv2.imread(self.stems[index] + ".jpg")
        if not self.faces[index]:
            return np.zeros((0, 4))
        image, target = self.preproc(image, np.array(self.faces[index]))
        return torch.from_numpy(image), target


class YoloV3Dataset(FileDataset):
    """As in eriklindernoren/PyTorch-YOLOv3: every step is in a `try`, and the index wraps around."""

    def __getitem__(self, index):
        stem = self.stems[index % len(self.stems)]
        try:
            image = np.array(Image.open(stem + ".jpg").convert("RGB"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                boxes = np.loadtxt(stem + ".txt").reshape(-1, 4)
            return stem, *self.transform(image, boxes)
        except Exception:
            return None


class TutorialDataset(FileDataset):
    """As in sgrvinod/a-PyTorch-Tutorial-to-Object-Detection: augmentation is a module-level function."""

    def __getitem__(self, i):
        image = Image.open(self.stems[i] + ".jpg", mode="r").convert("RGB")
        return flip_in_place(image, torch.FloatTensor([[i, 2, 20, 30]]))


class TransUnetDataset(FileDataset):
    """As in Beckschen/TransUNet: NumPy archives, and a key that is added after the transform."""

    def __getitem__(self, idx):
        with np.load(self.stems[idx] + ".npz") as archive:
            sample = {"image": archive["image"], "label": archive["label"]}
        sample["image"], sample["boxes"] = self.transform(sample["image"], np.ones((1, 4)))
        sample["case"] = self.stems[idx]
        return sample


class DeepLabDataset(EfficientDetDataset):
    """As in jfzhang95/pytorch-deeplab-xception: a transform method for each split."""

    split = "train"

    def __getitem__(self, index):
        image, mask = self._make_pair(index)
        if self.split == "train":
            return self.transform_training(image, mask)
        return image, mask

    def _make_pair(self, index):
        mask = sum(map(self.coco.annToMask, self.coco.imgToAnns[self.image_ids[index]]))
        return Image.open(self.stems[index] + ".jpg").convert("RGB"), Image.fromarray(mask)

    def transform_training(self, *images):
        angle = random.uniform(-20, 20)
        return [image.rotate(angle) for image in images]


class RtDetrDataset(FileDataset):
    """As in lyuwenyu/RT-DETR: the transform gets the dataset itself, and loads a second sample from it."""

    def __init__(self, root):
        super().__init__(root)
        self.transforms = mix_with_other_sample

    def __getitem__(self, index):
        image = self.load_item(index)
        if self.transforms is not None:
            image = self.transforms(image, self)
        return image

    def load_item(self, index):
        return np.array(Image.open(self.stems[index] + ".jpg"))


def mix_with_other_sample(image, dataset):
    return image // 2 + dataset.load_item(random.randrange(len(dataset))) // 2


PUBLIC_DATASETS = (
    *(SsdDataset, DetrDataset, EfficientDetDataset, UnetDataset, RetinaFaceDataset),
    *(YoloV3Dataset, TutorialDataset, TransUnetDataset, DeepLabDataset, RtDetrDataset),
)
