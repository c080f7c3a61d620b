import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train import tiny
from train.engine import devices
from train.engine.run import CHECKPOINT, WEIGHTS, Run
from train.engine.train_step import TrainStep

REFLECTION_MODELS = ["base", "upsampler", "zhang", "dsrnet", "corrn", "vdesirr-style"]
EARLY_DISCRIMINATOR_OPTIONS = ("--set", "adversary_after=0")
AUGMENTATION_OPTIONS = ("--set", "context=random", "--set", "look=camera")


def assert_same_weights(first, second, name=WEIGHTS, **tolerances):
    torch.testing.assert_close(
        load_file(first / name), load_file(second / name), **tolerances or {"rtol": 0, "atol": 0}
    )


def call_before_step(monkeypatch, step, action):
    """Patch the training step to call `action` with it before the step whose index is `step`."""
    original = TrainStep.__call__

    def run_hooked_step(self, batches, progress, steps):
        if progress.step == step:
            action(self)
        return original(self, batches, progress, steps)

    monkeypatch.setattr(TrainStep, "__call__", run_hooked_step)


@pytest.mark.parametrize("model", REFLECTION_MODELS)
def test_every_model_trains_resumes_and_evaluates_from_a_bucket(model, gcs, tiny_vgg, tmp_path):
    data = tiny.write_dataset(gcs, codec="compact", sizes=(64,))
    extra_options = (
        (*EARLY_DISCRIMINATOR_OPTIONS, *AUGMENTATION_OPTIONS)
        if model == "base"
        else EARLY_DISCRIMINATOR_OPTIONS
        if model == "zhang"
        else ()
    )
    extra_options += ("--preset", "paper") if model in ("zhang", "dsrnet", "corrn") else ()
    tiny.fit_model(model, data, tmp_path / "uninterrupted", *extra_options, steps=4, perceptual=tiny_vgg)
    tiny.fit_model(model, data, tmp_path / "resumed", *extra_options, steps=2, perceptual=tiny_vgg)
    halfway_weights = load_file(tmp_path / "resumed" / WEIGHTS)
    assert (
        "steps 3 to 4"
        in tiny.fit_model(model, data, tmp_path / "resumed", *extra_options, steps=4, perceptual=tiny_vgg).stderr
    )

    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed", CHECKPOINT)
    assert any(
        not torch.equal(halfway_weights[name], value)
        for name, value in load_file(tmp_path / "resumed" / WEIGHTS).items()
    )
    rows = tiny.evaluate_runs(tmp_path / "resumed", "--data", data)
    for row in (rows["control"], rows["base+rnd" if model == "base" else model]):
        assert row["samples"] == 3
        assert all(0 < row[f"psnr_{layer}"] < 100 and -1 < row[f"ssim_{layer}"] < 1 for layer in "tr")


