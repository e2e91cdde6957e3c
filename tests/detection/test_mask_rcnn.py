"""Tests of the loader and the example with torchvision's real Mask R-CNN and Keypoint R-CNN."""

import re

import pytest
import torch
import train_mask_rcnn
from torchvision.models.detection import KeypointRCNN, maskrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.v2 import functional

from fastload import DetectionDataset, DetectionLoader
from fastload.adapters.torchvision import build_coco_ground_truth, defer_to_loader
from fastload.detection.building.build import build_cache
from fastload.transforms import Normalize, RandomFlip, Resize, ToFloat


class ReachedBackboneError(Exception):
    pass


def capture_backbone_input(model, images, targets):
    def raise_with_input(_, inputs):
        raise ReachedBackboneError(inputs[0])

    with (
        model.backbone.register_forward_pre_hook(raise_with_input),
        pytest.raises(ReachedBackboneError) as caught,
    ):
        model(images, targets)
    return caught.value.args[0][0]


def predict_ground_truth(images, targets):
    return [
        {**target, "masks": target["masks"][:, None], "scores": torch.ones(len(target["boxes"]))}
        for target in targets
    ]


@pytest.mark.parametrize("training", [True, False])
def test_the_backbone_gets_the_loaders_size_normalised_once(dataset, training):
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=4).train(training)
    unnormalized_loader = DetectionLoader(dataset, 1, transforms=[Resize(70), ToFloat()])
    normalized_loader = DetectionLoader(dataset, 1, transforms=[Resize(70), ToFloat(), Normalize()])
    (image,), targets = next(iter(unnormalized_loader))
    assert min(capture_backbone_input(model, [image], targets).shape[1:]) == 800

    height, width = image.shape[1:]
    expected = functional.normalize(image, model.transform.image_mean, model.transform.image_std)
    expected = functional.pad(expected, [0, 0, -width % 32, -height % 32])
    for loader in (unnormalized_loader, normalized_loader, unnormalized_loader):
        defer_to_loader(model, loader)
        torch.testing.assert_close(capture_backbone_input(model, *next(iter(loader))), expected)


def test_other_models_are_rejected(dataset):
    with pytest.raises(TypeError, match="detection models"):
        defer_to_loader(torch.nn.Linear(1, 1), DetectionLoader(dataset, 1))


def test_the_example_trains_and_evaluates(dataset, capsys):
    torch.manual_seed(0)
    train_mask_rcnn.main([str(dataset.path), "--steps=3", "--size=64", "--eval-images=2"])
    output = capsys.readouterr().out
    assert len(re.findall(r"step \d: loss \d+\.\d+", output)) == 3
    assert "waited for input" in output
    assert "Average Precision" in output


def test_ground_truth_from_the_loader_scores_one(dataset):
    scores = train_mask_rcnn.evaluate_model(predict_ground_truth, dataset, 300, "cpu")
    assert scores == pytest.approx((1, 1))


def test_real_ground_truth_from_the_loader_scores_one(real_data, tmp_path):
    annotations = real_data / "coco" / "instances.json"
    build_cache(annotations, tmp_path, decoded="none")
    scores = train_mask_rcnn.evaluate_model(predict_ground_truth, DetectionDataset(tmp_path), 800, "cpu")
    assert scores[0] == pytest.approx(1)


def test_keypoint_rcnn_trains_from_a_cache(source):
    for category in source.content["categories"]:
        category["keypoints"] = ["nose", "left_eye", "right_eye"]
    for annotation in source.content["annotations"]:
        x, y = annotation["bbox"][:2]
        annotation["keypoints"] = [x + 8, y + 8, 2, x + 4, y + 4, 1, 0, 0, 0]
    source.save()
    dataset = DetectionDataset(source.build())
    instance = build_coco_ground_truth(dataset).anns[1]
    assert instance["keypoints"] == source.content["annotations"][0]["keypoints"]
    assert instance["num_keypoints"] == 2

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
    model = KeypointRCNN(
        backbone,
        num_classes=4,
        num_keypoints=3,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_batch_size_per_image=16,
        keypoint_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        keypoint_head=torch.nn.Conv2d(8, 512, 1),
    )
    loader = DetectionLoader(dataset, 5, transforms=[Resize(64), RandomFlip(), ToFloat()], masks=None, seed=0)
    defer_to_loader(model, loader)
    optimizer, keypoint_losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for _ in range(12):
        for images, targets in loader:
            losses = model(images, targets)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
            keypoint_losses.append(losses["loss_keypoint"].item())
    assert 0 < sum(keypoint_losses[-2:]) < 0.9 * sum(keypoint_losses[:2])
