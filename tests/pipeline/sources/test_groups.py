"""The sources of one scene form one group in one split, which is stable when files are added or changed."""

import itertools
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest

from pipeline.sources.groups.pinned_splits import read_pins
from pipeline.sources.near_duplicates import lsh_index
from pipeline.sources.near_duplicates.signature import compute_signature, decode_signatures
from pipeline.sources.source import Source
from pipeline.sources.splits import get_group_split
from pipeline.storage import serialization
from tests.pipeline.sources.synthetic_images import (
    build_catalogue_by_path,
    catalogue_files_by_name,
    create_ingest_result,
    create_scene,
    write_image,
)

EQUAL_SPLITS = "splits.sources=1,1,1"  # makes it likely that a random reassignment changes the split


def get_splits(sources):
    return {path: source.split for path, source in sources.items()}


def find_group_name(split):
    """Return a group name that hashes to `split`."""
    return next(name for name in map(str, itertools.count()) if get_group_split(name) == split)


def test_grouping_is_invariant_to_size_format_exposure_white_point_and_rotation(tmp_path):
    for seed in range(3):
        photo, panorama = create_scene(seed), create_scene(10 + seed, 256, 512)
        write_image(tmp_path / f"photo{seed} raw.dng", photo)
        write_image(tmp_path / f"photo{seed} turned.dng", np.rot90(photo, seed + 1) * np.float32([0.4, 0.25, 0.15]))
        write_image(tmp_path / f"photo{seed} large.exr", 40 * create_scene(seed, 256, 384))
        write_image(tmp_path / f"photo{seed} finished.jpg", photo[2:-2, 2:-2])
        write_image(tmp_path / f"sphere{seed} large.exr", panorama)
        write_image(tmp_path / f"sphere{seed} small.exr", cv2.resize(np.roll(panorama, 133 * seed, 1), (256, 128)))
    sources = catalogue_files_by_name(f"indoor={tmp_path}", "sources.pictures=true")
    assert all(source.status == "used" for source in sources.values())
    assert len({(name.split()[0], source.group, source.split) for name, source in sources.items()}) == 6
    assert len({source.group for source in sources.values()}) == 6


def test_split_of_a_signature_on_a_boundary_does_not_depend_on_the_other_signatures():
    signatures = [compute_signature(create_scene(seed)[..., 1], is_panorama=False) for seed in range(20)]
    for index, signature in enumerate(signatures):
        position = float(lsh_index._compute_hash_positions(decode_signatures([signature]))[0])
        for offset, expected_split in ((1e-9, "train"), (-1e-9, "test")):
            fractions = (position + offset, 0, 1 - position - offset)
            assert lsh_index.compute_signature_splits(signatures, fractions)[index] == expected_split


def test_near_duplicates_are_found_across_lsh_blocks():
    ingest_results = [create_ingest_result(f"{seed}", create_scene(seed, 48, 64)) for seed in range(600)]
    ingest_results += [
        create_ingest_result(f"{seed} copy", np.rot90(create_scene(seed, 96, 128)) ** 0.7) for seed in range(0, 600, 10)
    ]
    ingest_results += [
        create_ingest_result(f"5 copy {index}", create_scene(5, 48, 64)[index % 2 :] * index) for index in range(1, 40)
    ]
    sources = build_catalogue_by_path(ingest_results)
    assert all(source.group == sources[path.split()[0]].group for path, source in sources.items())
    assert len({source.group for source in sources.values()}) == 600
    counts = Counter(sources[f"{seed}"].split for seed in range(600))
    assert [counts[split] / 600 for split in ("train", "val", "test")] == pytest.approx([0.8, 0.05, 0.15], abs=0.04)


def test_low_complexity_scenes_are_not_grouped():
    y, x = np.mgrid[-1:1:128j, -1.5:1.5:192j].astype(np.float32)[..., None]
    vignette = 1 / (1 + 0.2 * (x**2 + y**2)) ** 2
    ingest_results = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        noise = 1 + 0.02 * rng.standard_normal((128, 192, 3), np.float32)
        moon = (x - rng.uniform(-0.1, 0.1)) ** 2 + y**2 < rng.uniform(0.003, 0.03)
        ingest_results += [
            create_ingest_result(f"fog {seed}", (1 + 0.3 * create_scene(seed)) * vignette * noise),
            create_ingest_result(f"sky {seed}", np.where(y < 0.7, 2 - y, create_scene(100 + seed)) * vignette * noise),
            create_ingest_result(f"night {seed}", (0.002 + 0.002 * create_scene(200 + seed) + moon) * noise),
            create_ingest_result(f"flat {seed}", np.full((128, 192, 3), 0.1 + seed, np.float32)),
        ]
    assert len({source.group for source in build_catalogue_by_path(ingest_results).values()}) == len(ingest_results)


def test_zoomed_shot_minutes_later_joins_the_group():
    wide = create_scene(0, 256, 384)
    views = {"wide": wide, "close": wide[90:250, 20:260], "other": create_scene(1)}
    ingest_results = [
        create_ingest_result(name, rgb, camera="x", taken_at=150 * index)
        for index, (name, rgb) in enumerate(views.items())
    ]
    sources = build_catalogue_by_path(ingest_results)
    assert sources["wide"].group == sources["close"].group != sources["other"].group


