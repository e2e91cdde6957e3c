"""Train a small RT-DETR from a cache with Hugging Face's Trainer.

fastload build-cache instances.json -o train.cache
python examples/train_rt_detr.py train.cache runs/rt-detr
"""

import argparse

from transformers import (
    RTDetrConfig,
    RTDetrForObjectDetection,
    RTDetrResNetConfig,
    Trainer,
    TrainingArguments,
)

from fastload import DetectionDataset, DetectionLoader, transforms


class DetectionLoaderTrainer(Trainer):
    """A Trainer that takes its training batches from a DetectionLoader."""

    def __init__(self, *args, steps, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps = steps

    def get_train_dataloader(self):
        return DetectionLoader(
            self.train_dataset,
            self.args.train_batch_size,
            transforms=self.steps,
            target_format="detr",
            masks=None,
            shuffle=True,
            seed=self.args.seed,
            shard="train",
            device=self.args.device,
        )

    def get_resumed_dataloader(self, dataloader, num_batches):
        """Continue within an epoch. The default works only for torch's DataLoader."""
        position = {"epoch": int(self.state.epoch), "batches": num_batches}
        dataloader.load_state_dict(dataloader.state_dict() | position)
        return dataloader


def build_model(classes):
    """Return a small model with random weights, so that nothing is downloaded."""
    backbone = RTDetrResNetConfig(
        embedding_size=16,
        hidden_sizes=[16, 32, 48, 64],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = RTDetrConfig(
        id2label=dict(enumerate(classes)),
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[32, 48, 64],
        encoder_hidden_dim=32,
        encoder_ffn_dim=64,
        d_model=32,
        decoder_in_channels=[32] * 3,
        decoder_ffn_dim=64,
        decoder_layers=2,
        num_queries=30,
    )
    return RTDetrForObjectDetection(config)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train a small RT-DETR from a fastload cache.")
    parser.add_argument("cache")
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--size", type=int, default=640, help="the height and width, a multiple of 32")
    parser.add_argument("--resume", help="a checkpoint directory")
    args = parser.parse_args(argv)

    dataset = DetectionDataset(args.cache)
    steps = [
        transforms.PhotometricDistort(),
        transforms.ZoomOut(),
        transforms.RandomIoUCrop(),
        transforms.RandomFlip(),
        transforms.ResizeExact(args.size),
        transforms.FilterInstances(),
        transforms.ToFloat(),
    ]
    arguments = TrainingArguments(
        args.output_directory,
        max_steps=args.steps,
        save_steps=args.save_steps,
        per_device_train_batch_size=args.batch_size,
        logging_steps=1,
        report_to="none",
    )
    trainer = DetectionLoaderTrainer(
        model_init=lambda: build_model(dataset.classes), args=arguments, train_dataset=dataset, steps=steps
    )
    trainer.train(resume_from_checkpoint=args.resume)
    return trainer


if __name__ == "__main__":
    main()
