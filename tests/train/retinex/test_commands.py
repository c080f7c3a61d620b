import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from colorproc.colour import D65_XY, encode_srgb, xy_to_xyz
from colorproc.dng_writer import write_bayer_dng
from colorproc.metadata.exif import Shot
from colorproc.profile import GENERIC_PROFILE
from pipeline.dataset.pairs.images import read_image
from pipeline.dataset.pairs.lowlight import LOWLIGHT_LAYOUT
from pipeline.dataset.pairs.reader import PairReader
from pipeline.shards.codec import Sample
from tests.datasets import write_pairs, write_samples
from tests.train.tiny import create_smooth_image, evaluate_runs, run_cli
from train.data.dataset import EpochSeed
from train.data.lowlight import SquareCropDataset
from train.data.pairs import PairDataset
from train.data.source import DataSource
from train.engine.run import Run
from train.tasks.retinex.no_reference_metrics import compute_no_reference_scores
from train.tasks.retinex.scores import compute_lightness_order_error, enhance_with_lime
from train.tasks.retinex.task import RetinexSettings, RetinexTask


def create_pair(seed, height=32, width=32):
    rng = np.random.default_rng(seed)
    high = 0.15 + 0.6 * create_smooth_image(rng, height, width, 3)
    low = (high / rng.uniform(4, 8) + rng.normal(0, 0.015, high.shape)).clip(0, 1)
    return {"low": np.rint(255 * low) / 255, "high": np.rint(255 * high) / 255}


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(255 * image).astype(np.uint8)).save(path)


def run_fit(data, output_path, *extra_arguments, steps=2, status=0):
    tiny_options = ("--batch-size", 4, "--set", "width=0.25", "--set", "size=32", "--device", "cpu")
    return run_cli(
        "fit",
        "retinex",
        "--data",
        data,
        "--out",
        output_path,
        "--steps",
        steps,
        *tiny_options,
        *extra_arguments,
        status=status,
    )


def run_enhance(photo, model, output_path, *extra_arguments, status=0):
    return run_cli(
        "enhance", photo, "--model", model, "--out", output_path, "--device", "cpu", *extra_arguments, status=status
    )


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    samples_by_shard = {}
    for split, seeds in (("train", range(16)), ("test", range(16, 20))):
        samples = (Sample(str(n), {k: v.astype(np.float16) for k, v in create_pair(n).items()}, {}) for n in seeds)
        samples_by_shard[split, 32, 0] = samples
    return write_samples(tmp_path_factory.mktemp("dark"), samples_by_shard, "lowlight").url


