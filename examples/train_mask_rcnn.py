"""Train torchvision's Mask R-CNN from a cache for a few steps, and score it with COCOeval.

fastload build-cache instances.json -o train.cache
python examples/train_mask_rcnn.py train.cache
"""

import argparse
from itertools import chain, islice, repeat

import numpy as np
import torch
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import maskrcnn_resnet50_fpn

from fastload import DetectionDataset, DetectionLoader, InstanceMasks, StarvationDetector, transforms
from fastload.adapters.torchvision import build_coco_ground_truth, defer_to_loader


def train_model(model, dataset, steps, batch_size, size, device):
    augmentation = [
        transforms.Resize([size * tenths // 10 for tenths in (8, 9, 10)], max_size=size * 5 // 3),
        transforms.RandomFlip(),
        transforms.ToFloat(),
    ]
    loader = DetectionLoader(dataset, batch_size, transforms=augmentation, shuffle=True, device=device)
    defer_to_loader(model, loader)
    detector = StarvationDetector(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    model.train()
    for step, (images, targets) in enumerate(chain.from_iterable(repeat(detector))):
        if step == steps:
            break
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    print(detector.report())


def to_coco_results(image, target, prediction):
    """Convert one image's prediction to COCO results, with its original size."""
    height, width = target["original_size"]
    scale = torch.tensor([width / image.shape[2], height / image.shape[1]] * 2)
    boxes = prediction["boxes"].cpu() * scale
    boxes[:, 2:] -= boxes[:, :2]
    masks = InstanceMasks.from_numpy((prediction["masks"][:, 0] > 0.5).cpu()).resize((height, width))
    labels, scores = prediction["labels"].tolist(), prediction["scores"].tolist()
    return [
        {
            "image_id": target["image_id"],
            "category_id": label,
            "bbox": box,
            "segmentation": coco_mask.encode(np.asfortranarray(mask)),
            "score": score,
        }
        for box, mask, label, score in zip(boxes.tolist(), masks.to_numpy(), labels, scores, strict=True)
    ]


def evaluate_model(predict, dataset, size, device, max_images=None):
    """Return the box AP and the mask AP of `predict(images, targets)`."""
    resize = [transforms.Resize(size, max_size=size * 5 // 3), transforms.ToFloat()]
    results, image_ids = [], []
    for images, targets in islice(DetectionLoader(dataset, 1, transforms=resize, device=device), max_images):
        results += to_coco_results(images[0], targets[0], predict(images, targets)[0])
        image_ids.append(targets[0]["image_id"])
    if not results:
        return 0.0, 0.0  # pycocotools cannot load an empty list.
    ground_truth = build_coco_ground_truth(dataset)
    scores = []
    for iou_type in ("bbox", "segm"):
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
        evaluation.params.imgIds = image_ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        scores.append(evaluation.stats[0])
    return tuple(scores)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train and score Mask R-CNN from a fastload cache.")
    parser.add_argument("cache")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--size", type=int, default=800, help="the shorter side")
    parser.add_argument("--eval-images", type=int, default=20)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = DetectionDataset(args.cache)
    # Random weights, so that nothing is downloaded. Real training starts from a trained backbone.
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=len(dataset.classes) + 1).to(device)
    train_model(model, dataset, args.steps, args.batch_size, args.size, device)
    model.eval()
    with torch.inference_mode():
        box_ap, mask_ap = evaluate_model(
            lambda images, _: model(images), dataset, args.size, device, args.eval_images
        )
    print(f"box AP {box_ap:.3f}, mask AP {mask_ap:.3f}")


if __name__ == "__main__":
    main()
