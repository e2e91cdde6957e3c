"""A replacement for `mmcv._ext`, which takes minutes to compile. It calls torchvision's kernels."""

import torch
import torchvision


def nms(boxes, scores, iou_threshold, offset):
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def roi_align_forward(source, rois, output, *_, spatial_scale, sampling_ratio, aligned, **__):
    size = output.shape[2:]
    output.copy_(torchvision.ops.roi_align(source, rois, size, spatial_scale, sampling_ratio, aligned))


def roi_align_backward(gradient, rois, _, __, result, *, spatial_scale, sampling_ratio, aligned, **___):
    sizes = (*gradient.shape[2:], *result.shape)
    backward = torch.ops.torchvision._roi_align_backward
    result.copy_(backward(gradient, rois, spatial_scale, *sizes, sampling_ratio, aligned))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_not_compiled(*_, **__):
        raise NotImplementedError(f"mmcv._ext.{name} is not compiled")

    return raise_not_compiled