@pytest.fixture(scope="module")
def model(shards, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("retinex")
    run_fit(shards, output_path, "--set", "learning_rate=3e-3", steps=40)
    return output_path


@pytest.fixture
def lol_directory(tmp_path):
    """A directory with the LOL dataset's layout, images of several sizes and a macOS hidden file."""
    for seed, (directory, size) in enumerate(
        [("our485", (40, 60)), ("our485", (24, 24)), ("eval15", (40, 60)), ("eval15", (35, 33))]
    ):
        for name, image in create_pair(seed, *size).items():
            save_image(tmp_path / "LOL" / directory / name / f"{seed}.png", image)
    (tmp_path / "LOL/eval15/low/._2.png").write_bytes(b"not a picture")
    return tmp_path / "LOL"


def test_training_and_the_noise_branch_each_improve_psnr(shards, model, tmp_path):
    run_fit(shards, tmp_path / "plain", "--set", "learning_rate=3e-3", "--set", "noise_branch=false", steps=40)
    run_fit(shards, tmp_path / "new", steps=1)
    rows, untrained = (
        evaluate_runs(model, tmp_path / "plain", "--data", shards),
        evaluate_runs(tmp_path / "new", "--data", shards),
    )
    assert list(rows) == ["input", "gamma", "histogram equalisation", "lime-style", "retinex", "retinex-no-noise"]
    assert rows["retinex"]["psnr"] > untrained["retinex"]["psnr"] + 1
    assert rows["retinex"]["psnr"] > rows["retinex-no-noise"]["psnr"] + 1 > rows["input"]["psnr"] + 5


def test_a_resumed_run_on_a_lol_directory_equals_an_uninterrupted_run(lol_directory, tmp_path):
    assert "2 samples" in run_fit(lol_directory, tmp_path / "whole", steps=3).output
    for steps in (1, 3):
        run_fit(lol_directory, tmp_path / "broken", steps=steps)
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize("name", ["syn", "BrighteningTrain"])
def test_synthetic_lol_pairs_belong_to_the_training_split(lol_directory, name):
    for layer, image in create_pair(9).items():
        save_image(lol_directory / name / layer / "r01.png", image)
    assert [
        len(PairReader.from_directories([str(lol_directory)], split, LOWLIGHT_LAYOUT)) for split in ("train", "test")
    ] == [3, 2]


def test_the_softmax_ablation_and_a_band_of_rows_train(shards, tmp_path):
    run_fit(shards, tmp_path, "--set", "kernels=softmax", "--set", "rows=16")
    rows = evaluate_runs(tmp_path, "--data", shards)
    assert rows["retinex-softmax"]["psnr"] > rows["input"]["psnr"] + 5


def test_degradations_change_only_training_crops_and_are_seeded(shards):
    plain, degraded = (
        RetinexTask(RetinexSettings(size=32, width=0.25, jpeg_fraction=fraction)).open_dataset(
            DataSource(shards), "train"
        )
        for fraction in (0, 1)
    )
    assert np.array_equal(plain.read_sample(0).layers["low"], degraded.read_sample(0).layers["low"])
    first, second, original = (
        crops.read_sample(0, EpochSeed(0, 0)).layers["low"] for crops in (degraded, degraded, plain)
    )
    assert np.array_equal(first, second) and first.std() < original.std()


def test_the_paper_preset_disables_metering_and_black_level(shards, tmp_path):
    run_fit(shards, tmp_path, "--preset", "paper", steps=1)
    network = Run.from_path(tmp_path).load_task().network
    assert not network.metered and network.black is None


def test_lime_divides_by_an_edge_preserving_smoothed_illumination():
    light = torch.tensor([0.05, 0.6]).repeat_interleave(80).expand(1, 1, 80, 160)
    texture = 1 + 0.02 * (-1) ** torch.arange(160)
    colour = torch.tensor([1, 0.5, 0.25]).view(1, 3, 1, 1)
    error = enhance_with_lime(colour * light * texture) / (colour * light**0.2 * texture) - 1
    assert error[..., :45].abs().max() < 0.01 and error[..., 81:].abs().max() < 0.03


def test_the_test_pairs_are_never_trained_on_by_default(lol_directory, tmp_path):
    shutil.rmtree(lol_directory / "our485")
    assert "none for train" in run_fit(lol_directory, tmp_path / "run", status=1).output
    assert "needs pairs" in run_fit(lol_directory / "eval15/low", tmp_path / "run", status=1).output


def test_eval_scores_match_scikit_image_on_the_output_of_enhance(lol_directory, model, tmp_path):
    metric_values = []
    for name in ("2.png", "3.png"):
        run_enhance(lol_directory / "eval15/low" / name, model, tmp_path / name)
        a, b = (cv2.imread(str(directory / name)) for directory in (tmp_path, lol_directory / "eval15/high"))
        metric_values.append([peak_signal_noise_ratio(b, a), structural_similarity(a, b, channel_axis=2)])
    for data in (lol_directory, lol_directory / "eval15"):
        row = evaluate_runs(model, "--data", data)["retinex"]
        assert [row["psnr"], row["ssim"]] == pytest.approx(np.mean(metric_values, 0), abs=2e-3)
    unpaired = evaluate_runs(model, "--data", lol_directory / "eval15/low")["retinex"]
    assert unpaired["loe"] == row["loe"] and not {"psnr", "ssim", "loe_ref"} & set(unpaired)


def test_each_low_light_set_has_its_own_rows_whether_passed_separately_or_nested(lol_directory, model, tmp_path):
    for seed, name in enumerate(("Real_captured", "Synthetic"), 5):
        for directory, image in zip(("Low", "Normal"), create_pair(seed).values(), strict=True):
            save_image(tmp_path / "v2" / name / "Test" / directory / f"{directory.lower()}1.png", image)
    save_image(tmp_path / "DICM/1.png", create_pair(7)["low"])
    arguments = ["eval", model, "--device", "cpu"]
    arguments += [f"--data={tmp_path / name}" for name in ("LOL", "v2", "DICM")]
    rows = [row for row in json.loads(run_cli(*arguments, "--json").stdout) if row["method"] == "retinex"]
    assert [(row["benchmark"], row["samples"], "psnr" in row) for row in rows] == [
        ("LOL/eval15", 2, True),
        ("v2/Real_captured/Test", 1, True),
        ("v2/Synthetic/Test", 1, True),
        ("DICM", 1, False),
    ]
    assert (
        rows[0]["per_sample"][0]["psnr"]
        == evaluate_runs(model, "--data", lol_directory)["retinex"]["per_sample"][0]["psnr"]
    )
    stdout = run_cli(*arguments).stdout
    assert stdout.count("Low light: pairs") == stdout.count("Low light: pictures") == 1


def test_eval_packaged_rejects_a_mix_of_low_light_and_reflection_data(lol_directory, tmp_path):
    result = run_cli("eval", "packaged", "--data", lol_directory, "--data", write_pairs(tmp_path / "Real20"), status=1)
    assert f"{lol_directory}: has no reflection samples or pairs, unlike" in result.stderr


def test_pair_matching_ignores_case_and_reports_invalid_pairs(lol_directory, model):
    (lol_directory / "eval15/high/2.png").rename(lol_directory / "eval15/high/2.PNG")
    (lol_directory / "eval15/high").rename(lol_directory / "eval15/High")
    assert len(PairReader.from_directories([str(lol_directory)], "test", LOWLIGHT_LAYOUT)) == 2
    save_image(lol_directory / "eval15/High/3.png", np.zeros((20, 20, 3)))
    assert "High/3.png: differ in size" in run_cli("eval", model, "--data", lol_directory, status=1).output
    (lol_directory / "eval15/High/3.png").unlink()
    assert "low/3.png: has no partner in high/" in run_cli("eval", model, "--data", lol_directory, status=1).output


def test_crops_transform_both_layers_equally_over_eight_orientations_and_several_scales(tmp_path):
    y, x = np.mgrid[:64, :64] / 64
    for name in ("low", "high"):
        save_image(tmp_path / name / "ramp.png", np.dstack([y, x, x]))
    crops, orientations, spans = (
        SquareCropDataset(PairDataset(PairReader.from_directories([str(tmp_path)], "train", LOWLIGHT_LAYOUT)), 32),
        set(),
        set(),
    )
    for seed in range(60):
        crop = crops.read_sample(0, EpochSeed(seed, 0)).layers
        assert crop["low"].shape == (32, 32, 3) and np.array_equal(crop["low"], crop["high"])
        corner_deltas = crop["low"][[-1, 0], [0, -1], :2] - crop["low"][0, 0, :2]
        orientations.add(tuple(np.sign(corner_deltas.round(2)).ravel()))
        spans.add(round(abs(corner_deltas).max() * 64))
    assert len(orientations) == 8 and min(spans) < 28 and 31 in spans and max(spans) > 36


def test_lightness_order_error_matches_a_count_of_all_pairs():
    codes = np.random.default_rng(0).integers(0, 12, (2, 3, 20, 20))
    a, b = codes.max(1).reshape(2, -1)
    swaps = ((a[:, None] >= a) ^ (b[:, None] >= b)).sum(1).mean() * 25  # each pixel is read 25 times
    first, second = torch.from_numpy(codes / 255).float()[:, None]
    assert compute_lightness_order_error(first, second).item() == pytest.approx(swaps)
    assert compute_lightness_order_error(first, 3 * first).item() == 0


def test_niqe_and_piqe_rank_a_noisy_photo_below_a_clean_one(test_data):
    for library in ("mmeval", "pypiqe"):
        pytest.importorskip(library)
    clean = torch.from_numpy(read_image(str(test_data / "corpus/lowlight/LOL/eval15/high/22.png")).to_srgb())
    noisy = clean + 0.15 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    metric_values = compute_no_reference_scores(torch.stack([clean, noisy, 0 * clean]).permute(0, 3, 1, 2))
    assert metric_values["niqe"][0] < metric_values["niqe"][1] and metric_values["piqe"][0] < metric_values["piqe"][1]
    assert metric_values["niqe"][2].isnan()


def test_written_layers_reconstruct_the_photo(model, tmp_path):
    save_image(tmp_path / "photo.png", low := create_pair(0, 45, 71)["low"])
    r, e, n = (tmp_path / f"{name}.npy" for name in "ren")
    run_enhance(tmp_path / "photo.png", model, r, "--illumination", e, "--noise", n)
    np.testing.assert_allclose(np.load(r) * np.load(e) + np.load(n), low, atol=1e-6)
    run_enhance(tmp_path / "photo.png", model, tmp_path / "r.png", "--noise", tmp_path / "n.png")
    for name, expected in (("r.png", np.load(r)), ("n.png", 0.5 + 4 * np.load(n))):
        np.testing.assert_allclose(Image.open(tmp_path / name), 255 * expected.clip(0, 1), atol=0.51)


@pytest.mark.parametrize("output_path", ["out.jpg", "out.PNG"])
def test_exif_orientation_is_applied_and_the_colour_profile_is_preserved(model, tmp_path, output_path):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    Image.new("RGB", (40, 24), (20, 10, 5)).save(tmp_path / "photo.jpg", exif=exif, icc_profile=profile)
    run_enhance(tmp_path / "photo.jpg", model, tmp_path / output_path)
    with Image.open(tmp_path / output_path) as output_image:
        red, green, blue = output_image.getpixel((5, 5))
        assert output_image.size == (24, 40) and output_image.info["icc_profile"] == profile and red > green > blue > 5


def test_sixteen_bits_grey_and_raw_are_read_at_their_true_values(model, tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), np.full((20, 20), 300, np.uint16))
    assert read_image(str(tmp_path / "deep.png")).to_srgb() == pytest.approx(np.full((20, 20, 3), 300 / 65535))
    grey = np.full((48, 64, 1), 0.01) * xy_to_xyz(D65_XY)
    write_bayer_dng(tmp_path / "dark.dng", grey, GENERIC_PROFILE, D65_XY, Shot(), baseline_exposure=1)
    np.testing.assert_allclose(read_image(str(tmp_path / "dark.dng")).to_srgb(), encode_srgb(0.02), atol=2e-3)
    run_enhance(tmp_path / "dark.dng", model, tmp_path / "out.png")
    assert cv2.imread(str(tmp_path / "out.png")).mean() > 80


