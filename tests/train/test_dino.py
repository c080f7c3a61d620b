"""These tests download the small DINOv2 encoder from Hugging Face."""

import sys

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from pipeline.core.errors import GlassworkError
from tests.train import tiny
from train.engine.run import Run
from train.models.encoder import DinoEncoder
from train.models.vgg import normalise_imagenet

MODEL_NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
OPTIONS = ("--set", "look=none", "--set", "schedule=constant", "--set", "learning_rate=0.005")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny.write_dataset(tmp_path_factory.mktemp("data"), sizes=(64,))


@pytest.fixture(scope="module")
def run_directory(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dino")
    tiny.fit_model("dino", dataset, directory, *OPTIONS, steps=12)
    return directory


def test_untrained_encoder_features_match_timm(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "timm", None)  # importing it would add seconds to `remove`
        encoder = DinoEncoder("small", adapter_rank=2, image_side=56)
        encoder.load_weights(None)
    reference = timm.create_model(MODEL_NAME, pretrained=True, dynamic_img_size=True).eval()
    image = torch.rand(1, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = reference.forward_intermediates(
            normalise_imagenet(image), [2, 5, 8, 11], norm=True, intermediates_only=True
        )
        torch.testing.assert_close(encoder(image), torch.cat(expected, 1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("size", ["small", "base"])
def test_the_frozen_weights_have_the_names_and_shapes_of_timms(size):
    encoder = DinoEncoder(size, adapter_rank=1, image_side=56)
    with torch.device("meta"):
        expected = timm.create_model(encoder.model_name, img_size=56).state_dict()
    shapes = {name: tensor.shape for name, tensor in encoder.vit.state_dict().items() if "lora_" not in name}
    assert shapes == {name: tensor.shape for name, tensor in expected.items()}


def test_training_improves_on_the_control_and_resumes_exactly(dataset, run_directory, tmp_path):
    rows = tiny.evaluate_runs(run_directory, "--data", dataset)
    assert rows["dino"]["psnr_t"] > rows["control"]["psnr_t"] + 2
    for step_count in (5, 12):
        tiny.fit_model("dino", dataset, tmp_path, *OPTIONS, steps=step_count)
    assert (tmp_path / "weights.safetensors").read_bytes() == (run_directory / "weights.safetensors").read_bytes()


def test_a_run_stores_the_adapters_and_no_frozen_encoder_weight(run_directory):
    for file_name in ("weights.safetensors", "checkpoint.safetensors"):
        names = [name for name in load_file(run_directory / file_name) if ".vit." in name]
        assert names and all("lora_" in name for name in names)


def test_the_encoder_comes_from_a_directory_and_another_encoder_is_rejected(run_directory, tmp_path):
    weights = load_file(huggingface_hub.hf_hub_download(f"timm/{MODEL_NAME}", "model.safetensors"))
    save_file({name: tensor.half() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    m = torch.rand(1, 3, 40, 60) / 2
    run = Run.from_path(run_directory)
    torch.testing.assert_close(
        run.load_task(tmp_path).separate_layers(m), run.load_task().separate_layers(m), atol=1e-3, rtol=0
    )

    save_file({name: 1.1 * tensor.half() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(GlassworkError, match="differs from the encoder weights that this run was trained with"):
        run.load_task(tmp_path)
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(GlassworkError, match=f"expected the weights of timm/{MODEL_NAME}"):
        run.load_task(tmp_path)


def test_the_offline_error_names_the_model_and_the_option(run_directory, monkeypatch):
    def fail_download(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(GlassworkError, match=f"https://huggingface.co/timm/{MODEL_NAME} .* --encoder DIR"):
        Run.from_path(run_directory).load_task()


def test_the_onnx_model_equals_torch_at_any_shape(run_directory, tmp_path):
    tiny.run_cli("export", run_directory, "--out", tmp_path / "dino.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "dino.onnx")
    task = Run.from_path(run_directory).load_task()
    for shape in ((1, 1), (50, 110), (700, 90)):
        m = torch.rand(1, 3, *shape) / 2
        np.testing.assert_allclose(session.run(None, {"m": m.numpy()}), torch.stack(task.separate_layers(m)), atol=1e-3)