def test_two_processes_with_uneven_shards_train_every_model_and_resume(tiny_vgg, tmp_path):
    data = tiny.write_dataset(tmp_path / "data", train=(5, 1, 1), val=(1,), sizes=(64,))
    script = Path(__file__).with_name("two_processes.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(script.parents[2])}
    command = [sys.executable, script, data, tmp_path, tiny_vgg, *REFLECTION_MODELS]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr

    for model in REFLECTION_MODELS:
        first, second = (json.loads((tmp_path / f"{model}-{rank}.json").read_text()) for rank in (0, 1))
        assert first["parameters"] == second["parameters"]
        assert len(first["sample_indices"]) == len(second["sample_indices"]) == 4
        assert set(first["sample_indices"] + second["sample_indices"]) == set(range(7))
        assert Run(tmp_path / model).read_metadata().step == 2


def test_gradient_accumulation_equals_a_full_batch(tiny_data, tmp_path, monkeypatch):
    accumulation_steps = []
    call_before_step(monkeypatch, 0, lambda train_step: accumulation_steps.append(train_step.accumulation_steps))
    tiny.fit_model("upsampler", tiny_data, tmp_path / "full", batch_size=6, steps=1)
    monkeypatch.setattr(devices, "_CPU_BATCH_BYTES", 4_000_000)
    tiny.fit_model("upsampler", tiny_data, tmp_path / "accumulated", batch_size=6, steps=1)
    assert accumulation_steps[0] == 1 < accumulation_steps[1]
    full, accumulated = (load_file(tmp_path / name / CHECKPOINT) for name in ("full", "accumulated"))
    for name in (name for name in full if name.endswith("exp_avg")):
        torch.testing.assert_close(accumulated[name], full[name], rtol=1e-3, atol=1e-6)


def test_oversized_sample_is_rejected_before_memory_is_exhausted(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_get_physical_memory", lambda: 100_000)
    assert (
        "too much for this machine" in tiny.fit_model("upsampler", tiny_data, tmp_path, batch_size=1, status=1).stderr
    )


def test_interrupt_saves_a_checkpoint_that_resumes_exactly(tiny_data, tmp_path, monkeypatch):
    cosine_options = ("--set", "schedule=cosine")
    tiny.fit_model("upsampler", tiny_data, tmp_path / "uninterrupted", *cosine_options, steps=5)
    with monkeypatch.context() as patch:
        call_before_step(patch, 1, lambda _: signal.raise_signal(signal.SIGINT))
        assert (
            "saved at step 2"
            in tiny.fit_model("upsampler", tiny_data, tmp_path / "run", *cosine_options, steps=5, status=1).stderr
        )
    tiny.fit_model("upsampler", tiny_data, tmp_path / "run", *cosine_options, steps=5)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "run")


def test_diverged_run_keeps_its_last_finite_checkpoint(tiny_data, tmp_path, monkeypatch):
    call_before_step(
        monkeypatch, 2, lambda train_step: next(train_step.task.network.parameters()).data.fill_(float("nan"))
    )
    result = tiny.fit_model("upsampler", tiny_data, tmp_path, "--checkpoint-minutes", 0, steps=5, status=1)
    assert "no longer finite by step 3" in result.stderr
    assert Run(tmp_path).read_metadata(CHECKPOINT).step == 2
    assert all(value.isfinite().all() for value in load_file(tmp_path / CHECKPOINT).values())


def test_completed_run_restores_missing_weights_without_training(tiny_runs, tiny_data, tmp_path):
    shutil.copytree(tiny_runs[1], tmp_path / "run")
    (tmp_path / "run" / WEIGHTS).unlink()
    tiny.run_cli("fit", "upsampler", "--data", tiny_data, "--out", tmp_path / "run")
    assert_same_weights(tiny_runs[1], tmp_path / "run")


def test_tensorboard_gets_scalars_and_images_and_adversarial_loss_starts_after_one_epoch(tiny_data, tmp_path):
    tiny.fit_model("base", tiny_data, tmp_path, steps=4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/total")] == [1, 2, 3, 4]
    assert [event.step for event in events.Scalars("loss/adversarial")] == [4]  # 6 samples are 3 steps
    assert events.Scalars("val/psnr_t")[0].value == pytest.approx(
        tiny.evaluate_runs(tmp_path, "--data", tiny_data, "--split", "val")["base"]["psnr_t"], abs=1e-3
    )
    assert events.Scalars("loss/l1")[0].value == pytest.approx(10 * events.Scalars("raw/l1")[0].value)
    assert events.Images("val")[0].width > 5 * 32


def test_upsampler_is_fine_tuned_on_a_base_run_at_the_papers_learning_rate(tiny_runs, tiny_data, tmp_path):
    base, upsampler = tiny_runs
    common_options = ("fit", "upsampler", "--data", tiny_data, "--init", upsampler, "--steps", 1, "--batch-size", 2)
    tiny.run_cli(*common_options, "--perceptual", "none", "--out", tmp_path / "tuned", "--base", base)
    tiny.run_cli(*common_options, "--perceptual", "none", "--out", tmp_path / "truth", "--set", "learning_rate=2e-4")
    assert Run(tmp_path / "tuned").read_metadata().settings["learning_rate"] == 2e-4
    before, tuned, target_trained = (
        load_file(directory / WEIGHTS) for directory in (upsampler, tmp_path / "tuned", tmp_path / "truth")
    )
    torch.testing.assert_close(tuned, before, rtol=0, atol=2.01e-4)  # Adam's first step is as long as its rate
    assert any(not torch.equal(tuned[name], target_trained[name]) for name in tuned)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("upsampler", ("--set", "learning_rate=0.1"), "started with learning_rate=0.0004, not 0.1"),
        ("base", (), "holds a run of upsampler"),
        ("upsampler", ("--set", "colour=red"), "colour: this model has no such setting; it has batch_size"),
        ("upsampler", ("--set", "seed=-1"), "seed=-1: Input should be greater than or equal to 0"),
        ("upsampler", ("--set", "seed"), "KEY=VALUE"),
        ("upsampler", ("--devices", 3), "a batch of 2 cannot be divided among 3 devices"),
    ],
)
def test_invalid_or_conflicting_options_leave_the_run_unchanged(model, options, message, tiny_runs, tiny_data):
    before = (tiny_runs[1] / CHECKPOINT).read_bytes()
    assert message in tiny.fit_model(model, tiny_data, tiny_runs[1], *options, steps=9, status=1).stderr
    assert (tiny_runs[1] / CHECKPOINT).read_bytes() == before


