"""The code that runs on a GPU, and real DALI: on the CPU everywhere, and on CUDA where there is a device."""

import io
import pickle
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from generated_coco import list_fastload_threads, make_random_masks, make_sample, snapshot_batch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastload import DaliDecoder, DetectionDataset, DetectionLoader, InstanceMasks, SourceError
from fastload.demo.synthetic import write_dataset
from fastload.detection.building.build import build_cache
from fastload.readers.images import decode_image
from fastload.transfer.copy_stream import CopyStream
from fastload.transforms import Normalize, Pad, RandomCrop, RandomFlip, Resize, ScaleJitter, ToFloat

# The largest and the mean difference from the CPU decoder, in levels.
TORCH_TOLERANCE, DALI_TOLERANCE = (2, 0.5), (32, 0.5)
CHAINS = {
    "none": [],
    "usual": [Resize(800, max_size=1333), RandomFlip(), ToFloat()],
    "shrunk": [RandomCrop(400), Resize([150, 260]), RandomFlip(direction="vertical")],
    "jitter": [ScaleJitter(400), RandomCrop(400), Pad(400, fill=114), RandomFlip(), ToFloat(), Normalize()],
    "twice and a function": [Resize(200), lambda sample, rng: sample, Resize(300)],
}


@pytest.fixture(scope="module")
def decoder(device):
    pytest.importorskip("nvidia.dali")
    return DaliDecoder(device)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    build_cache(write_dataset(directory / "data", 5), directory / "cache")
    return DetectionDataset(directory / "cache")


def create_device_loader(dataset, batch_size, device, **options):
    if torch.device(device).type == "cpu" and options.get("decoder", "cpu") == "cpu":
        pytest.skip("this is the reference loader; test_device_rendering.py runs Triton's interpreter")
    return DetectionLoader(dataset, batch_size, device=device, **options)


def assert_batches_agree(actual, expected, tolerance, levels_per_unit=1):
    for (images, targets), (references, expected_targets) in zip(actual, expected, strict=True):
        assert snapshot_batch(targets) == snapshot_batch(expected_targets)
        assert type(images) is type(references)
        for image, reference in zip(images, references, strict=True):
            assert (image.shape, image.dtype, image.is_contiguous()) == (
                reference.shape,
                reference.dtype,
                True,
            )
            error = (image.cpu().float() - reference.float()).abs() * levels_per_unit
            assert error.max() <= tolerance[0] + 0.01
            assert error.numel() < 1000 or error.mean() <= tolerance[1]


@pytest.mark.parametrize(
    "options", [{}, {"stack": True, "keep_crowd": True}, {"masks": "compact", "stack": True}]
)
@pytest.mark.parametrize("name", ["cpu", "dali"])
@pytest.mark.parametrize("chain", CHAINS)
def test_batches_agree_with_the_hosts(photos, device, chain, name, options):
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    options = {"transforms": CHAINS[chain], "shuffle": True, "seed": 1, **options}
    actual = list(create_device_loader(photos, 3, device, decoder=name, **options))
    assert actual[0][0][0].device == actual[0][1][0]["boxes"].device == device
    scale = {"usual": 255, "jitter": 255 * 0.224}.get(chain, 1)
    tolerance = DALI_TOLERANCE if name == "dali" else TORCH_TOLERANCE
    assert_batches_agree(actual, DetectionLoader(photos, 3, **options), tolerance, scale)
    assert not list_fastload_threads()


@settings(max_examples=150, deadline=None)
@given(data=st.data())
def test_any_geometry_on_tiny_images(device, data):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    rng = np.random.default_rng(draw_integer(0, 99))
    sizes = [(draw_integer(1, 40), draw_integer(1, 40)) for _ in range(2)]
    samples = [
        make_sample(rng.integers(0, 256, (*s, 3), np.uint8), make_random_masks(rng, draw_integer(0, 3), *s))
        for s in sizes
    ]
    steps = [
        *(
            Resize(draw_integer(1, 50)),
            RandomCrop((draw_integer(1, 40), draw_integer(1, 40))),
            Pad(draw_integer(1, 60), fill=7),
        ),
        *(RandomFlip(), RandomFlip(direction="vertical"), RandomCrop(draw_integer(1, 40))),
    ]
    options = {
        "transforms": data.draw(st.permutations(steps))[: draw_integer(0, 6)],
        "seed": 0,
        "stack": draw_integer(0, 1),
    }
    assert_batches_agree(
        create_device_loader(samples, 2, device, **options), DetectionLoader(samples, 2, **options), (2, 2)
    )


@pytest.mark.parametrize("rule", ["center", "opencv"])
def test_masks_expand_exactly(device, rule):
    masks = InstanceMasks.from_numpy(make_random_masks(np.random.default_rng(0), 9, 70, 90))
    for variant in (masks, masks[:0], masks[[5, 1]].resize((131, 40), rule).flip("vertical").pad(3, 1, 4, 1)):
        moved = variant.to(device)
        assert snapshot_batch([moved.device_plan.expand(), moved.to_tensor(device)]) == snapshot_batch(
            [variant, variant]
        )
        assert snapshot_batch(moved.flip().to_tensor(device)) == snapshot_batch(variant.flip())
        assert pickle.loads(pickle.dumps(moved)).device_plan is None


