"""Compares a renderer with the reference on a random chain. As a script, it checks Triton's interpreter."""

import itertools
import sys

import numpy as np
import reference_renderer
import torch
from colored_shapes import draw_geometric_step, make_noise_sample

from fastload import transforms as T
from fastload.augmentation.rendering.cpu_renderer import CpuRendering
from fastload.augmentation.rendering.device_sources import DeviceCache
from fastload.augmentation.rendering.render_job import OutputLayout, RenderJob
from fastload.detection.loading.planning import BatchRequest, Planner
from fastload.memory.buffer_pool import BufferPool
from fastload.memory.mask_pool import MaskPool


def plan_job(samples, steps, layout, seed=0, batch_size=2):
    request = BatchRequest(seed, 0, 0, np.arange(batch_size), np.zeros(batch_size, np.intp))
    return RenderJob(Planner(samples, False, BufferPool(), DeviceCache(0)).plan(request, steps), layout)


def render_on_cpu(job):
    pool = BufferPool()
    rendering = CpuRendering(job, pool, MaskPool(pool))
    rendering.render(range(len(job)))
    return rendering.collect()


def render_with_triton(job, device):
    from fastload.augmentation.rendering.triton_renderer import render_on_device

    return render_on_device(job, torch.device(device), DeviceCache(0), {})


def plan_random_job(seed):
    """Colour amplifies a rounding error, so a chain has it either before resampling or at a gain below 1."""
    rng = np.random.default_rng(seed)
    samples = [
        make_noise_sample(*rng.integers(1, 50, 2), rng.integers(4), seed + index) for index in range(4)
    ]
    steps = [draw_geometric_step(rng) for _ in range(rng.integers(1, 5))]
    extras = [
        [],
        [T.MixUp()],
        [T.ToFloat()],
        [T.ToFloat(), T.Normalize(0.3, 1.0)],
        [T.ToFloat(), lambda sample, _: sample],
    ]
    extra, index = extras[seed % len(extras)], rng.integers(len(steps) + 1)
    steps[index:index] = extra
    if seed % 7 == 0:
        steps = (
            [T.PhotometricDistort(p=0.7), T.RandomFlip()]
            if seed % 2
            else [T.RandomHSV(0.5, additive=seed % 3 > 0)]
        )
    mask_format = str(rng.choice(["dense", "compact", "index"]))
    layout = OutputLayout(
        mask_format == "index" or bool(rng.integers(2)), mask_format, int(rng.choice([1, 1, 4]))
    )
    return plan_job(samples, steps, layout, seed)


def assert_matches_reference(job, rendered, max_levels=2):
    for sample, (height, width) in enumerate(job.plan.sizes):
        expected, ties = reference_renderer.render_image(job.plan, sample)
        canvas = rendered.images[sample].cpu().numpy().transpose(1, 2, 0)
        errors = abs(canvas[:height, :width] - expected)[~ties] * (255 if job.plan.is_float[sample] else 1)
        assert errors.max(initial=0) <= max_levels + 0.01
        assert not canvas[height:].any()
        assert not canvas[:, width:].any()
        instances = range(len(job.instances))[job.get_instance_range(sample)]
        masks, ties = np.zeros((2, len(instances), *job.mask_sizes[sample]), int)
        for index, instance in enumerate(instances):
            mask, is_tie = reference_renderer.render_mask(job.plan, instance, job.layout.mask_stride)
            masks[index, : len(mask), : mask.shape[1]], ties[index, : len(mask), : mask.shape[1]] = (
                mask,
                is_tie,
            )
        if job.layout.mask_format == "index":
            expected = (masks * np.arange(1, len(masks) + 1)[:, None, None]).max(0, initial=0)
            assert (rendered.index_masks[sample].cpu().numpy() == expected)[~ties.any(0)].all()
        else:
            assert (to_array(rendered.masks[sample]) == masks)[ties == 0].all()


def to_array(masks):
    return masks.cpu().numpy() if isinstance(masks, torch.Tensor) else masks.to_numpy()


def check_triton(seed, device):
    job = plan_random_job(seed)
    rendered, on_cpu = render_with_triton(job, device), render_on_cpu(job)
    assert_matches_reference(job, rendered)
    for masks, expected in zip(
        [*rendered.masks, rendered.index_masks], [*on_cpu.masks, on_cpu.index_masks], strict=True
    ):
        assert masks is expected is None or np.array_equal(to_array(masks), to_array(expected))


if __name__ == "__main__":
    from fastload.augmentation.rendering import triton_renderer

    # The interpreter takes milliseconds for each tile and each filter tap.
    triton_renderer._IMAGE_TILE = triton_renderer._MASK_TILE = (32, 64)
    seeds = (
        seed for seed in itertools.count() if abs(plan_random_job(seed).commands.inverse[..., :2]).max() < 2.5
    )
    for number in itertools.islice(seeds, int(sys.argv[1])):
        print("seed", number, flush=True)
        check_triton(number, "cpu")
