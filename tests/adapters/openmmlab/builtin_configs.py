"""mmdet 3's own configs, pointed at other data, in a real Runner. The benchmark uses these too."""

from pathlib import Path
from uuid import uuid4

import mmdet
import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner

HOOK = "fastload.adapters.mmdet.FastloadHook"
CONFIGS = {
    "mask-rcnn": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "lsj": "mask_rcnn/mask-rcnn_r50_fpn_8xb8-amp-lsj-200e_coco.py",
    "rtmdet-ins": "rtmdet/rtmdet-ins_s_8xb32-300e_coco.py",
    "yolox": "yolox/yolox_s_8xb8-300e_coco.py",
}


class Recorder(BaseModel):
    """A model that only passes its batches to `observe`."""

    def __init__(self, observe):
        super().__init__()
        self.weight, self.seen, self.observe = torch.nn.Parameter(torch.zeros(1)), [], observe
        self.bbox_head = torch.nn.Identity()  # YOLOX's switch hook writes to it.

    def train_step(self, data, optim_wrapper):
        self.seen.append(self.observe(data))
        optim_wrapper.update_params(self.weight.sum())
        return {"loss": torch.zeros(())}

    def val_step(self, data):
        self.seen.append(self.observe(data))
        return data["data_samples"]

    test_step = val_step

    def forward(self):
        raise NotImplementedError


def get_innermost_config(dataset):
    return get_innermost_config(dataset["dataset"]) if "dataset" in dataset else dataset


def load_builtin_config(name, directory, classes=None, package=mmdet):
    """`directory` holds instances.json and images/."""
    config = Config.fromfile(Path(package.__file__).parent / ".mim/configs" / CONFIGS.get(name, name))
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        dataset = get_innermost_config(loader.dataset)
        dataset.update(data_root=str(directory), ann_file="instances.json", data_prefix={"img": "images/"})
        dataset.update({"metainfo": {"classes": classes}} if classes else {})
        loader.update(batch_size=2, num_workers=2, pin_memory=False)
    if config.train_dataloader.dataset.type == "RepeatDataset":
        config.train_dataloader.dataset.times = 1
    config.train_cfg, config.randomness = {"type": "EpochBasedTrainLoop", "max_epochs": 2}, {"seed": 7}
    config.optim_wrapper = {"optimizer": {"type": "SGD", "lr": 0.001}}
    config.update(custom_hooks=[], auto_scale_lr=None, log_level="INFO")
    config.default_hooks.update(checkpoint=None)
    config.default_hooks.pop("visualization", None)
    return config


def shrink_mask_rcnn(config):
    """Edit the built-in Mask R-CNN config so that it trains quickly on a CPU, from random weights."""
    model = config.model
    model.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=16)
    model.rpn_head.update(in_channels=16, feat_channels=16)
    model.roi_head.bbox_roi_extractor.out_channels = model.roi_head.mask_roi_extractor.out_channels = 16
    model.roi_head.bbox_head.update(in_channels=16, fc_out_channels=32)
    model.roi_head.mask_head.update(in_channels=16, conv_out_channels=16)
    model.train_cfg.rpn_proposal.update(nms_pre=100, max_per_img=50)
    model.train_cfg.rcnn.sampler.num = 32
    (resize,) = [step for step in config.train_dataloader.dataset.pipeline if step.type == "Resize"]
    resize.scale = (160, 96)


def make_runner(config, work_dir, model=None, hook=None, with_validation=False):
    """Build a runner. If `hook` is a dict, add FastloadHook with those settings, as `--cfg-options` would."""
    config = Config(config.to_dict())
    if hook is not None:
        options = {"type": HOOK, **hook}
        config.merge_from_dict({f"default_hooks.fastload.{key}": value for key, value in options.items()})
    names = ("train_dataloader", "train_cfg", "optim_wrapper", "default_hooks", "custom_hooks", "randomness")
    names += ("env_cfg", "default_scope", "log_level", "log_processor", "resume", "load_from")
    parts = {name: config.get(name) for name in names}
    if with_validation:
        for split in ("val", "test"):
            parts |= {f"{split}_dataloader": config[f"{split}_dataloader"], f"{split}_cfg": {}}
            parts[f"{split}_evaluator"] = config.get("metrics", [])
    # The default name is the time, so runs that start in one second would share a logger.
    return Runner(model or config.model, str(work_dir), cfg=config, experiment_name=uuid4().hex, **parts)


def release_runner(runner):
    """Release the runner's workers and cache. The garbage collector would wait five seconds per worker."""
    for loop in (runner._train_loop, runner._val_loop, runner._test_loop):
        for owner in (getattr(loop, "dataloader_iterator", None), getattr(loop, "dataloader", None)):
            if owner is not None:
                owner._iterator = None
    vars(runner).clear()
