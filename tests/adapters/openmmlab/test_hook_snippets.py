"""The snippets of the README and docs/mmdet.md, as config files."""

import re

import pytest
from mmengine import Config
from snippets import get_snippet, run_shell
from training_runs import make_small_config, run_training


def load_derived_config(lines, base, directory):
    base.dump(directory / "base.py")
    (directory / "config.py").write_text(f'_base_ = "base.py"\n{lines}')
    return Config.fromfile(directory / "config.py")


@pytest.mark.parametrize(
    "line", [get_snippet("README.md", "FastloadHook"), get_snippet("docs/mmdet.md", 'FastloadHook"))')]
)
def test_default_hooks_snippet(line, shared_source, tmp_path):
    run = run_training(load_derived_config(line, make_small_config(shared_source), tmp_path), tmp_path)
    assert run.stats.hits > 0
    quoted = re.sub(r"[\d.]+", "N", get_snippet("docs/mmdet.md", "fastload: caching"))
    assert quoted in re.sub(r"[\d.]+", "N", run.log)


def test_fused_snippet(shared_source, tmp_path):
    line, base = get_snippet("docs/mmdet.md", "fused=True"), make_small_config(shared_source)
    assert "fusing the pipeline" in run_training(load_derived_config(line, base, tmp_path), tmp_path).log


def test_iteration_based_training(shared_source, tmp_path):
    base = make_small_config(shared_source, sampler={"type": "InfiniteSampler"})
    base.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 3}
    config = load_derived_config(get_snippet("docs/mmdet.md", "train_dataloader = "), base, tmp_path)
    assert "CompactMasks" in run_training(config, tmp_path, observe=repr).batches[0]


def test_command_snippets(shared_source, tmp_path):
    make_small_config(shared_source).dump(tmp_path / "config.py")
    output = run_shell(get_snippet("docs/mmdet.md", "fastload profile"), tmp_path)
    assert "train.cache: 19 samples" in output
    assert "PackDetInputs" in output
