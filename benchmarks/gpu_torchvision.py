"""Whole training steps of torchvision's Mask R-CNN R50-FPN, in bfloat16."""

import torch
from gpu_common import compare_training, list_decoders
from gpu_peers import move_batch
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.transforms import v2

from fastload import transforms
from fastload.adapters.torchvision import defer_to_loader
from fastload.system.resources import count_usable_cores

COCO_CLASS_COUNT = 91


def collate_lists(samples):
    return tuple(map(list, zip(*samples, strict=True)))


def make_baseline_loader(workload):
    """The fastest baseline: workers send source-size uint8 images, and the model resizes them."""
    steps = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToPureTensor()])
    dataset = CocoDetection(workload.directory / "images", workload.annotation_path, transforms=steps)
    return DataLoader(
        wrap_dataset_for_transforms_v2(dataset, target_keys=["boxes", "labels", "masks"]),
        workload.batch_size,
        num_workers=min(count_usable_cores(), 8),
        collate_fn=collate_lists,
        pin_memory=not workload.is_rehearsal,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def run_benchmark(workload):
    dataset, device = workload.build_dataset(), workload.device
    loaders = {
        f"fastload, decoder {decoder}": workload.make_loader(dataset, transforms.ToFloat(), decoder=decoder)
        for decoder in list_decoders()
    }
    sizes = {"min_size": workload.short_side, "max_size": workload.long_side}
    if workload.is_rehearsal:
        sizes |= {"rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=COCO_CLASS_COUNT, **sizes).to(device)
    baseline_transform, first_loader = model.transform, loaders["fastload, decoder cpu"]
    defer_to_loader(model, first_loader)
    deferring_transform = model.transform
    # With a learning rate of 0, a batch costs the same in every round.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

    def run_step(batch):
        images, targets = batch
        is_baseline = images[0].dtype == torch.uint8
        if is_baseline:
            images, targets = move_batch(batch, device, non_blocking=True)
            images = [image / 255 for image in images]
        model.transform = baseline_transform if is_baseline else deferring_transform
        with torch.autocast(device.type, torch.bfloat16, enabled=not workload.is_rehearsal):
            loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    baselines = {"replayed": list(first_loader), "baseline": make_baseline_loader(workload)}
    compare_training(workload, run_step, baselines | loaders)
