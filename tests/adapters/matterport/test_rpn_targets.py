import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from real_mrcnn import make_config, model, utils

from fastload.adapters.matterport.patches import _build_rpn_targets
from fastload.adapters.matterport.recognition import get_original_function

settings = st.fixed_dictionaries(
    {
        "IMAGE_MAX_DIM": st.sampled_from([64, 192, 256]),
        "RPN_ANCHOR_SCALES": st.sampled_from([(32, 64, 128, 256, 512), (4, 8, 16, 32, 64), (2, 9)]),
        "RPN_ANCHOR_RATIOS": st.sampled_from([[0.5, 1, 2], [1], [0.2, 0.7, 3, 5]]),
        "RPN_ANCHOR_STRIDE": st.integers(1, 3),
        "RPN_TRAIN_ANCHORS_PER_IMAGE": st.sampled_from([1, 16, 256, 99_999]),
    }
)
corners, sides = st.integers(-20, 270), st.sampled_from([0, 1, 2, 8, 16, 32, 64]) | st.integers(1, 256)
instances = st.lists(st.tuples(corners, corners, sides, sides, st.sampled_from([1, 2, 2, 0, -1])), max_size=9)


def generate_anchors(config):
    shapes = model.compute_backbone_shapes(config, config.IMAGE_SHAPE)
    scales_and_ratios = config.RPN_ANCHOR_SCALES, config.RPN_ANCHOR_RATIOS
    return utils.generate_pyramid_anchors(
        *scales_and_ratios, shapes, config.BACKBONE_STRIDES, config.RPN_ANCHOR_STRIDE
    )


@given(settings, instances)
def test_targets_and_random_draws_match_the_original(settings, instances):
    config, rows = make_config(**settings), np.array([(8, 8, 32, 32, 1), *instances], np.int32)
    args = (
        None,
        generate_anchors(config),
        rows[:, 4],
        np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]),
        config,
    )
    results = []
    for build in (
        get_original_function(model, "build_rpn_targets"),
        lambda *inputs: _build_rpn_targets(model, *inputs),
    ):
        np.random.seed(len(instances))
        with np.errstate(divide="ignore"):
            results.append([(array.dtype, array.tobytes()) for array in (*build(*args), np.random.rand(1))])
    assert results[0] == results[1]


def test_irregular_anchors_fall_back_to_the_original():
    anchors = generate_anchors(config := make_config(IMAGE_MAX_DIM=64))
    for invalid_anchors in (
        anchors[1:],
        np.random.default_rng(0).permutation(anchors),
        anchors.astype(np.float32),
    ):
        assert (
            _build_rpn_targets(model, None, invalid_anchors, np.ones(1), np.array([[0, 0, 9, 9]]), config)
            is None
        )
