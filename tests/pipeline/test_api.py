"""Tests of the public API in `glasswork`."""

import doctest
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import glasswork
from pipeline.cli.export import PngExport
from pipeline.shards.schema import Window
from pipeline.shards.tar import read_shard
from tests import oracles

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_script(directory, source, file_name="script.py"):
    (directory / file_name).write_text(source)
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    return subprocess.run([sys.executable, file_name], cwd=directory, env=environment, capture_output=True, text=True)


def read_stored_samples(dataset, split="train", size=256):
    return [sample for shard in dataset.shards(split, size) for sample in read_shard(dataset, shard)]


def assert_samples_equal(data, samples):
    assert [item["key"] for item in data] == [sample.key for sample in samples]
    for item, sample in zip(data, samples, strict=True):
        assert item.keys() == {"key", *sample.layers}
        for name, layer in sample.layers.items():
            assert item[name].dtype == np.float32
            np.testing.assert_array_equal(item[name], layer)


def test_readme_example_runs_next_to_a_users_train_module(corpus, tmp_path):
    (tmp_path / "photos").symlink_to(corpus)
    (tmp_path / "train.py").write_text("raise SystemExit('imported the wrong train')")
    example = re.search(r"```python\n(import glasswork.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL)[
        1
    ]
    result = run_script(tmp_path, example + "\nprint(tuple(batch['m'].shape[1:]), sample['m'].dtype)")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("(3, 256, 256) float32\n")


def test_docstring_examples_run(corpus, tmp_path, monkeypatch):
    (tmp_path / "photos").symlink_to(corpus)
    monkeypatch.chdir(tmp_path)
    for function in (glasswork.generate, glasswork.load, glasswork.simulate):
        (example,) = doctest.DocTestFinder().find(function, globs={})
        result = doctest.DocTestRunner().run(example)
        assert result.attempted and not result.failed


def test_slow_modules_are_imported_lazily(dataset, tmp_path):
    check = "print(*sorted(set(sys.modules) & {'numpy', 'numba', 'apache_beam', 'torch', 'train'}))\n"
    steps = [
        "import sys, glasswork",
        f"glasswork.load({dataset.url!r})[0]",
        "glasswork.generate, glasswork.simulate, glasswork.evaluate",
    ]
    assert run_script(tmp_path, "".join(f"{step}\n{check}" for step in steps)).stdout == "\nnumpy\nnumba numpy\n"


@pytest.mark.skipif(sys.platform != "linux", reason="configures glibc's allocator")
def test_reading_samples_in_a_new_process_reuses_freed_memory(dataset, tmp_path):
    source = f"""import glasswork, resource
data = glasswork.load({dataset.url!r})
for _ in range(3):
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([data[index] for index in range(8)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count)"""
    assert int(run_script(tmp_path, source).stdout) < 600  # the batch has 6,144 pages


@pytest.mark.parametrize("name", ["pipeline.py", "script.py"])
def test_shadowing_pipeline_module_is_reported(tmp_path, name):
    (tmp_path / "pipeline.py").write_text("")
    assert (
        "pipeline.py shadows Glasswork's own package `pipeline`"
        in run_script(tmp_path, "import glasswork", name).stderr
    )


def test_load_returns_the_stored_pixels(dataset):
    data = glasswork.load(dataset.url)
    assert_samples_equal(pickle.loads(pickle.dumps(data)), read_stored_samples(dataset))
    assert data[-1]["key"] == data[len(data) - 1]["key"]


@pytest.mark.parametrize("codec", ["npy", "compact"])
def test_rendered_samples_equal_stored_samples(corpus, cache, tmp_path, codec):
    options = {"candidates": 60, "sizes": 64, "codec": codec, "cache": cache, "workers": 1}
    shards = glasswork.generate(corpus, tmp_path / "shards", **options)
    recipes = glasswork.generate(corpus, tmp_path / "recipes", samples=0, **options)
    data = glasswork.load(recipes.url, size=64)
    data[0]  # the state that a read creates must not prevent pickling
    assert_samples_equal(pickle.loads(pickle.dumps(data)), read_stored_samples(shards, size=64))


def test_unstored_size_has_the_keys_of_the_stored_size(dataset):
    data = glasswork.load(dataset.url, "train", 32)
    assert [item["key"] for item in data] == [sample.key for sample in read_stored_samples(dataset)]
    assert data[0]["m"].shape == (32, 32, 3)


def test_crops_and_flips_apply_equally_to_all_layers(dataset):
    full_sample = glasswork.load(dataset.url)[0]
    data = glasswork.load(dataset.url, channels_first=True, crop=255, flip=True, seed=1)
    choices = [(top, left, step) for top in (0, 1) for left in (0, 1) for step in (1, -1)]
    observed_choices = set()
    for epoch in range(40):
        data.set_epoch(epoch)
        item = data[0]
        for top, left, step in choices:
            expected_layers = {name: full_sample[name][top:, left:][:255, :255][:, ::step] for name in "mtr"}
            expected_layers["c"] = full_sample["c"][:, ::step]
            if all(
                np.array_equal(item[name], expected.transpose(2, 0, 1)) for name, expected in expected_layers.items()
            ):
                observed_choices.add((top, left, step))
        np.testing.assert_equal(item, data[0])
    assert observed_choices == set(choices)


def test_flips_do_not_depend_on_the_channel_order(dataset):
    first, last = (
        glasswork.load(dataset.url, channels_first=value, crop=99, flip=True, seed=1) for value in (True, False)
    )
    for index in range(8):
        np.testing.assert_array_equal(first[index]["m"].transpose(1, 2, 0), last[index]["m"])