def test_tensors_of_any_kind_arrive_whole_and_private(device):
    base = torch.arange(1 << 19).reshape(2, 512, 512)
    tensors = [
        base,
        base.permute(2, 0, 1),
        base[:, ::2, 3],
        base[0, :0],
        torch.tensor(3),
        base[0, 0] > 9,
    ]
    tensors += [torch.rand(5).bfloat16(), torch.rand(3, 1).expand(3, 4), torch.rand(3, dtype=torch.cfloat)]
    expected = [tensor.clone() for tensor in tensors]
    uploaded = CopyStream(device).upload_tensors(tensors)
    base.zero_()
    torch.testing.assert_close([tensor.cpu() for tensor in uploaded], expected, rtol=0, atol=0)
    torch.save(uploaded, io.BytesIO())


def test_editing_one_target_does_not_spoil_a_backward_pass_through_another(photos, device):
    _, (first, second) = next(iter(DetectionLoader(photos, 2, device=device, stack=True)))
    weight = torch.ones((), device=device, requires_grad=True)
    loss = (weight * first["boxes"]).sum() + (weight * first["masks"]).sum()
    second["boxes"] += 1
    second["masks"].zero_()
    loss.backward()
    assert weight.grad == pytest.approx(loss.item())


def encode_image(mode="RGB", file_format="JPEG", size=(60, 40), **options):
    noise = np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8)
    Image.fromarray(cv2.resize(noise, size)).convert(mode).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def list_mixed_files():
    (exif := Image.Exif())[0x0112] = 6
    return [
        *(
            encode_image(),
            encode_image("L"),
            encode_image("CMYK"),
            encode_image("P", "PNG"),
            encode_image("RGBA", "PNG", (9, 31)),
        ),
        *(
            encode_image(exif=exif),
            encode_image(progressive=True),
            encode_image(subsampling=0),
            encode_image() + b"trailer",
        ),
    ]


def test_the_decoder_takes_mixed_files_and_ignores_exif(decoder):
    files = list_mixed_files()
    inputs = [np.frombuffer(files[0], np.uint8), torch.tensor(list(files[1]), dtype=torch.uint8), *files[2:]]
    first = decoder(inputs)
    resized = pickle.loads(pickle.dumps(decoder))(files * 3, [(77, 50)] * 27)
    assert {(image.shape, image.dtype) for image in resized} == {((3, 77, 50), torch.uint8)}
    decoder(files[::-1])  # The first results must outlast later calls.
    expected = [torch.from_numpy(decode_image(data, "")) for data in files]
    assert_batches_agree(
        [(first, [])], [(expected, [])], (0, 0) if decoder.device.type == "cpu" else DALI_TOLERANCE
    )
    assert decoder([]) == []


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[: len(data) // 2], lambda data: data[:300] + data[-2:], bytes.upper]
)
def test_a_bad_file_is_named_and_the_decoder_goes_on(decoder, corrupt):
    with pytest.raises(SourceError, match=r"^bad\.jpg "):
        decoder([encode_image(), corrupt(encode_image(size=(300, 200)))], names=["good.jpg", "bad.jpg"])
    assert decoder([encode_image()])[0].shape == (3, 40, 60)


@pytest.mark.parametrize("decoded", ["all", "none"])
def test_a_cache_of_mixed_files_goes_through_dali(source, decoder, decoded, monkeypatch):
    for index, (mode, file_format) in enumerate([("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG")]):
        Image.open(source.get_image_path(index)).convert(mode).save(source.get_image_path(index), file_format)
    dataset, names, decode = DetectionDataset(source.build(decoded=decoded)), [], DaliDecoder.decode_jpegs
    monkeypatch.setattr(
        DaliDecoder, "decode_jpegs", lambda self, jpegs: names.extend(jpegs) or decode(self, jpegs)
    )
    actual = DetectionLoader(dataset, 4, decoder="dali", device=decoder.device)
    assert_batches_agree(
        actual, DetectionLoader(dataset, 4), (0, 0) if decoder.device.type == "cpu" else (16, 2)
    )
    assert len(names) == 8


def test_real_photos_through_dali(real_data, decoder, tmp_path):
    build_cache(real_data / "roboflow/valid/_annotations.coco.json", tmp_path / "cache", decoded="none")
    dataset = DetectionDataset(tmp_path / "cache")
    options = {"transforms": [Resize([200, 450, 900]), RandomFlip()], "seed": 0, "masks": "compact"}
    actual = DetectionLoader(dataset, 8, decoder="dali", device=decoder.device, **options)
    assert_batches_agree(actual, DetectionLoader(dataset, 8, **options), DALI_TOLERANCE)


def test_bad_arguments(decoder, photos):
    with pytest.raises(TypeError, match="image 0 of the batch must be a file's content"):
        decoder(["a.jpg"])
    with pytest.raises(ValueError, match="1 images but 0 sizes"):
        decoder([encode_image()], [])
    with pytest.raises(ValueError, match="decoder must be"):
        DetectionLoader(photos, 1, decoder="gpu")


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ((3, 14, 0), "pip install nvidia-dali-cuda1.0$"),
        ((3, 15, 0), "no build for Python 3.15: use Python 3.14"),
    ],
)
def test_without_dali_the_error_gives_the_command_or_the_python_to_use(photos, monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    monkeypatch.setattr("fastload.detection.loading.dali.sys", SimpleNamespace(version_info=version))
    with pytest.raises(ModuleNotFoundError, match=message):
        DetectionLoader(photos, 1, decoder="dali")
