"""Decoders and loading methods are cached while the dataset's `__getitem__` runs on every read."""

import copy
import os
import pickle
import random
import re
import shutil
import sys
import threading
import time
from collections import defaultdict

import cv2
import msgspec
import numpy as np
import pytest
import torch
import torchvision
from cacheable_datasets import CallbackDataset, NoiseDataset, assert_same_samples, read_all, run_python
from PIL import Image, ImageFile, PngImagePlugin

from fastload import CachedDataset, RandomnessError
from fastload.introspection import opened_files
from fastload.introspection.opened_files import OpenedFiles
from fastload.storage.records import Record

pytestmark = pytest.mark.usefixtures("no_checks")
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


class RandomDecoderDataset(NoiseDataset):
    """Draws before it reads, so that only a decoder can be cached."""

    def __init__(self, path, read):
        super().__init__(count=4)
        self.path, self.read = str(path), read

    def __getitem__(self, index):
        return random.random(), self.read(self.path)


def read_with_metadata(path):
    with Image.open(path) as image:
        return np.array(image), image.copy(), image.info, getattr(image, "text", None), dict(image.getexif())


def read_draft(path):
    image = Image.open(path)
    image.draft("L", random.choice([(8, 6), (32, 24)]))
    return np.array(image)


def read_tiff(path):
    return pytest.importorskip("tifffile", reason="tifffile is not installed").imread(path)


READERS = {
    "imread": ("png", lambda path: cv2.imread(path, random.choice([0, 1]))),
    "imdecode": ("jpg", lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1)),
    "pillow jpeg": ("jpg", read_with_metadata),
    "pillow png": ("png", read_with_metadata),
    "pillow draft": ("jpg", read_draft),
    "torchvision": ("png", lambda path: torchvision.io.read_image(path)),
    "tifffile": ("tif", read_tiff),
}


@pytest.mark.parametrize("name", READERS)
def test_decoder_is_cached_and_invalidated_by_a_file_change(name, tmp_path):
    suffix, read = READERS[name]
    (text := PngImagePlugin.PngInfo()).add_text("source", "camera")
    dataset = RandomDecoderDataset(tmp_path / f"image.{suffix}", read)
    cached = CachedDataset(dataset)
    for pixels in (PIXELS, PIXELS[::-1]):
        Image.fromarray(pixels).save(dataset.path, pnginfo=text)
        time.sleep(0.03)  # A file has no stat signature just after it is written.
        assert_same_samples(cached, dataset)
    assert (cached.stats().mode, cached.stats().hits >= 16) == ("call", True)


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "LA", "RGBA"])
def test_png_modes_are_restored(mode, tmp_path):
    Image.fromarray(PIXELS[..., 0]).convert(mode).save(tmp_path / "image.png")
    time.sleep(0.03)
    dataset = RandomDecoderDataset(tmp_path / "image.png", read_with_metadata)
    assert_same_samples(cached := CachedDataset(dataset), dataset)
    assert cached.stats().hits == 11


def test_functions_are_restored_and_other_threads_bypass_the_cache(tmp_path):
    def read_on_thread(path):
        (thread := threading.Thread(target=cv2.imread, args=[path])).start()
        thread.join()

    cv2.imwrite(str(tmp_path / "image.png"), PIXELS)
    originals = cv2.imread, ImageFile.ImageFile.load, os.stat
    read_all(cached := CachedDataset(RandomDecoderDataset(tmp_path / "image.png", read_on_thread)))
    assert cached.stats().misses == 0
    assert list(map(id, originals)) == list(map(id, (cv2.imread, ImageFile.ImageFile.load, os.stat)))


def test_compression_augmentation_does_not_fill_the_cache():
    def compress(_):
        return cv2.imdecode(cv2.imencode(".jpg", PIXELS + random.randrange(99))[1], 1)

    assert_same_samples(cached := CachedDataset(dataset := RandomDecoderDataset("", compress)), dataset)
    assert cached.stats().entries == 0


def test_copy2_works_on_another_thread_during_a_miss(tmp_path):
    (tmp_path / "link").symlink_to("target")
    with opened_files.OpenedFiles():
        kwargs = {"src": tmp_path / "link", "dst": tmp_path / "copy", "follow_symlinks": False}
        copies = []
        (thread := threading.Thread(target=lambda: copies.append(shutil.copy2(**kwargs)))).start()
        thread.join()
    assert [os.readlink(path) for path in copies] == ["target"]


