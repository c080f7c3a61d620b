"""The cache and existing datasets after a change of the decoders or of the installed libraries."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

import glasswork
from pipeline.config.versions import PREVIOUS_INGEST, VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.dataset.combining import compute_dataset_id
from pipeline.shards.manifest import Dataset
from pipeline.sources import cache_loader, decoding
from tests.colorproc.test_picture import GRADIENT, encode_with_pillow
from tests.pipeline.golden.figures import PHOTOS
from tests.pipeline.sources.synthetic_images import create_scene, write_image
from tests.pipeline.sources.test_cache import read_crops, run_ingest


@pytest.fixture(autouse=True)
def decode_in_process(monkeypatch):
    monkeypatch.setattr(
        cache_loader.DECODER_POOL, "run_function", lambda timeout, function, *arguments: function(*arguments)
    )


@pytest.fixture
def photo_directory(tmp_path):
    return write_image(tmp_path / "indoor" / "a.dng", create_scene(0)).parent


def test_skip_for_a_missing_package_is_not_cached(photo_directory, monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (photo_directory / "b.tif").write_bytes(encode_with_pillow(GRADIENT, "HEIF"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        job, (_, source) = run_ingest(photo_directory)
    assert "pip install pillow-heif" in source.reason
    assert run_ingest(photo_directory, "again", job.spec.cache_directory)[1][1].width == GRADIENT.shape[1]


def test_skip_is_cached_until_a_library_version_changes(photo_directory, monkeypatch):
    write_image(photo_directory / "b.dng", create_scene(1))
    unsupported_data, decode = (photo_directory / "b.dng").read_bytes(), decoding.decode
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", lambda data, name: decode(b"" if data == unsupported_data else data, name))
        cache = run_ingest(photo_directory)[0].spec.cache_directory
    assert run_ingest(photo_directory, "same versions", cache)[1][1].status == "skipped"
    monkeypatch.setattr(cache_loader, "_get_library_versions", lambda: "rawpy==99")
    assert run_ingest(photo_directory, "new versions", cache)[1][1].status == "used"


@pytest.mark.parametrize("change", [{"decoding_revision": 1}, {"approximate": True}, {"is_panorama": True}])
def test_changed_decoding_renders_from_the_previous_cache_or_raises(change, photo_directory, tmp_path, monkeypatch):
    job, sources = run_ingest(photo_directory)
    expected = read_crops(job, sources)
    cache = tmp_path / "previous cache"
    shutil.copytree(f"{job.spec.cache_directory}/{VERSIONS.ingest}", cache / PREVIOUS_INGEST)
    shutil.rmtree(job.spec.cache_directory)
    develop = decoding.develop

    def develop_upside_down(data, name, **options):
        photo = develop(data, name, **options)
        return replace(photo, xyz=photo.xyz[::-1, ::-1].copy(), **change)

    monkeypatch.setattr(decoding, "develop", develop_upside_down)
    run_ingest(photo_directory, "new dataset", str(cache))
    job = job.replace_spec(cache_directory=str(cache))
    assert (read_crops(job, sources) == expected).all()
    shutil.rmtree(cache / PREVIOUS_INGEST)
    with pytest.raises(GlassworkError, match=f"decodes differently.*expected {next(iter(change))}"):
        read_crops(job, sources)


def test_complete_dataset_of_the_previous_ingest_version_can_grow(tmp_path):
    settings = {"kind": "lowlight", "sizes": 32, "lowlight.max_noise": 1, "lowlight.min_detail": 0}
    glasswork.generate(PHOTOS, tmp_path, settings=settings | {"samples": 2}, workers=1)
    manifest_path = tmp_path / "dataset.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["provenance"]["code"]["ingest"] = PREVIOUS_INGEST
    manifest_path.write_text(json.dumps(manifest))
    dataset_id = compute_dataset_id(Dataset.open(str(tmp_path)))
    dataset = glasswork.generate(PHOTOS, tmp_path, settings=settings | {"samples": 4}, workers=1)
    assert sum(shard.samples for shard in dataset.all_shards) == 4
    assert compute_dataset_id(dataset) == dataset_id