def test_a_directory_is_mirrored_and_an_invalid_photo_is_skipped(model, tmp_path):
    for seed, name in enumerate(("a.png", "a.jpg", "day 2/b.JPG")):
        save_image(tmp_path / name, create_pair(seed)["low"])
    write_bayer_dng(tmp_path / "a.dng", np.full((48, 64, 3), 1e-4), GENERIC_PROFILE, D65_XY, Shot(camera="Test Cam"))
    (tmp_path / "0.png").write_text("not a photo")
    for _ in range(2):  # the second run must not treat the results of the first as inputs
        result = run_enhance(tmp_path, model, tmp_path, status=1)
        assert "0.png" in result.stderr and "1 of 5 photos" in result.stderr
    output_names = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*enhanced*")}
    assert output_names == {"a.enhanced.png", "a.enhanced.jpg", "a.jpg.enhanced.jpg", "day 2/b.enhanced.jpg"}
    assert Image.open(tmp_path / "a.enhanced.jpg").getexif()[0x0110] == "Test Cam"


def test_an_explicit_output_replaces_only_a_previous_result(model, tmp_path):
    first, same_name_photo, other = photos = [tmp_path / name for name in ("card 1/a.png", "card 2/a.png", "b.png")]
    for seed, photo in enumerate(photos):
        save_image(photo, create_pair(seed)["low"])
    output_path = tmp_path / "out.png"
    for brightness in (0.3, 0.5):
        run_enhance(first, model, output_path, "--brightness", brightness)
        assert cv2.imread(str(output_path)).mean() / 255 == pytest.approx(brightness, abs=0.05)
    original_contents = {path: path.read_bytes() for path in (output_path, other)}
    assert "another photo of the same name" in run_enhance(same_name_photo, model, output_path, status=1).output
    assert "not an unmodified result" in run_enhance(first, model, other, status=1).output
    assert original_contents == {path: path.read_bytes() for path in original_contents}
    run_enhance(other, model, output_path)
    assert output_path.read_bytes() != original_contents[output_path]