class Mosaic(NoiseDataset):
    def __getitem__(self, index):
        return [self.render(item, scale=2) for item in (index, random.randrange(len(self)))]

    def render(self, number, scale):
        return np.full(4, number * scale)

    def count_calls(self, number):
        self.call_count = number

    def draw_noise(self, number):
        return torch.rand(number)


def test_named_method_is_cached():
    assert_same_samples(cached := CachedDataset(Mosaic(), methods=["render"]), Mosaic())
    stats = cached.stats()
    assert (stats.mode, stats.cached, stats.misses, stats.hits) == ("call", ["Mosaic.render"], 24, 120)


def test_named_method_that_assigns_raises_with_file_line_and_attribute():
    location = f"{__file__}:{Mosaic.count_calls.__code__.co_firstlineno + 1}"
    with pytest.raises(RandomnessError, match=re.escape(f"{location} assigns self.call_count")):
        CachedDataset(Mosaic(), methods=["count_calls"])


def test_named_method_that_draws_raises_at_its_first_call():
    class NoisyMosaic(Mosaic):
        def __getitem__(self, index):
            return self.draw_noise(1)

    with pytest.raises(RandomnessError, match="draws from torch's global generator"):
        CachedDataset(NoisyMosaic(), methods=["draw_noise"])[0]


class SlowDataset(NoiseDataset):
    def __getitem__(self, index):
        time.sleep(0.005)
        return index


def test_one_log_line_has_the_mode_and_the_saved_share(caplog, real_costs):
    cached = CachedDataset(SlowDataset())
    assert [read_all(cached) for _ in range(3)] == [[*range(24)]] * 3
    (message,) = caplog.messages
    assert re.search(r"caches SlowDataset.__getitem__ in sample mode, which saves \d+% of loading", message)
    assert 0 < cached.stats().saved_share < 1


def test_log_line_names_the_responsible_line_if_nothing_is_cached(caplog):
    class CountingDataset(NoiseDataset):
        def __getitem__(self, index):
            self.seed += 1

    read_all(CachedDataset(CountingDataset()))
    (message,) = caplog.messages
    line = CountingDataset.__getitem__.__code__.co_firstlineno + 1
    assert f"has nothing worth caching: {__file__}:{line} assigns self.seed" in message


def test_reassigned_defaultdict_invalidates_records():
    dataset = CallbackDataset(
        lambda self, x, _: list(self.labels[x[0, 0]]), labels=defaultdict(list, {5: ["cat"]})
    )
    read_all(cached := CachedDataset(dataset))
    cached.labels = defaultdict(list, {5: ["dog"]})
    assert cached[5] == ["dog"]


class EnvironmentDataset(NoiseDataset):
    def __getitem__(self, index):
        return os.environ.get("IMAGE_SIZE")


def test_environment_change_is_seen_at_the_next_read(monkeypatch):
    cached = CachedDataset(EnvironmentDataset())
    for size in ("320", "384"):
        monkeypatch.setenv("IMAGE_SIZE", size)
        assert [cached[5], cached[5]] == [size, size]
    assert cached.stats().hits == 2


class LabelDataset(NoiseDataset):
    def __getitem__(self, index):
        return int(self.labels[index])


def test_writable_memory_map_edit_is_seen_at_the_next_read(tmp_path):
    np.save(tmp_path / "labels.npy", np.zeros(100_000, int))
    (dataset := LabelDataset()).labels = np.load(tmp_path / "labels.npy", mmap_mode="r+")
    read_all(cached := CachedDataset(dataset))
    dataset.labels[5] = 7
    assert (cached[4], cached[5], cached.stats().hits) == (0, 7, 1)


class AccumulatingDataset(NoiseDataset):
    def __init__(self):
        super().__init__(count=40)
        self.records = [{"box": np.ones(4)} for _ in range(40)]

    def __getitem__(self, index):
        box = self.records[index]["box"]
        box[2:] += box[:2]
        return box.copy()


def test_probes_leave_the_datasets_own_arrays_unchanged():
    assert_same_samples(CachedDataset(AccumulatingDataset()), AccumulatingDataset())


def test_deleted_cache_directory_is_created_again(disk):
    read_all(cached := CachedDataset(NoiseDataset(), disk))
    shutil.rmtree(disk)
    cached.seed = 1
    assert_same_samples(cached, NoiseDataset(seed=1))
    assert cached.stats().hits == 48


class FileDataset(NoiseDataset):
    def __init__(self, root, read):
        super().__init__(count=9)
        self.root, self.read = root, read

    def __getitem__(self, index):
        return self.read(self, self.root / f"{index // 3}.txt")


