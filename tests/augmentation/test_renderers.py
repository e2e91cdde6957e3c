"""Both renderers against the slow reference."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import renderer_checks
import torch
from colored_shapes import make_noise_sample
from generated_coco import make_sample
from PIL import Image
from renderer_checks import assert_matches_reference, plan_job, plan_random_job, render_on_cpu, to_array

from fastload import InstanceMasks
from fastload import transforms as T
from fastload.augmentation.rendering.render_job import OutputLayout

# Before version 5, OpenCV's warpAffine rounds coordinates to 1/32 pixel, which shows on noise.
MAX_LEVELS = 2 if int(cv2.__version__.split(".")[0]) >= 5 else 8
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def render(request):
    return (
        render_on_cpu
        if request.param == "cpu"
        else lambda job: renderer_checks.render_with_triton(job, "cuda")
    )


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_chains_match_the_reference(kernels, first_seed):
    for seed in range(first_seed, first_seed + 50):
        print("seed", seed)
        job = plan_random_job(seed)
        assert_matches_reference(job, render_on_cpu(job), MAX_LEVELS)


@needs_cuda
def test_random_chains_match_the_reference_on_cuda():
    for seed in range(300):
        print("seed", seed)
        renderer_checks.check_triton(seed, "cuda")


def test_random_chains_match_the_reference_in_the_triton_interpreter():
    pytest.importorskip("triton", "3.3")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(renderer_checks.__file__), "20"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-50:] + process.stderr[-3000:]


@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernels_compile(capability):
    triton = pytest.importorskip("triton", "3.3")
    from triton.backends.compiler import GPUTarget

    from fastload.augmentation.rendering.triton_kernels import render_images, render_masks

    tile = {"TILE_HEIGHT": 8, "TILE_WIDTH": 32}
    for kernel, types, constants in [
        (render_images, ["*i64", "*i64", "*fp32", "*u8", "i32"], {"HAS_FLOAT_SOURCES": False, **tile}),
        (render_images, ["*i64", "*i64", "*fp32", "*fp32", "i32"], {"HAS_FLOAT_SOURCES": True, **tile}),
        (render_masks, ["*i64", "*i64", "*u8", "i32"], tile),
    ]:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert (
            f".target sm_{capability}" in triton.compile(source, GPUTarget("cuda", capability, 32)).asm["ptx"]
        )


@pytest.mark.parametrize("mask_format", ["dense", "index"])
def test_two_thousand_instances(kernels, render, mask_format):
    rng, sample = np.random.default_rng(0), make_noise_sample(40, 50, count=500)
    patches = [(*rng.integers(37, size=2), np.ones((3, 3), np.uint8)) for _ in range(500)]
    sample.masks = InstanceMasks.from_patches(patches, (40, 50))
    sample.boxes = sample.masks.boxes()
    job = plan_job([sample], [T.Mosaic(50, (1, 1))], OutputLayout(True, mask_format), batch_size=1)
    assert len(job.instances) == 2000
    assert_matches_reference(job, render(job))


def test_a_source_of_24_megapixels(kernels, render):
    image = cv2.resize(make_noise_sample(400, 600).image, (6000, 4000), interpolation=cv2.INTER_NEAREST)
    sample = make_sample(image, np.ones((1, 1, 1), np.uint8))
    sample.masks = InstanceMasks.from_patches([(1000, 3000, np.ones((2000, 1500), np.uint8))], (4000, 6000))
    rendered = render(
        plan_job([sample], [T.ResizeExact((214, 320))], OutputLayout(False, "dense"), batch_size=1)
    )
    expected = np.asarray(Image.fromarray(image).resize((320, 214), Image.Resampling.BILINEAR))
    assert abs(rendered.images[0].cpu().numpy().transpose(1, 2, 0).astype(int) - expected).max() <= 2
    assert InstanceMasks.from_numpy(to_array(rendered.masks[0])).boxes().tolist() == [[160, 53, 240, 160]]
