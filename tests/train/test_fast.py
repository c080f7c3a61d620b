import pickle

import numpy as np
import pytest
import torch

from tests.train import tiny
from train.data.dataset import EpochSeed
from train.data.source import DataSource
from train.engine.run import Run
from train.models.fast import Fast
from train.tasks.fast import FastSettings, FastTask


def create_task_and_dataset(url, **settings):
    data = DataSource(url)
    task = FastTask(FastTask.resolve_settings(FastSettings.from_dict(settings), data))
    return task, task.open_dataset(data, "train")


def test_network_has_under_a_million_parameters():
    assert sum(parameter.numel() for parameter in Fast().parameters()) < 1_000_000


@pytest.mark.parametrize("shape", [(1, 1), (37, 90), (900, 20)])
def test_untrained_network_is_the_identity_for_any_shape(shape):
    m = torch.rand(1, 3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        t, r = Fast(0.25).eval()(m)
    torch.testing.assert_close(t, m)
    torch.testing.assert_close(r, torch.zeros_like(m))


def test_correction_is_equivariant_to_mirroring_and_scaling():
    torch.manual_seed(0)
    network = Fast(0.25).eval()
    torch.nn.init.normal_(network.head.weight, std=0.3)
    small, large = (
        torch.from_numpy(tiny.create_smooth_image(np.random.default_rng(0), side_length, 2 * side_length)).permute(
            2, 0, 1
        )[None]
        for side_length in (100, 300)
    )
    with torch.no_grad():
        t, _ = network(small)
        assert (t - small).abs().mean() > 0.02
        torch.testing.assert_close(network(small.flip(3))[0].flip(3), t, atol=1e-4, rtol=0)
        assert (torch.nn.functional.avg_pool2d(network(large)[0], 3) - t).abs().mean() < 0.002


@pytest.mark.parametrize("shape", [(1, 200, 500), (2, 9, 14)])
def test_banded_inference_equals_full_inference(shape):
    torch.manual_seed(0)
    network = Fast(0.25).eval()
    torch.nn.init.normal_(network.head.weight, std=0.3)
    m = torch.rand(shape[0], 3, *shape[1:])
    torch.testing.assert_close(network.separate_in_bands(m), network(m), atol=1e-5, rtol=0)


def test_step_count_is_fixed_unless_epochs_is_set(tiny_data):
    assert create_task_and_dataset(tiny_data)[0].settings.steps == FastTask.default_step_count
    assert create_task_and_dataset(tiny_data, epochs=2)[0].settings.steps is None


@pytest.mark.parametrize("look", ["camera", "blend", "none"])
def test_an_augmented_sample_depends_only_on_its_index_and_epoch(tiny_data, look):
    _, dataset = create_task_and_dataset(tiny_data, look=look)
    worker_copy = pickle.loads(pickle.dumps(dataset))
    requests = [(index, EpochSeed(0, epoch)) for epoch in range(2) for index in range(len(dataset))]
    forward_images = [dataset.read_sample(*request).layers["m"] for request in requests]
    reverse_images = [worker_copy.read_sample(*request).layers["m"] for request in reversed(requests)]
    np.testing.assert_array_equal(forward_images, reverse_images[::-1])
    assert len({m.tobytes() for m in forward_images}) == len(requests)


def test_random_crops_apply_equally_to_all_layers(tiny_data):
    _, dataset = create_task_and_dataset(tiny_data, look="none")
    for epoch in range(8):
        layers = dataset.read_sample(0, EpochSeed(0, epoch)).layers
        np.testing.assert_allclose(layers["m"], layers["t"] + layers["r"], atol=1e-3)


def test_training_improves_on_the_baseline_and_resumes_exactly(tiny_data, tmp_path):
    options = ("--set", "look=none", "--set", "schedule=constant", "--set", "learning_rate=0.01")
    tiny.fit_model("fast", tiny_data, tmp_path / "uninterrupted", *options, steps=30)
    tiny.fit_model("fast", tiny_data, tmp_path / "resumed", *options, steps=14)
    tiny.fit_model("fast", tiny_data, tmp_path / "resumed", *options, steps=30)
    uninterrupted, resumed = (
        Run.from_path(str(tmp_path / name)).load_task().network.state_dict() for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(uninterrupted, resumed, atol=0, rtol=0)
    rows = tiny.evaluate_runs(tmp_path / "uninterrupted", "--data", tiny_data)
    assert rows["fast"]["psnr_t"] > rows["control"]["psnr_t"] + 2