@pytest.mark.parametrize("glass", [{}, {"depth_ft": (1, 3), "ghost_share": 1, "distance_mm": (200, 400)}])
def test_partial_render_equals_a_crop_of_the_full_render(corpus, cache, tmp_path, glass):
    options = {"candidates": 150, "samples": 0, "max_enlargement": 32, "cache": cache, "workers": 1}
    glasswork.generate(corpus, tmp_path, glass=glass, balance={"even": False}, **options)
    samples = glasswork.load(tmp_path, size=384).mix.parts[0].reader
    assert len(samples) > 8
    for index in range(len(samples)):
        crop = Window(top=(0, 150, 320)[index % 3], left=40, height=64, width=96)
        cropped = samples.read_sample(index, crop)  # read first, or reused memory could hide unrendered rows
        np.testing.assert_equal(cropped.layers, crop.crop_layers(samples.read_sample(index).layers, samples.schema))


def test_batches_cover_all_samples_and_give_each_worker_a_contiguous_slice(dataset):
    data = glasswork.load(dataset.url)
    order = data.shuffle_indices().tolist()
    first, second = (list(data.batches(2, workers=2, rank=rank, ranks=2)) for rank in (0, 1))
    assert len(first) == len(second) and {index for batch in first + second for index in batch} == set(order)
    assert [index for batch in first[::2] + first[1::2] for index in batch] == order[: -(-len(order) // 2)]
    data.set_epoch(1)
    assert list(data.batches(2, workers=2, ranks=2)) != first


def test_camera_look_is_seeded_by_the_key_and_matches_export(dataset, tmp_path):
    PngExport.from_options(dataset, str(tmp_path), "train", look="camera").write_files()
    for plain, photo in zip(glasswork.load(dataset.url), glasswork.load(dataset.url, look="camera"), strict=True):
        assert photo["m"].dtype == np.float32 and abs(photo["m"] - oracles.encode_srgb(plain["m"])).mean() > 0.005
        for name, directory in (("m", "blended"), ("t", "transmission_layer")):
            written = cv2.imread(str(tmp_path / directory / f"{photo['key']}.png"))[..., ::-1]
            np.testing.assert_array_equal(written, np.rint(255 * photo[name]))
    with pytest.raises(glasswork.GlassworkError, match="or look"):
        PngExport.from_options(dataset, str(tmp_path), "train").write_files()


def test_distributed_sampler_covers_all_samples(dataset):
    from torch.utils.data import DataLoader, DistributedSampler

    data = glasswork.load(dataset.url)
    loaders = (DataLoader(data, 4, sampler=DistributedSampler(data, 2, rank)) for rank in (0, 1))
    assert {key for loader in loaders for batch in loader for key in batch["key"]} == {item["key"] for item in data}


def test_combined_datasets_have_unique_keys(dataset, corpus, cache, tmp_path):
    settings = glasswork.Settings(glass={"ghost_share": 0}, candidates=600, samples=24, sizes=[256])
    other = glasswork.generate(corpus, tmp_path / "other", settings=settings, cache=cache, workers=1)
    keys = [item["key"] for item in glasswork.load([dataset.url, other.url])]
    assert len(set(keys)) == dataset.count("train") + other.count("train")
    with pytest.raises(glasswork.GlassworkError, match="share their samples"):
        glasswork.load([other.url, shutil.copytree(other.url, tmp_path / "copy")])


@pytest.mark.parametrize(
    ("options", "message"), [({"split": "dev"}, "no such split"), ({"size": 3}, "from 16"), ({"crop": 300}, "crop=300")]
)
def test_load_reports_an_invalid_argument(dataset, options, message):
    with pytest.raises(glasswork.GlassworkError, match=message):
        glasswork.load(dataset.url, **options)


def test_simulate_returns_an_additive_mixture_and_its_ssim_statistics():
    transmission_source, reflection_source = np.random.default_rng(0).random((2, 16, 16, 3)).repeat(16, 1).repeat(16, 2)
    sample = glasswork.simulate(transmission_source, 2 * reflection_source, seed=3)
    np.testing.assert_allclose(sample["m"], np.minimum(sample["t"] + sample["r"], 1), atol=1e-3)
    statistics = oracles.compute_ssim_statistics(sample["m"], sample["t"])
    assert (sample["ssim_mean"], sample["ssim_std"]) == pytest.approx(statistics, abs=5e-5)
    np.testing.assert_equal(sample, glasswork.simulate(transmission_source, 2 * reflection_source, seed=3))
    assert not np.array_equal(sample["r"], glasswork.simulate(transmission_source, 2 * reflection_source, seed=4)["r"])
    assert not glasswork.simulate(transmission_source, 1000 * reflection_source)["kept"]


def test_simulate_preserves_the_shape_and_mirrors_only_the_reflection():
    ramp = np.linspace(0.1, 1, 300)[None, :, None] * np.ones((200, 1, 3))
    sample = glasswork.simulate(ramp, ramp[::2, ::2], settings=glasswork.Settings(glass={"azimuth_deg": (0, 0)}))
    assert sample["m"].shape == sample["t"].shape == sample["r"].shape == ramp.shape
    assert sample["t"][:, :50].mean() < sample["t"][:, -50:].mean()
    assert sample["r"][:, :50].mean() > sample["r"][:, -50:].mean()


@pytest.mark.parametrize(
    ("invalid_array", "message"),
    [(np.ones((3, 32, 32)), "HxWx3"), (np.ones((32, 32, 3), np.int32), "int32"), (np.full((32, 32, 3), np.nan), "NaN")],
)
def test_simulate_reports_an_invalid_array(invalid_array, message):
    with pytest.raises(glasswork.GlassworkError, match=f"facing: .*{message}"):
        glasswork.simulate(np.ones((32, 32, 3)), invalid_array)
