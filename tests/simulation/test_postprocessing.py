import cv2
import numpy as np
import pytest

from colorproc.colour import decode_srgb, encode_srgb
from colorproc.tone_curve import SRGB_TO_CURVE_RGB, invert_tone_curve
from simulation import postprocessing
from simulation.pixels.curves import apply_curve
from simulation.pixels.float_image import add_layer, compute_clipped_mean, copy_as_float32, downsample_rows
from simulation.postprocessing import LOOKS


def create_smooth_image(seed, side, level):
    knots = np.random.default_rng(seed).uniform(0.05, 1, (5, 5, 3)).astype(np.float32)
    return level * cv2.resize(knots**2, (side, side), interpolation=cv2.INTER_LINEAR)


def create_layers(side=48):
    t = create_smooth_image(0, side, 0.4)
    r = create_smooth_image(1, side, 0.1)
    return {"m": t + r, "t": t, "r": r, "c": create_smooth_image(2, 40, 0.4)}


def apply_look(look, layers, seed):
    return look(layers, np.random.default_rng(seed))


@pytest.mark.parametrize("name", LOOKS)
@pytest.mark.parametrize("shape", [(1, 1), (17, 40)])
@pytest.mark.parametrize("scale", [0, 1, 30])
def test_a_look_gives_encoded_photos_of_the_same_shapes_and_leaves_its_input(name, shape, scale):
    layers = {key: (scale * layer[: shape[0], : shape[1]]).astype(np.float16) for key, layer in create_layers().items()}
    layers["c"] = create_layers()["c"]
    before = {key: layer.copy() for key, layer in layers.items()}
    for seed in range(12):
        photos = apply_look(LOOKS[name], layers, seed)
        assert photos.keys() == layers.keys()
        for key, photo in photos.items():
            assert photo.dtype == np.float32 and photo.shape == layers[key].shape
            assert 0 <= photo.min() <= photo.max() <= 1
            np.testing.assert_array_equal(layers[key], before[key])


@pytest.mark.parametrize("name", LOOKS)
def test_a_seed_gives_one_look_at_every_size(name):
    for seed in range(12):
        small, large = (apply_look(LOOKS[name], create_layers(side), seed)["m"] for side in (64, 256))
        assert np.abs(cv2.resize(large, (64, 64), interpolation=cv2.INTER_AREA) - small).mean() < 0.01
    assert np.abs(small - apply_look(LOOKS[name], create_layers(64), 99)["m"]).mean() > 0.02


def test_the_context_does_not_change_the_cameras_other_photos():
    layers = create_layers()
    whole = apply_look(LOOKS["camera"], layers, 3)
    del layers["c"]
    alone = apply_look(LOOKS["camera"], layers, 3)
    assert alone.keys() == {"m", "t", "r"}
    np.testing.assert_array_equal(alone["m"], whole["m"])


def test_some_photos_are_clean_and_the_rest_are_veiled():
    photos = [apply_look(LOOKS["camera"], create_layers(), seed) for seed in range(200)]
    clean = [np.array_equal(photo["m"], photo["t"]) for photo in photos]
    assert 0.08 < np.mean(clean) < 0.25
    shadows = {key: np.array([np.quantile(photo[key].mean(2), 0.05) for photo in photos]) for key in "mt"}
    assert np.median(shadows["m"] - shadows["t"]) > 0.03


def test_the_blend_knows_nothing_of_the_reflections_real_strength():
    layers = create_layers()
    del layers["c"]
    for seed in range(8):
        faint = apply_look(LOOKS["blend"], layers | {"r": layers["r"] / 50}, seed)
        np.testing.assert_allclose(faint["m"], apply_look(LOOKS["blend"], layers, seed)["m"], atol=2e-3)
        assert (faint["m"] >= 0.8 * faint["t"] - 1e-6).all()


def test_without_jitter_a_clean_sample_is_the_picture_that_was_decoded(monkeypatch):
    no_jitter = {"_CONTRAST": (1, 1), "_EXPOSURE_MEAN_STOPS": 0, "_EXPOSURE_STD_STOPS": 0, "_BLACK_LEVEL": (0, 0)}
    no_jitter |= {"_CLEAN_PROBABILITY": 1, "_SUBJECT_COLOUR": postprocessing.ColourJitter(0, 0, 0, 0)}
    for name, value in no_jitter.items():
        monkeypatch.setattr(postprocessing, name, value)
    picture = np.random.default_rng(0).random((32, 32, 3), np.float32)
    t = invert_tone_curve(decode_srgb(picture) @ SRGB_TO_CURVE_RGB.T) @ np.linalg.inv(SRGB_TO_CURVE_RGB).T
    for seed in range(10):
        assert np.abs(apply_look(LOOKS["camera"], {"t": t, "r": t}, seed)["m"] - picture).max() < 1 / 255


def test_most_reflections_are_defocused_and_their_strength_has_a_long_tail():
    t = np.full((256, 256, 3), 0.1, np.float32)
    r = np.random.default_rng(0).uniform(0, 0.05, t.shape).astype(np.float32)
    reflections = [decode_srgb(apply_look(LOOKS["camera"], {"t": t, "r": r}, seed)["r"]) for seed in range(150)]
    reflections = [reflection for reflection in reflections if reflection.any()]
    means = np.array([reflection.mean() for reflection in reflections])
    roughness = np.array([np.abs(np.diff(reflection, axis=1)).mean() for reflection in reflections]) / means
    assert 0.5 < np.mean(roughness < 0.35) < 0.8
    assert np.quantile(means, 0.95) > 3 * np.median(means) > 9 * np.quantile(means, 0.05)


def test_a_tabulated_curve_equals_the_function_within_its_domain():
    values = np.concatenate([[-1, 0, 1, 16, 1e9], np.random.default_rng(0).lognormal(-4, 3, 1000)]).astype(np.float32)
    np.testing.assert_allclose(apply_curve(values, encode_srgb), encode_srgb(values.clip(0, 16)), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (67, 31)])
def test_a_curve_between_two_matrices_equals_the_separate_steps(shape):
    rng = np.random.default_rng(0)
    image = rng.random((*shape, 3), np.float32)
    input_matrix, output_matrix = rng.uniform(-0.2, 1, (2, 3, 3))
    expected = encode_srgb((image @ input_matrix.T).clip(0)) @ output_matrix.T
    np.testing.assert_allclose(apply_curve(image, encode_srgb, input_matrix, output_matrix), expected, atol=1e-4)
    assert apply_curve(image, encode_srgb, input_matrix, output_matrix, in_place=True) is image
    np.testing.assert_allclose(image, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(7, 1), (16, 16), (67, 31)])
def test_the_float_image_kernels_equal_numpy_and_opencv(shape):
    rng = np.random.default_rng(0)
    base, layer = rng.random((2, *shape, 3), np.float32)
    strided_float16 = base.astype(np.float16)[::2, ::-1]
    np.testing.assert_array_equal(copy_as_float32(strided_float16), strided_float16)
    assert compute_clipped_mean(base, 0.6) == pytest.approx(np.minimum(base, 0.6).mean(dtype=float))
    expected_rows = cv2.resize(base, (shape[1], 5), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(downsample_rows(base, 5), expected_rows, atol=1e-5)

    gains, matrix = rng.random(3), rng.uniform(-1, 1, (3, 3))
    expected_layer = (layer @ matrix.T).clip(0)
    expected_sum = gains * base + expected_layer
    add_layer(base, gains, layer, matrix)
    np.testing.assert_allclose([base, layer], [expected_sum, expected_layer], atol=1e-6)