def write_then_read(_, path):
    if not path.exists():
        path.write_text("old")
    return path.read_text()


def read_memoised(dataset, path):
    if getattr(dataset, "shard", [None])[0] != path:
        dataset.shard = path, write_then_read(dataset, path)
    return dataset.shard[1]


@pytest.mark.parametrize("read", [write_then_read, read_memoised])
def test_written_or_memoised_file_invalidates_all_dependent_samples(read, tmp_path):
    read_all(cached := CachedDataset(FileDataset(tmp_path, read)))
    (tmp_path / "1.txt").write_text("new")
    assert read_all(cached) == ["old"] * 3 + ["new"] * 3 + ["old"] * 3


def test_miss_does_not_hash_a_shard_that_is_larger_than_its_sample(tmp_path, monkeypatch):
    for index in range(3):
        (tmp_path / f"{index}.txt").write_bytes(bytes(1 << 20))
    time.sleep(0.03)
    monkeypatch.setattr(opened_files, "digest_file", pytest.fail)
    dataset = FileDataset(tmp_path, lambda _, path: np.fromfile(path, np.uint8, 8))
    assert_same_samples(cached := CachedDataset(dataset), dataset)
    assert cached.stats().hits == 18


def test_tiff_tags_are_kept(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "slide.tif", description="0.25 um per pixel")
    cached = CachedDataset(FileDataset(tmp_path, lambda _, path: Image.open(path.with_name("slide.tif"))))
    assert [cached[1].tag_v2[270] for _ in range(2)] == ["0.25 um per pixel"] * 2


def test_files_that_a_library_reads_while_it_is_imported_are_not_dependencies(tmp_path):
    (data_path := tmp_path / "data.txt").touch()
    code = f"""
        from fastload.introspection.opened_files import OpenedFiles
        with OpenedFiles() as files:
            import cv2
            open({str(data_path)!r}).close()
        print(*map(bytes.decode, files.paths), files.untracked_input)
    """
    assert run_python(code).split() == [str(data_path), "None"]


def test_retained_function_wrapper_can_be_copied():
    with OpenedFiles():
        retained_wrapper = os.stat
    assert retained_wrapper is not os.stat
    assert copy.deepcopy(retained_wrapper) is pickle.loads(pickle.dumps(retained_wrapper)) is os.stat


def test_traced_record_of_the_first_release_is_not_served(disk):
    storage = CachedDataset(NoiseDataset(), disk)._router.storage
    encoded = storage.codec.encode(([], "wrong sample"))
    record = Record((encoded.stream, encoded.names, []), encoded.buffers)
    assert storage.budget.write(storage.store, msgspec.msgpack.encode((0, 3)), record)
    assert_same_samples(cached := CachedDataset(NoiseDataset(), disk), NoiseDataset())
    assert (cached.stats().misses, cached.stats().entries) == (24, 25)


LAZY_IMPORT = """
lazy import helpers
from fastload import CachedDataset

class Numbers:
    def __len__(self): return 10
    def __getitem__(self, index): return helpers.load_sample(index)

cached = CachedDataset(Numbers(), "cache")
print(list(cached)[5], cached.stats().misses)
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_edit_of_a_lazily_imported_module_invalidates_the_cache(tmp_path):
    outputs = []
    for expression in ("index", "index", "500 if index == 5 else index"):
        (tmp_path / "helpers.py").write_text(f"def load_sample(index): return {expression}")
        outputs.append(run_python(LAZY_IMPORT, cwd=tmp_path).split())
    assert outputs == [["5", "10"], ["5", "0"], ["500", "10"]]


WORKER_GLOBALS = """
import multiprocessing, sys
from fastload import CachedDataset
SIZE = 224

class Sizes:
    def __len__(self): return 10
    def __getitem__(self, index): return SIZE

if __name__ == "__main__":
    SIZE = 512
    cached = CachedDataset(Sizes(), sys.argv[1])
    worker = multiprocessing.get_context("forkserver").Process(target=list, args=[cached])
    worker.start()
    worker.join()
    print(worker.exitcode, set(cached), cached.stats().misses)
"""


def test_forkserver_worker_with_other_globals_has_its_own_cache_key(tmp_path, disk):
    (tmp_path / "train.py").write_text(WORKER_GLOBALS)
    code = f"import runpy; runpy.run_path({str(tmp_path / 'train.py')!r}, run_name='__main__')"
    assert run_python(code, disk).split() == ["0", "{512}", "20"]
