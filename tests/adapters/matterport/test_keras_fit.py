"""The callback in a real `fit`, fed by Matterport's generator through forked workers."""

import time

import pytest
from real_mrcnn import Coco, make_config, make_generator

from fastload.adapters.matterport import InputBoundCallback, accelerate


def test_eager_mode_raises():
    import tensorflow as tf
    import tf_keras as keras

    if not tf.executing_eagerly():
        pytest.skip("a fork has turned it off")
    network = keras.Sequential([keras.layers.Dense(1)])
    network.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match="graph mode"):
        network.fit([[1.0]], [1.0], callbacks=[InputBoundCallback()])


def measure_fit_ratio(batches, step_seconds, **kwargs):
    import tensorflow as tf
    import tf_keras as keras

    def delay_value(value):
        time.sleep(step_seconds)
        return value

    with tf.Graph().as_default():
        image = keras.Input((None, None, 3))
        pooled = keras.layers.GlobalAveragePooling2D()(image)
        slow = keras.layers.Lambda(
            lambda x: tf.ensure_shape(tf.numpy_function(delay_value, [x], x.dtype), x.shape)
        )
        network, callback = keras.Model(image, keras.layers.Dense(1)(slow(pooled))), InputBoundCallback()
        network.compile(keras.optimizers.legacy.SGD(1e-9), "mse")
        pairs = ((inputs[0], inputs[4][:, :1]) for inputs, _ in batches)
        history = network.fit(pairs, steps_per_epoch=40, epochs=2, callbacks=[callback], verbose=0, **kwargs)
    assert history.history["input_bound"][-1] == callback.report().input_bound_ratio
    return callback.report().steady_ratio


@pytest.mark.parametrize(("load_seconds", "expected"), [(0, 0), (0.05, 0.5), (0.15, 0.75)])
def test_a_known_stall(load_seconds, expected, shared_source):
    batch = next(
        make_generator(Coco(shared_source.directory), make_config(IMAGE_MIN_DIM=64, IMAGE_MAX_DIM=64))
    )
    ratio = measure_fit_ratio((time.sleep(load_seconds) or batch for _ in iter(int, 1)), 0.05, workers=0)
    print(f"expected {expected}, measured {ratio:.3f}")
    assert ratio == pytest.approx(expected, abs=0.05)


def test_accelerating_removes_the_stall(real_data):
    dataset, config = Coco(real_data / "coco", 12), make_config(USE_MINI_MASK=True)
    accelerated, workers = (
        accelerate(dataset, config),
        {"workers": 1, "use_multiprocessing": True, "max_queue_size": 4},
    )
    before, after = (
        measure_fit_ratio(make_generator(source, config), 0.08, **workers)
        for source in (dataset, accelerated)
    )
    print(f"before {before:.3f}, after {after:.3f}")
    assert after < before
    assert accelerated.stats().hits > accelerated.stats().misses == 12
