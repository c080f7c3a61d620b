"""`glasswork download`, against a loopback server. The real services are never contacted."""

import csv
import io
import json
import shlex
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from pipeline import storage
from pipeline.core.errors import GlassworkError, UnavailableError
from pipeline.shards.manifest import Dataset
from pipeline.sources.attribution import escape_cell, unescape_cell
from pipeline.sources.catalogue import read_catalogue
from pipeline.sources.download import client
from pipeline.sources.listing.discover import list_sources
from pipeline.storage.locks import hold_file_lock
from tests import loopback
from tests.pipeline.commands import run_glasswork
from tests.pipeline.corpus import BUNDLED_PHOTOS, load_bundled_photo
from tests.pipeline.download_server import METADATA_PATH, run_mirror_server
from tests.pipeline.report.reading import parse_markdown, parse_table_rows


def encode_jpeg(pixels, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **options)
    return stream.getvalue()


PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
JPEG = encode_jpeg(PIXELS)
HDR = cv2.imencode(".hdr", PIXELS.astype(np.float32))[1].tobytes()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """The mirror that every download in this module uses. Retries do not wait."""
    monkeypatch.setattr(client, "RETRY", client.RETRY.new(backoff_factor=0))
    with run_mirror_server() as mirror_server:
        monkeypatch.setenv("GLASSWORK_DOWNLOAD_MIRROR", mirror_server.url)
        yield mirror_server


def run_download(service, directory, count, *options):
    return run_glasswork("download", service, "--out", directory, "--count", count, *options)


def read_rows(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def list_names(directory, pattern="*.jpg"):
    return sorted(path.name for path in directory.rglob(pattern))


def test_printed_command_generates_dataset_whose_card_credits_every_source(server, corpus, tmp_path):
    for index, name in enumerate(("room_panorama_1.hdr", "room_panorama_3.hdr")):
        server.add_panorama(
            ("attic", "plaza")[index], ("indoor", "outdoor")[index], (corpus / "indoor" / name).read_bytes()
        )
    author = "=1+1 | <b>[x](y)</b> *z*"
    for name in BUNDLED_PHOTOS[:3]:
        server.add_photo(
            encode_jpeg(np.uint8(255 * load_bundled_photo(name, 150, 240).clip(0, 1) ** 0.45)), Author=author
        )
    photos = tmp_path / "my photos"
    output = run_download("polyhaven", photos, 2)
    assert "Powered by Poly Haven" in output and "--pictures" not in output
    _, *arguments = shlex.split(run_download("open-images", photos, 3).splitlines()[-1])
    run_glasswork(*arguments, "--workers", 1, "--set", "splits.sources=1,0,0", "--set", "size_limits.256=3")

    dataset = Dataset.open(f"{photos}-dataset")
    sources = {source.path: source for source in read_catalogue(dataset.url)}
    assert dataset.count() == 3 and [source.status for source in sources.values()] == ["used"] * 5
    assert sources["my photos/polyhaven/plaza.hdr"].scene == "outdoor"
    rows = parse_table_rows(parse_markdown(dataset.get_url("README.md")))
    assert rows["Powered by Poly Haven (https://polyhaven.com)"][1] == "2"
    assert rows["my photos/polyhaven/attic.hdr"][1] == "Zoë Example, Sam Sample"
    assert rows["my photos/open-images/0000000000000001.jpg"] == [
        'A "photo"',
        author,
        "CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/)",
        "https://photos.example/0000000000000001",
    ]
    credits = read_rows(dataset.get_url("source-credits.csv"))
    assert [row["source"] for row in credits] == list(sources) and credits[0]["author"] == f"'{author}"

    shutil.rmtree(photos)
    run_glasswork("render", dataset.url, "--out", tmp_path / "copy", "--samples", 1, "--sizes", 16, "--workers", 1)
    assert read_rows(tmp_path / "copy" / "source-credits.csv") == credits


def test_panoramas_alternate_scenes_and_share_a_group_by_location(server, tmp_path):
    server.add_panorama("studio_02", "indoor", HDR)
    server.add_panorama("studio_01", "indoor", HDR, attributes=None)
    server.add_panorama("quay_noon", "outdoor", HDR, coords=[45.4301, 12.3502])
    server.add_panorama("pier_dusk", "outdoor", HDR, coords=[45.4302, 12.3501], categories=[])
    server.add_panorama("field", "outdoor", HDR, coords=[None, None])
    server.add_panorama("field_sky", "outdoor", HDR, category="Pure Skies/Clear")
    output = run_download("polyhaven", tmp_path, 9)
    rows = read_rows(tmp_path / "polyhaven" / "sources.csv")
    assert [row["scene"] for row in rows] == ["indoor", "outdoor", "indoor", "outdoor", "outdoor"]
    assert {row["path"]: row["group"].removeprefix("polyhaven/") for row in rows} == {
        "studio_01.hdr": "studio_02",
        "studio_02.hdr": "studio_02",
        "quay_noon.hdr": "quay_noon",
        "pier_dusk.hdr": "quay_noon",
        "field.hdr": "field",
    }
    assert f"Downloading 5 file(s), {5 * len(HDR) / 1000:.1f} kB in total" in output and "download: 5 of 5" in output
    assert "4 of the requested files were not downloaded" in output
    assert all(headers["User-Agent"].startswith("Glasswork/") for _, headers, _ in server.requests)


def test_only_upright_cc_by_photos_with_an_author_are_stored(server, tmp_path):
    for cells in (
        *({"Rotation": rotation} for rotation in ("90.0", "180.0", "270", "", "nan")),
        *({"License": licence} for licence in ("https://creativecommons.org/licenses/by-nc/2.0/", "")),
        {"Author": " "},
    ):
        server.add_photo(JPEG, **cells)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    truncated_files = (JPEG[:-200], JPEG[:-600] + JPEG[-2:])  # the second has its end marker
    for content in (None, b"<html>Sign in</html>", *truncated_files, encode_jpeg(PIXELS, exif=exif)):
        server.add_photo(content)
    malformed_exif_jpeg = encode_jpeg(PIXELS, dpi=(72, 72), exif=b"Exif\0\0malformed")
    expected_names = [server.add_photo(malformed_exif_jpeg), server.add_photo(JPEG, Rotation="0", Title="two\nlines")]
    server.add_photo(JPEG)
    run_download("open-images", tmp_path, 2)
    assert list_names(tmp_path) == [row["path"] for row in read_rows(tmp_path / "open-images" / "sources.csv")]
    assert list_names(tmp_path) == expected_names


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_metadata_is_read_only_as_far_as_the_count_needs(server, tmp_path, supports_ranges):
    server.supports_ranges = supports_ranges
    names = [server.add_photo(JPEG, Title="ü" * 20_000 if index else "") for index in range(30)]
    run_download("open-images", tmp_path, 1)
    assert server.list_requested_paths(".csv") == [METADATA_PATH]
    run_download("open-images", tmp_path, 6)
    assert len(server.list_requested_paths(".csv")) == 1 + 4 and list_names(tmp_path) == names[:6]
    assert all(set(row["title"]) <= {"ü"} for row in read_rows(tmp_path / "open-images" / "sources.csv"))


def test_server_ids_never_become_paths_outside_the_directory(server, tmp_path):
    for asset_id in ("../../up", str(tmp_path / "absolute"), "a/b", "a\\b", ".hidden", "=1", "a\nb", "x" * 300):
        server.add_panorama(asset_id, "indoor", HDR, coords=[1, 1])
        server.add_photo(JPEG, ImageID=asset_id)
    server.add_panorama("valid", "indoor", HDR, coords=[1, 1])
    name = server.add_photo(JPEG)
    for service in ("polyhaven", "open-images"):
        run_download(service, tmp_path / "out", 9)
    assert (list_names(tmp_path, "*.hdr"), list_names(tmp_path)) == (["valid.hdr"], [name])
    assert [file.problem for file in list_sources([str(tmp_path)], pictures=True).files] == [None, None]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text(st.sampled_from("a =+-@'\t\r\n\0\ud800é"), max_size=8))
