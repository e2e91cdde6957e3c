"""The RT-DETR example with the real Trainer."""

import math

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import train_rt_detr


def test_the_example_trains_and_resumes(dataset, tmp_path, monkeypatch):
    images, training_step = [], train_rt_detr.Trainer.training_step

    def record_step(self, model, inputs, *args):
        images.append(inputs["pixel_values"].clone())
        return training_step(self, model, inputs, *args)

    monkeypatch.setattr(train_rt_detr.Trainer, "training_step", record_step)
    # An epoch has 3 steps.
    arguments = [str(dataset.path), str(tmp_path), "--steps=7", "--save-steps=1", "--size=64"]
    trainer = train_rt_detr.main(arguments)
    entries = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(entries) == 7
    assert all(0 < entry[key] < math.inf for entry in entries for key in ("loss", "grad_norm"))
    expected_images = images.copy()
    for step in (3, 5):
        images.clear()
        train_rt_detr.main([*arguments, f"--resume={tmp_path}/checkpoint-{step}"])
        torch.testing.assert_close(images, expected_images[step:], rtol=0, atol=0)