def test_real_scene_at_two_zoom_levels_is_one_group(test_data):
    sources = catalogue_files_by_name(f"indoor={test_data}/corpus/more_raw")
    assert sources["canon_g2_0304.CRW"].group == sources["canon_g2_0313.CRW"].group
    assert sources["canon_g2_0304.CRW"].group != sources["canon_s40_0117.CRW"].group


def test_rewriting_tags_and_renaming_preserve_splits(tmp_path):
    for seed in range(8):
        data = write_image(
            tmp_path / "before" / f"{seed}.dng", create_scene(seed), taken_at=1e9 + 3600 * seed
        ).read_bytes()
        (tmp_path / "after").mkdir(exist_ok=True)
        (tmp_path / "after" / f"new {seed}.dng").write_bytes(data.replace(b"2001:09:09", b"2002:01:01"))
    before, after = (catalogue_files_by_name(f"indoor={tmp_path / name}", EQUAL_SPLITS) for name in ("before", "after"))
    assert all(after[f"new {name}"].sha256 != source.sha256 for name, source in before.items())
    assert get_splits(after) == {f"new {name}": split for name, split in get_splits(before).items()}


@pytest.mark.parametrize("delay", [0.2, 3])
def test_adding_burst_frames_paired_jpegs_and_exports_preserves_splits(delay):
    old_files = [
        create_ingest_result(f"m{index}.dng", create_scene(index), camera="x", taken_at=3600 * index)
        for index in range(12)
    ]
    new_files = []
    for index in range(12):
        new_files += [
            create_ingest_result(f"a{index}.dng", create_scene(100 + index), camera="x", taken_at=3600 * index + delay),
            create_ingest_result(
                f"a{index}.jpg", create_scene(100 + index), camera="x", taken_at=3600 * index, approximate=True
            ),
            create_ingest_result(f"m{index}.jpg", create_scene(index)[40:, 70:], approximate=True),
            create_ingest_result(f"export{index}.exr", create_scene(index)[2:, 3:]),
        ]
    before, after = (
        build_catalogue_by_path(old_files, EQUAL_SPLITS),
        build_catalogue_by_path(old_files + new_files, EQUAL_SPLITS, "sources.pictures=true"),
    )
    assert len(set(get_splits(before).values())) == 3
    assert get_splits(before).items() <= get_splits(after).items()
    assert len({source.group for source in after.values()}) == 12


def test_split_conflict_assigns_the_group_to_train_and_is_recorded():
    sources = build_catalogue_by_path(
        [
            create_ingest_result("a", create_scene(0), find_group_name("val")),
            create_ingest_result("b", 2 * create_scene(0), find_group_name("test")),
        ]
    )
    assert get_splits(sources) == {"a": "train", "b": "train"}
    assert sources["a"].joins == "b (test) and a (val)"


def create_format_1_pins(sources, directory):
    """Return the pins of a `sources.parquet` that has only the columns of format 1."""
    table = serialization.to_table(Source, sources).drop_columns(
        ["signature", "approximate", "joins", "model_labelled"]
    )
    serialization.write_table(str(directory / "sources.parquet"), table)
    return serialization.from_table(Source, serialization.from_parquet(read_pins(str(directory / "sources.parquet"))))


def test_format_1_pins_apply_after_tags_and_names_change(tmp_path):
    previous_sources = build_catalogue_by_path(
        [
            create_ingest_result(f"{index}", create_scene(index), mean_y=1 + index, camera="x", taken_at=3600 * index)
            for index in range(4)
        ]
    )
    pins = create_format_1_pins([replace(source, split="val") for source in previous_sources.values()], tmp_path)
    current_files = [
        create_ingest_result("0", create_scene(0)),
        create_ingest_result("the same pixels", create_scene(1), mean_y=2),
        create_ingest_result("the same moment", create_scene(2), camera="x", taken_at=7200),
        replace(
            create_ingest_result("3", create_scene(3), mean_y=4.01),
            sha256="the same path, decoded a little differently",
        ),
        create_ingest_result("a copy of 3", create_scene(3, 64, 96)),
        create_ingest_result("unrelated", create_scene(4)),
    ]
    split_by_path = get_splits(build_catalogue_by_path(current_files, "splits.sources=1,0,0", pins=pins))
    assert split_by_path == {
        file.file.path: "train" if file.file.path == "unrelated" else "val" for file in current_files
    }


def test_file_linking_two_pinned_splits_is_skipped_with_a_reason(tmp_path):
    old_files = [
        create_ingest_result("a", create_scene(0), find_group_name("train"), taken_at=0),
        create_ingest_result("b", create_scene(1), find_group_name("test"), taken_at=16),
    ]
    current_files = [*old_files, create_ingest_result("bridge", create_scene(2), taken_at=8)]
    sources = build_catalogue_by_path(current_files, pins=list(build_catalogue_by_path(old_files).values()))
    assert get_splits(sources) == {"a": "train", "b": None, "bridge": None}
    assert "b (test) and a (train)" in sources["bridge"].reason
    assert build_catalogue_by_path(current_files, pins=list(sources.values())) == sources