def test_escaped_cell_is_one_line_of_text_that_round_trips(text):
    cell = escape_cell(text)
    assert cell.isprintable() and not cell.startswith(tuple("=+-@ "))
    assert unescape_cell(cell).replace(" ", "") == "".join(filter(str.isprintable, text)).replace(" ", "")


TRANSIENT_FAULTS = {
    "unavailable": lambda status, headers, body: (503, {}, b""),
    "disconnected": lambda status, headers, body: (status, headers | {"Content-Length": len(body)}, body[:-9]),
    "short": lambda status, headers, body: (status, headers, body[:-9]),
    "corrupt": lambda status, headers, body: (status, headers, body[:-9] + bytes(9)),
}


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS.values(), ids=TRANSIENT_FAULTS)
def test_failed_transfer_is_retried_and_never_stored(server, tmp_path, fault):
    server.faults[server.add_panorama("attic", "indoor", HDR)] = [fault] * 7
    server.faults[f"/train/{server.add_photo(JPEG)}"] = [fault] * 7
    for service, pattern, content in (("polyhaven", "*.hdr", HDR), ("open-images", "*.jpg", JPEG)):
        with pytest.raises(UnavailableError, match="1 of the requested files were not downloaded"):
            run_download(service, tmp_path, 1)
        assert not list_names(tmp_path, pattern) and not read_rows(tmp_path / service / "sources.csv")
        run_download(service, tmp_path, 1)
        assert [path.read_bytes() for path in tmp_path.rglob(pattern)] == [content]


