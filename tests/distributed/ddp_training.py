"""ddp_training.py CACHE DIRECTORY [STEP]: resumes from DIRECTORY, and has its last rank killed after STEP."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fastload import DetectionDataset, DetectionLoader, StarvationDetector, transforms

cache, output_directory, kill_step = (
    sys.argv[1],
    Path(sys.argv[2]),
    int(sys.argv[3]) if sys.argv[3:] else None,
)
output_directory.mkdir(exist_ok=True)
dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), output_directory / "checkpoint.pt"
if os.environ["GROUP_RANK"] != "0":
    get_real_time = time.time
    time.time = lambda: get_real_time() - 40 * 86400  # This node's clock is wrong.
# The seed differs after the kill, so only the loader's state can restore the original one.
torch.manual_seed(rank + 100 * checkpoint.exists())
steps = [
    # Without a custom step, images this small get one thread whatever the rank's core count.
    lambda sample, rng: sample,
    transforms.ScaleJitter(48, (0.5, 2)),
    transforms.RandomCrop(40),
    transforms.Pad(40),
    transforms.RandomFlip(),
    transforms.ToFloat(),
]
kwargs = {"shuffle": True, "shard": "train", "stack": True, "group_by_aspect": True, "balance": True}
loader = DetectionLoader(DetectionDataset(cache), 2, transforms=steps, **kwargs)
model = torch.nn.Conv2d(3, 1, 3, padding=1)
optimizer, step = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), 0
components = {"model": model, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    state = torch.load(checkpoint)
    step = state.pop("step")
    for name, component in components.items():
        component.load_state_dict(state[name])
ddp_model, detector = (
    torch.nn.parallel.DistributedDataParallel(model),
    StarvationDetector(loader, trace=output_directory / "trace"),
)

for _ in range(loader.epoch, 3):
    for images, targets in detector:
        optimizer.zero_grad()
        expected = torch.stack([target["masks"].sum(0, keepdim=True) for target in targets]).float()
        torch.nn.functional.mse_loss(ddp_model(images), expected).backward()
        optimizer.step()
        step += 1
        if rank == 0:
            torch.save(
                {"step": step, **{name: component.state_dict() for name, component in components.items()}},
                checkpoint,
            )
        dist.barrier()
        if step == kill_step and rank == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
print(f"rank {rank} has {loader.threads} threads")
detector.report()
dist.destroy_process_group()
time.sleep(0.5)  # gloo's threads can abort a process that exits at once.