def test_a_run_resumes_on_moved_data_but_not_on_other_data(tiny_runs, tiny_data, tmp_path):
    shutil.copytree(tiny_runs[1], tmp_path / "run")
    other = tiny.write_dataset(tmp_path / "other", train=(4,))
    assert "trained on other samples" in tiny.fit_model("upsampler", other, tmp_path / "run", steps=3, status=1).stderr
    tiny.fit_model("upsampler", shutil.copytree(tiny_data, tmp_path / "moved"), tmp_path / "run", steps=3)
    assert Run(tmp_path / "run").read_metadata().step == 3


def test_set_values_are_converted_to_the_type_of_their_setting(tiny_data, tiny_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("2024", "2024-01-31"):  # paths that are also a TOML integer and a TOML date
        shutil.copytree(tiny_runs[1], name)
        assignments = ("--set", f"init={name}", "--set", "crop = none", "--set", "learning-rate=.5e-3")
        tiny.fit_model("upsampler", tiny_data, f"from-{name}", *assignments, steps=1)
        settings = Run(tmp_path / f"from-{name}").read_metadata().settings
        assert (settings["init"], settings["crop"], settings["learning_rate"]) == (str(tmp_path / name), None, 5e-4)


def test_weights_without_a_checkpoint_are_not_overwritten(tiny_runs, tiny_data, tmp_path):
    shutil.copy(tiny_runs[1] / WEIGHTS, tmp_path)
    assert "--init" in tiny.fit_model("upsampler", tiny_data, tmp_path, status=1).stderr
    assert_same_weights(tiny_runs[1], tmp_path)


def test_training_continues_if_compilation_fails(tiny_data, tmp_path, monkeypatch):
    def fail_compilation(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", fail_compilation)
    assert "continues without it" in tiny.fit_model("upsampler", tiny_data, tmp_path, "--compile", steps=1).stderr
    assert Run(tmp_path).read_metadata().step == 1


def test_locked_run_rejects_a_second_process(tiny_data, tmp_path):
    with Run(tmp_path).hold_lock():
        assert "another process" in tiny.fit_model("upsampler", tiny_data, tmp_path, status=1).stderr


def test_wrong_dataset_kind_and_empty_split_are_reported(tmp_path):
    lowlight_url = tiny.write_dataset(tmp_path / "dark", kind="lowlight")
    assert "holds lowlight samples" in tiny.fit_model("base", lowlight_url, tmp_path / "run", status=1).stderr
    empty = tiny.write_dataset(tmp_path / "empty", train=())
    assert "the train split is empty" in tiny.fit_model("base", empty, tmp_path / "run", status=1).stderr


def test_unavailable_perceptual_network_is_reported(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    result = tiny.run_cli("fit", "base", "--data", tiny_data, "--out", tmp_path / "run", *tiny.NARROW_OPTIONS, status=1)
    assert "timm/vgg19.tv_in1k" in result.stderr and "--perceptual vgg16" in result.stderr
    assert not (tmp_path / "run" / WEIGHTS).exists()
    assert "VGG features as its input" in tiny.fit_model("zhang", tiny_data, tmp_path / "run", status=1).stderr
