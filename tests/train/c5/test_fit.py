"""`fit c5`, and its training data."""

import pickle
import re
import signal

import cv2
import numpy as np
import pytest
import torch

from colorproc.colour import kelvin_to_xy, xy_to_xyz
from colorproc.dng_writer import write_bayer_dng
from colorproc.illuminant.c5 import C5
from colorproc.illuminant.chroma_histogram import HistogramGrid
from colorproc.metadata.exif import Shot
from colorproc.profile import GENERIC_PROFILE
from colorproc.white_balance import WhiteBalancer
from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.log import enable_console_logging
from tests.colorproc.files import join_seam
from tests.train import tiny
from tests.train.test_loop import call_before_step
from train.cli.c5 import fit_c5
from train.data.c5.dataset import GROUP_SIZE, HistogramDataset, find_files
from train.data.loader import TrainingSampler, load_batches
from train.engine.run import Run
from train.models.c5.export import to_onnx
from train.models.c5.network import PACKAGED_ARCHITECTURE, Architecture, C5Network
from train.ops.metrics import compute_angular_error

GRID = PACKAGED_ARCHITECTURE.grid


def create_shading(seed, height, width):
    return cv2.resize(np.random.default_rng(seed).uniform(0.1, 0.6, (8, 16)).astype("f4"), (width, height))[..., None]


@pytest.fixture
def panoramas(tmp_path):
    """Grey scenes, so that every pixel has the colour of the illuminant."""
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(("hall.hdr", "Yard.HDR")):
        panorama = join_seam(create_shading(seed, 64, 128)).repeat(3, 2)
        (tmp_path / "data" / name).write_bytes(cv2.imencode(".hdr", panorama)[1])
    return str(tmp_path / "data")


def read_batch(directory, batch_size, seed=0):
    """Return the B x 7 x 2 x bins x bins histograms and the Bx3 illuminants of a run's first batch."""
    dataset = HistogramDataset(directory, find_files(directory, ()), GRID, batch_size)
    dataset = pickle.loads(pickle.dumps(dataset))  # as a loader process receives it
    batch = next(load_batches(TrainingSampler(dataset, batch_size, 1, seed), torch.device("cpu")))
    return batch["histograms"].unflatten(1, (7, 2)).contiguous().numpy(), batch["illuminant"].flatten(1).numpy()


def test_a_simulated_image_is_labelled_with_its_illuminant(panoramas):
    histograms, illuminants = read_batch(panoramas, 64)
    offsets = np.linspace(-GRID.span / 2, GRID.span / 2, GRID.bins)
    rows, columns = np.unravel_index(histograms[:, 0, 0].reshape(64, -1).argmax(1), (GRID.bins, GRID.bins))
    modes = np.c_[GRID.centre_u + offsets[columns], GRID.centre_v - offsets[rows]]
    labels = np.log(illuminants[:, 1:2] / illuminants[:, ::2])
    assert np.median(np.abs(modes - labels), 0).max() < offsets[1] - offsets[0]
    assert labels.std(0).min() > 0.2


def test_a_batch_is_determined_by_its_seed(panoramas):
    first_batch, repeated_batch, other_batch = (read_batch(panoramas, 13, seed) for seed in (0, 0, 1))
    np.testing.assert_equal(first_batch, repeated_batch)
    assert first_batch[0].shape == (13, 7, 2, GRID.bins, GRID.bins)
    assert not np.array_equal(first_batch[0], other_batch[0])


def test_context_images_come_from_the_camera_of_the_query(panoramas):
    histograms, _ = read_batch(panoramas, 2 * GROUP_SIZE)
    for group in np.split(histograms, 2):
        queries = {slots[0].tobytes() for slots in group}
        assert len(queries) == GROUP_SIZE
        assert {image.tobytes() for slots in group for image in slots[1:]} <= queries


def test_training_from_scratch_learns_and_skips_a_corrupt_file(panoramas, tmp_path, capsys):
    (tmp_path / "data" / "cut.hdr").write_bytes(b"#?RADIANCE\n")
    enable_console_logging()
    fit_c5(panoramas, str(tmp_path / "run"), steps=40, batch_size=8, workers=0)
    assert re.search(r"skipped \S+cut.hdr: .*\nTraining from scratch on 2 panoramas", capsys.readouterr().out)
    c5 = C5((tmp_path / "run" / "c5.onnx").read_bytes())
    histograms, illuminants = read_batch(panoramas, 48, seed=1)
    estimates = np.array(
        [c5.estimate_illuminant(slots[0], c5.compute_camera_features(slots[1:])) for slots in histograms]
    )
    model_error, constant_error = (
        compute_angular_error(torch.tensor(values), torch.tensor(illuminants)).mean()
        for values in (estimates, illuminants.mean(0))
    )
    assert model_error < constant_error / 2


