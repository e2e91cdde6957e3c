"""Usage: train_from_config.py CONFIG OUTPUT. Trains as mmdet's own script does, and writes the losses."""

import json
import os
import sys
from pathlib import Path

import mmcv._ext
import torch.distributed
from mmengine import Config
from mmengine.runner import Runner

if __name__ == "__main__":
    config = Config.fromfile(sys.argv[1])
    if config.get("launcher") == "pytorch":  # mmengine's own initialization needs CUDA.
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store_uri = Path(sys.argv[2]).with_suffix(".store").as_uri()
        torch.distributed.init_process_group("gloo", store_uri, rank=rank, world_size=world_size)
    runner = Runner.from_cfg(config)
    runner.train()
    scalars = runner.message_hub.log_scalars
    result = {
        "losses": {name: history.data[0].tolist() for name, history in scalars.items() if "loss" in name},
        "operator_path": mmcv._ext.__file__,
    }
    for hook in runner.hooks:
        if type(hook).__name__ == "FastloadHook":
            result.update(hits=hook.stats().hits, misses=hook.stats().misses)
            result.update(input_bound_ratio=hook.report().input_bound_ratio)
    if runner.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