def test_retries_back_off_and_obey_retry_after(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(client, "RETRY", client.RETRY.new(backoff_factor=1))
    monkeypatch.setattr(time, "sleep", delays.append)
    server.faults[METADATA_PATH] = [lambda *_: (429, {"Retry-After": 7}, b"")]
    server.faults[f"/train/{server.add_photo(JPEG)}"] = [TRANSIENT_FAULTS["disconnected"]] * 3
    run_download("open-images", tmp_path, 1)
    assert delays == [7, 2, 4]


def test_at_most_four_requests_are_concurrent(server, tmp_path):
    server.delay_seconds = 0.05
    for _ in range(12):
        server.add_photo(JPEG)
    run_download("open-images", tmp_path, 12)
    assert 1 < server.max_active_count <= 4


def test_outage_stops_the_run_but_earlier_failures_do_not(server, tmp_path):
    for content in [None, JPEG] * 10 + [None] * 100:
        server.add_photo(content)
    run_download("open-images", tmp_path, 9)
    run_download("open-images", tmp_path, 10)
    assert len(list_names(tmp_path)) == 10
    server.requests.clear()
    with pytest.raises(UnavailableError, match="8 consecutive file requests failed"):
        run_download("open-images", tmp_path, 11)
    assert len(server.list_requested_paths(".jpg")) == 10 + 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_larger_count_adds_files_and_keeps_the_users_edits(server, tmp_path, encoding):
    names = [server.add_photo(JPEG) for _ in range(7)]
    directory = tmp_path / "open-images"
    run_download("open-images", tmp_path, 4)
    for name in names[:2]:  # the first loses its row too
        (directory / name).unlink()
    for name in (names[2], names[4]):
        (directory / name).write_bytes(b"the user's file")
    edited_text = "Note;Path;License;Author;Credit;Scene\r\n" + "\r\n".join(
        f"schön;./{name};CC BY;Jo;;indoor" for name in names[1:4]
    )
    (directory / "sources.csv").write_bytes(edited_text.encode(encoding))
    server.requests.clear()
    output = run_download("open-images", tmp_path, 6)

    assert (directory / "sources.csv").read_bytes().decode("utf-8-sig").startswith(edited_text)
    rows = read_rows(directory / "sources.csv", ";")
    assert [(row["Path"], row["Author"]) for row in rows[3:]] == [(names[i], f"Autor {i}, Köln") for i in (5, 6)]
    assert [name for name in list_names(tmp_path) if (directory / name).read_bytes() != JPEG] == [names[2], names[4]]
    assert sorted(server.list_requested_paths(".jpg")) == [f"/train/{names[i]}" for i in (1, 4, 5, 6)]
    assert "was not overwritten" in output and "1 file(s) changed size" in output
    server.requests.clear()
    assert "of which 0 are new" in run_download("open-images", tmp_path, 2) and not server.requests


def test_deleted_manifest_is_written_again(server, tmp_path):
    server.add_photo(JPEG)
    run_download("open-images", tmp_path, 1)
    manifest = tmp_path / "open-images" / "sources.csv"
    content = manifest.read_bytes()
    manifest.unlink()
    run_download("open-images", tmp_path, 1)
    assert manifest.read_bytes() == content


def test_every_interrupted_state_has_only_complete_credited_files_and_resumes(server, tmp_path, monkeypatch):
    names = [server.add_photo(JPEG) for _ in range(2)]
    snapshots = []
    with monkeypatch.context() as patch:  # every write ends with fsync
        patch.setattr(
            "os.fsync", lambda _: snapshots.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(snapshots))))
        )
        run_download("open-images", tmp_path / "out", 2)
    assert len(snapshots) > 2 * len(names)
    for snapshot in snapshots:
        directory = snapshot / "open-images"
        for path in directory.glob("*.jpg"):
            assert path.read_bytes() == JPEG and path.name in (directory / "sources.csv").read_text("utf-8")
        run_download("open-images", snapshot, 2)
        assert list_names(snapshot, "*") == list_names(tmp_path / "out", "*")
        assert read_rows(directory / "sources.csv") == read_rows(tmp_path / "out" / "open-images" / "sources.csv")


def test_invalid_input_is_reported_with_its_cause(server, tmp_path, monkeypatch):
    def assert_error(message, service="polyhaven", directory=tmp_path, options=()):
        with pytest.raises(GlassworkError, match=message):
            run_download(service, directory, 1, *options)

    server.add_panorama("attic", "indoor", HDR)
    assert_error("expected a local directory", directory="gs://bkt/photos")
    assert_error("starts with http", options=["--mirror", "mirror"])
    assert_error("after 4 retries", options=["--mirror", f"http://127.0.0.1:{loopback.find_free_port()}"])
    for body in (b"<html>", json.dumps(["attic"]).encode()):
        server.faults["/assets?type=hdris"] = server.faults[METADATA_PATH] = [lambda *_, body=body: (200, {}, body)] * 2
        assert_error("not a response of the Poly Haven API")
        assert_error("has no `ImageID` column", "open-images")
    with hold_file_lock(tmp_path / "polyhaven" / ".glasswork-download-lock"):
        assert_error("another `glasswork download`")
    monkeypatch.setattr(storage, "get_free_bytes", lambda _: 10)
    assert_error("only 10 bytes is free")
    Path(tmp_path, "polyhaven", "sources.csv").write_text("path,scene\n")
    assert_error("has no `author` column")
    assert not list_names(tmp_path, "*.hdr")
