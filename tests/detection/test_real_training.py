"""From `build-cache` to the input-bound ratio, on real COCO data with torchvision's Mask R-CNN."""

import math
import time
from itertools import islice

import pytest
import torch
from generated_coco import run_command
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from fastload import DetectionDataset, DetectionLoader, StarvationDetector, transforms
from fastload.adapters.torchvision import defer_to_loader

STEP_COUNT = 6


def test_training_from_a_cache_reports_the_wait_that_a_timer_sees(device, real_data, tmp_path):
    result = run_command("build-cache", real_data / "coco" / "instances.json", "-o", tmp_path / "cache")
    assert result.exit_code == 0
    dataset = DetectionDataset(tmp_path / "cache")
    steps = [transforms.Resize(96, max_size=160), transforms.RandomFlip(), transforms.ToFloat()]
    loader = DetectionLoader(dataset, 2, transforms=steps, shuffle=True, seed=0, device=device)
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    sizes = {"rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 8}
    model = MaskRCNN(backbone, len(dataset.classes) + 1, **sizes).to(device)
    defer_to_loader(model, loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses, wait_seconds, work_seconds = [], 0, 0

    def stall_batches():
        for batch in islice(loader, STEP_COUNT):
            time.sleep(0.1)
            yield batch

    detector = StarvationDetector(stall_batches(), device=device)
    start_time = time.perf_counter()
    for images, targets in detector:
        wait_seconds += (arrival_time := time.perf_counter()) - start_time
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # This synchronises, so the host's timer sees the device's wait.
        work_seconds += (start_time := time.perf_counter()) - arrival_time
    report = detector.report()
    assert all(map(math.isfinite, losses))
    assert report.steps == STEP_COUNT
    assert report.input_bound_ratio == pytest.approx(wait_seconds / (wait_seconds + work_seconds), abs=0.02)