@pytest.mark.parametrize("start", ["scratch", "packaged"])
def test_an_interrupted_run_resumes_to_the_same_weights(panoramas, tmp_path, monkeypatch, start):
    def run_fit(name, status=0):
        options = ("--steps", 5, "--batch-size", 8, "--start", start, "--without", "yard*", "--workers", 0)
        return tiny.run_cli("fit", "c5", "--data", panoramas, "--out", tmp_path / name, *options, status=status)

    run_fit("uninterrupted")
    with monkeypatch.context() as patch:
        call_before_step(patch, 1, lambda _: signal.raise_signal(signal.SIGINT))
        run_fit("resumed", status=1)
    assert Run(tmp_path / "resumed").read_metadata().step == 2
    assert not (tmp_path / "resumed/c5.onnx").exists()
    assert "steps 3 to 5" in run_fit("resumed").stderr
    for name in ("weights.safetensors", "c5.onnx"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()


def test_a_bucket_receives_the_export_and_the_checkpoint_stays_in_the_home_directory(
    panoramas, bucket_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit_c5(panoramas, bucket_directory, steps=1, workers=0)
    assert C5(storage.read(f"{bucket_directory}/c5.onnx")).grid == GRID
    run_name = bucket_directory.removeprefix("gs://").replace("s3://", "s3/")
    assert Run(tmp_path / ".cache/glasswork/runs" / run_name).read_checkpoint().metadata.step == 1


def test_a_run_starts_from_an_export_of_another_architecture(panoramas, tmp_path):
    architecture = Architecture((4, 6), HistogramGrid(bins=16), gain_map=True)
    (tmp_path / "start.onnx").write_bytes(to_onnx(C5Network(architecture)))
    fit_c5(panoramas, str(tmp_path / "run"), steps=1, start=str(tmp_path / "start.onnx"), workers=0)
    (tmp_path / "start.onnx").unlink()
    assert Run(tmp_path / "run").load_task().network.architecture == architecture
    assert "eval does not score C5" in tiny.run_cli("eval", tmp_path / "run", "--data", panoramas, status=1).stderr


def test_tuning_on_raws_learns_their_as_shot_whites(tmp_path, capsys):
    """Every scene is bluer than its as-shot white, which is a bias that only tuning can learn."""
    for index, mired in enumerate((200, 280, 240, 320, 220, 300, 340, 260)):
        xyz = create_shading(index, 64, 96) * xy_to_xyz(kelvin_to_xy(1e6 / (mired - 50))) / 2
        write_bayer_dng(tmp_path / f"{index}.dng", xyz, GENERIC_PROFILE, kelvin_to_xy(1e6 / mired), Shot(camera="Own"))
    enable_console_logging()
    fit_c5(str(tmp_path), str(tmp_path / "run"), steps=40, batch_size=8, workers=0)
    output = capsys.readouterr().out
    assert "Training from packaged on 0 panoramas and 7 RAWs" in output
    before, after = map(float, re.search(r"1 held-out RAWs: (\S+) degrees before, (\S+) after", output).groups())
    assert after < before / 2
    WhiteBalancer((tmp_path / "run" / "c5.onnx").read_bytes())


def test_files_are_excluded_by_case_insensitive_patterns(panoramas):
    assert [file.name for file in find_files(panoramas, ["yard*"])] == ["hall.hdr"]


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"without": ["hal.hdr"]}, "no file .* has such a name"),
        ({"without": [""]}, "no file .* has such a name"),
        ({"without": ["*"]}, "no RAW, .exr or .hdr file"),
        ({"start": "missing.onnx"}, "--start missing.onnx"),
        ({"start": __file__}, "not a valid ONNX model"),
    ],
)
def test_invalid_options_are_reported_and_write_no_weights(panoramas, tmp_path, options, message_pattern):
    with pytest.raises(GlassworkError, match=message_pattern):
        fit_c5(panoramas, str(tmp_path / "run"), steps=1, **options)
    assert not list(tmp_path.glob("run/*"))


def test_an_export_without_a_checkpoint_is_never_overwritten(panoramas, tmp_path):
    (tmp_path / "c5.onnx").write_bytes(b"hours of training")
    with pytest.raises(GlassworkError, match="already exists"):
        fit_c5(panoramas, str(tmp_path), steps=1)
    assert (tmp_path / "c5.onnx").read_bytes() == b"hours of training"