def test_invalid_options_are_rejected_and_the_input_is_unchanged(model, tmp_path):
    save_image(photo := tmp_path / "photo.png", create_pair(0)["low"])
    original_bytes, output_path = photo.read_bytes(), tmp_path / "out.png"
    (tmp_path / "cut.png").write_bytes(original_bytes[:200])
    (tmp_path / "empty.jpg").touch()
    assert "would be overwritten" in run_enhance(photo, model, photo, status=1).output
    assert "between 0 and 1" in run_enhance(photo, model, output_path, "--brightness", 46, status=1).output
    assert "--out must be one" in run_enhance(tmp_path, model, output_path, status=1).output
    assert "--out must be a file too" in run_enhance(photo, model, tmp_path, "--noise", output_path, status=1).output
    assert "output of two layers" in run_enhance(photo, model, output_path, "--noise", output_path, status=1).output
    assert "unsupported file suffix" in run_enhance(photo, model, tmp_path / "out.dng", status=1).output
    assert "cut.png: the file" in run_enhance(tmp_path / "cut.png", model, output_path, status=1).output
    assert "empty.jpg: the file is empty" in run_enhance(tmp_path / "empty.jpg", model, output_path, status=1).output
    assert "absent.png" in run_enhance(tmp_path / "absent.png", model, output_path, status=1).output
    assert photo.read_bytes() == original_bytes and not output_path.exists()
