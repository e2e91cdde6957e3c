"""Real trainers under `fastload watch`.

Each program measures its own wait and training time through the trainer's callbacks. The expected ratio
therefore comes from the same run, and load on the machine changes both sides equally.
"""

import json
import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from fastload.starvation.sources import read_run

PROLOGUE = """
import json, time
import torch

torch.set_num_threads(1)

class Stopwatch:
    seconds = 0.0
    def start(self, *args, **kwargs):
        self.start_time = time.perf_counter()
    def stop(self, *args, **kwargs):
        self.seconds += time.perf_counter() - self.start_time

wait, work = Stopwatch(), Stopwatch()

class SlowDataset(torch.utils.data.Dataset):
    def __init__(self, length, stopwatch):
        self.length, self.stopwatch = length, stopwatch
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        self.stopwatch.start()
        time.sleep(0.04)
        self.stopwatch.stop()
        return {"x": torch.ones(4)}

class SlowModel(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.06)
        return {"loss": super().forward(x).sum()}
"""
EPILOGUE = """
with open("expected.json", "w") as file:
    json.dump(wait.seconds / (wait.seconds + work.seconds), file)
"""
OFFLINE_VARIABLES = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


def skip_without(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {' and '.join(packages)}")


def assert_measured_ratio(directory, code, framework, step_count):
    (directory / "train.py").write_text(PROLOGUE + textwrap.dedent(code) + EPILOGUE)
    command = [
        sys.executable,
        "-m",
        "fastload",
        "watch",
        "--trace",
        "traces",
        "--",
        sys.executable,
        "train.py",
    ]
    environment = {
        **os.environ,
        **OFFLINE_VARIABLES,
        "YOLO_CONFIG_DIR": str(directory),
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    report, expected = (
        read_run(directory / "traces").report,
        json.loads((directory / "expected.json").read_text()),
    )
    print(f"expected {expected:.1%}\n{report}")
    assert (report.framework, report.steps) == (framework, step_count)
    # A busy machine can stall a step, which widens the report's range.
    low, high = report.ratio_range or (report.input_bound_ratio,) * 2
    assert low - 0.03 <= expected <= high + 0.03
    assert high - low < 0.15
    return report


@skip_without("transformers", "accelerate")
@pytest.mark.parametrize("accumulation_steps", [4, 32])
def test_hugging_face_trainer(tmp_path, accumulation_steps):
    code = f"""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class TimeSteps(TrainerCallback):
        on_step_begin, on_step_end = work.start, work.stop

    arguments = TrainingArguments(
        "output", per_device_train_batch_size=1, gradient_accumulation_steps={accumulation_steps},
        num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch", report_to="none", use_cpu=True,
        disable_tqdm=True,
    )
    datasets = dict(train_dataset=SlowDataset(32, wait), eval_dataset=SlowDataset(16, Stopwatch()))
    Trainer(SlowModel(4, 1), arguments, callbacks=[TimeSteps()], **datasets).train()
    """
    report = assert_measured_ratio(tmp_path, code, "Hugging Face Trainer", 64)
    assert report.validation.steps == 4


@skip_without("lightning")
def test_lightning(tmp_path):
    code = """
    import lightning

    class Module(lightning.LightningModule):
        on_train_batch_start, on_train_batch_end = work.start, work.stop
        def __init__(self):
            super().__init__()
            self.model = SlowModel(4, 1)
        def training_step(self, batch):
            return self.model(**batch)
        validation_step = training_step
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=4, val_check_interval=12, logger=False,
        enable_progress_bar=False,
    )
    datasets = SlowDataset(24, wait), SlowDataset(4, Stopwatch())
    trainer.fit(Module(), *map(torch.utils.data.DataLoader, datasets))
    """
    report = assert_measured_ratio(tmp_path, code, "Lightning", 48)
    # There are two sanity steps and four validations. No fetch follows the last step, so it never finishes.
    assert report.validation.steps == 2 + 4 * 4 - 1


@skip_without("ultralytics")
def test_ultralytics(tmp_path):
    code = """
    from pathlib import Path
    from PIL import Image
    from ultralytics import YOLO, settings
    from ultralytics.data import YOLODataset, utils

    settings.update(sync=False)
    utils.check_font = lambda *args: None  # It would download a font.
    for directory in ("images", "labels"):
        Path(directory).mkdir()
    for index in range(16):
        Image.new("RGB", (64, 64), (index, 0, 0)).save(f"images/{index}.jpg")
        Path(f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
    description = dict(path=str(Path.cwd()), train="images", val="images", names=["object"])
    Path("data.yaml").write_text(json.dumps(description))

    def load_slowly(dataset, index, get_item=YOLODataset.__getitem__):
        if not dataset.augment:
            return get_item(dataset, index)
        wait.start()
        time.sleep(0.1)
        sample = get_item(dataset, index)
        wait.stop()
        return sample

    YOLODataset.__getitem__ = load_slowly
    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_batch_start", work.start)
    model.add_callback("on_train_batch_end", work.stop)
    model.train(
        data="data.yaml", epochs=2, batch=2, imgsz=64, workers=0, device="cpu", amp=False, plots=False,
        pretrained=False, project=str(Path.cwd()),
    )
    """
    report = assert_measured_ratio(tmp_path, code, "Ultralytics", 16)
    assert "CachedDataset" not in str(report)
