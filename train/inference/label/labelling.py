"""Labelling of source photos, which produces a CSV manifest and an HTML contact sheet."""

from __future__ import annotations

import itertools
import posixpath
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rich.progress import track

from colorproc.photo import PICTURE_SUFFIXES, RAW_SUFFIXES, UnusableImage
from colorproc.preview import Preview, create_preview
from pipeline import storage
from pipeline.config.job import RuntimeContext
from pipeline.core.console import create_console
from pipeline.core.errors import GlassworkError
from pipeline.core.log import is_console_logging_enabled, logger
from pipeline.core.prefetch import map_with_prefetch
from pipeline.core.process import get_core_count
from pipeline.sources.decoder_pool import DecoderCrashError, DecoderPool
from pipeline.sources.listing.csv_manifest import MODEL_COLUMN
from pipeline.sources.listing.discover import list_sources
from pipeline.sources.listing.listed_file import MAX_FILE_BYTES, ListedFile
from pipeline.storage.tree import DirectoryTree, PathParts, get_normalized_stem, is_photo, to_path_parts, to_url
from train.inference.label import sheet
from train.inference.label.manifest import CONFIDENCE_COLUMN, LabelManifest

MIN_CONFIDENCE = 0.75  # see benchmarks/label.py
_UNSURE = "unsure"
_BATCH_SIZE = 8
_SAVE_INTERVAL_SECONDS = 60
_MAX_REPORTED_ERRORS = 8
_DECODER_POOL = DecoderPool()

Classifier = Callable[[Sequence[Preview]], list[float]]  # returns the probability that each photo was taken indoors
RowValues = dict[str, str]


@dataclass(frozen=True)
class LabelSummary:
    """The state of the listed photos after `label_sources`."""

    sheet_url: str
    scene_counts: Counter[str]  # by `scene` cell; "" counts the photos without a scene
    model_labelled_count: int
    has_only_pictures: bool


def label_sources(
    sources: Sequence[str], output_location: str, load_classifier: Callable[[], Classifier]
) -> LabelSummary:
    """Add the unlabelled photos of `sources` to a manifest, and write a contact sheet beside it.

    Each file that cannot be labelled is logged as a warning.

    Args:
        sources: Directories, files, glob patterns or manifests.
        output_location: Path or URL of the CSV manifest.
        load_classifier: Called only if some photo has no label yet.

    Raises:
        GlassworkError: If an output would overwrite an unrelated file, an edited group or split conflicts with
            `sources`, or no photo could be labelled.
    """
    url = storage.resolve_output_file(output_location, ".csv")
    sheet_url = posixpath.splitext(url)[0] + ".html"
    sheet.check_replaceable(sheet_url)
    files, errors = _list_files(sources, LabelManifest(url, DirectoryTree()))
    manifest = _copy_known_values(url, files)
    unlabelled_paths = [path_parts for path_parts in files if not manifest.is_labelled(path_parts)]
    thumbnails: dict[PathParts, str] = {}
    if unlabelled_paths:
        manifest = _classify_photos(url, unlabelled_paths, load_classifier(), thumbnails, errors)
    model_labelled_paths = [path_parts for path_parts in files if _is_model_labelled(manifest, path_parts)]
    sheet.write_sheet(
        sheet_url,
        posixpath.basename(url),
        _create_cards(manifest, model_labelled_paths, thumbnails),
        len(model_labelled_paths),
    )
    _log_errors(errors)
    if not any(map(manifest.is_labelled, files)):
        raise GlassworkError("No photo could be labelled; see the errors above")
    return LabelSummary(
        sheet_url,
        Counter(manifest.get_value(path_parts, "scene").casefold() for path_parts in files),
        len(model_labelled_paths),
        all(is_photo(path_parts[-1], PICTURE_SUFFIXES) for path_parts in files),
    )


def _list_files(
    sources: Sequence[str], manifest: LabelManifest
) -> tuple[dict[PathParts, ListedFile], dict[PathParts, str]]:
    """Return the files that can have a manifest row, and an error message for each of the others."""
    listing = list_sources(sources, pictures=True)
    files, errors = {}, {}
    for file in listing.files:
        path_parts = to_path_parts(storage.join_url(listing.roots[file.root], file.relative))
        if file.problem:
            errors[path_parts] = file.problem
        elif file.size > MAX_FILE_BYTES:
            errors[path_parts] = f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB; save a smaller copy"
        elif not manifest.can_store_path(path_parts):
            errors[path_parts] = "its path cannot be stored in a manifest; rename it without backslashes or line breaks"
        else:
            files[path_parts] = file
    return files, errors


def _copy_known_values(url: str, files: dict[PathParts, ListedFile]) -> LabelManifest:
    """Write the values that directory names and other manifests assign to `files` into the manifest at `url`.

    They are copied because a manifest that is passed as a SOURCE is read without those other files.
    """
    manifest = LabelManifest(url, DirectoryTree())
    for path_parts, file in files.items():
        cells = {name: str(angle) for name, angle in (("pitch", file.pitch), ("roll", file.roll)) if angle is not None}
        if file.scene and not file.model_labelled and not manifest.is_labelled(path_parts):
            cells |= {"scene": file.scene, CONFIDENCE_COLUMN: "1"}
        manifest.fill_empty_cells(path_parts, cells)
        for column_name, value in (("group", file.group), ("split", file.split)):
            if value:
                manifest.merge_value(path_parts, column_name, value)
    manifest.write_file()
    return manifest


def _update_manifest(url: str, rows: dict[PathParts, RowValues]) -> LabelManifest:
    """Add `rows` to the manifest at `url`. It is read again first, because the user may be editing it."""
    manifest = LabelManifest(url, DirectoryTree())
    for path_parts, cells in rows.items():
        if not manifest.is_labelled(path_parts):
            manifest.fill_empty_cells(path_parts, cells)
    manifest.write_file()
    return manifest


def _classify_photos(
    url: str,
    paths: Sequence[PathParts],
    classifier: Classifier,
    thumbnails: dict[PathParts, str],
    errors: dict[PathParts, str],
) -> LabelManifest:
    """Classify `paths`, adding to `thumbnails` and `errors`. Periodic saves let an interrupted run resume."""
    paths_by_representative = _group_paired_files(paths)
    stderr_console = create_console(stderr=True)
    logger.info(f"Labelling {len(paths):,} photos")
    tracked_previews = track(
        _read_previews(list(paths_by_representative)),
        "labelling",
        len(paths_by_representative),
        console=stderr_console,
        disable=not (stderr_console.is_terminal and is_console_logging_enabled()),
    )
    preview_iterator = iter(tracked_previews)
    predictions: dict[PathParts, RowValues] = {}
    saved_at = time.monotonic()
    while batch := dict(itertools.islice(preview_iterator, _BATCH_SIZE)):
        errors |= {path_parts: result for path_parts, result in batch.items() if isinstance(result, str)}
        previews = {path_parts: result for path_parts, result in batch.items() if isinstance(result, Preview)}
        probabilities = classifier(list(previews.values())) if previews else []
        for path_parts, probability in zip(previews, probabilities, strict=True):
            predictions |= dict.fromkeys(paths_by_representative[path_parts], _format_prediction(probability))
            if len(thumbnails) < sheet.MAX_CARD_COUNT:
                thumbnails[path_parts] = sheet.encode_thumbnail(previews[path_parts].srgb)
        if time.monotonic() - saved_at > _SAVE_INTERVAL_SECONDS:
            _update_manifest(url, predictions)
            predictions.clear()
            saved_at = time.monotonic()
    return _update_manifest(url, predictions)


def _group_paired_files(paths: Sequence[PathParts]) -> dict[PathParts, list[PathParts]]:
    """Map each file to classify to the files that take its label. A RAW represents its paired JPEG."""
    raw_paths_by_stem = {
        (*path_parts[:-1], get_normalized_stem(path_parts[-1])): path_parts
        for path_parts in paths
        if is_photo(path_parts[-1], RAW_SUFFIXES)
    }
    paths_by_representative = defaultdict(list)
    for path_parts in paths:
        raw_path = (
            raw_paths_by_stem.get((*path_parts[:-1], get_normalized_stem(path_parts[-1])))
            if is_photo(path_parts[-1], PICTURE_SUFFIXES)
            else None
        )
        paths_by_representative[raw_path or path_parts].append(path_parts)
    return paths_by_representative


def _read_previews(paths: Sequence[PathParts]) -> Iterator[tuple[PathParts, Preview | str]]:
    """Yield each path with its preview, or with an error message if it cannot be decoded."""

    def read_preview(path_parts: PathParts) -> tuple[PathParts, Preview | str]:
        data = storage.read(to_url(path_parts))
        try:
            return path_parts, _DECODER_POOL.run_function(
                RuntimeContext.decode_timeout or 0, create_preview, data, path_parts[-1]
            )
        except UnusableImage as error:
            return path_parts, str(error)
        except DecoderCrashError as crash:
            return path_parts, f"the decoder {crash}; the file is probably corrupt, so copy it again"
        except MemoryError:
            return path_parts, "decoding it needs more memory than this machine has; use a smaller copy"

    return map_with_prefetch(read_preview, paths, min(get_core_count() // 2, _BATCH_SIZE) or 1)


def _format_prediction(indoor_probability: float) -> RowValues:
    confidence = max(indoor_probability, 1 - indoor_probability)
    predicted_scene = "indoor" if indoor_probability > 0.5 else "outdoor"
    scene = predicted_scene if confidence >= MIN_CONFIDENCE else ""
    return {"scene": scene, CONFIDENCE_COLUMN: f"{confidence:.3f}", MODEL_COLUMN: scene or _UNSURE}


def _is_model_labelled(manifest: LabelManifest, path_parts: PathParts) -> bool:
    scene = manifest.get_value(path_parts, "scene").casefold() or _UNSURE
    return scene == manifest.get_value(path_parts, MODEL_COLUMN)


def _create_cards(
    manifest: LabelManifest, paths: Sequence[PathParts], thumbnails: dict[PathParts, str]
) -> list[sheet.Card]:
    def parse_confidence(path_parts: PathParts) -> float:
        with suppress(ValueError):
            return float(manifest.get_value(path_parts, CONFIDENCE_COLUMN).replace(",", "."))
        return 0.0

    least_confident_paths = sorted(paths, key=parse_confidence)[: sheet.MAX_CARD_COUNT]
    missing_previews = _read_previews(
        [path_parts for path_parts in least_confident_paths if path_parts not in thumbnails]
    )
    all_thumbnails = thumbnails | {
        path_parts: sheet.encode_thumbnail(result.srgb)
        for path_parts, result in missing_previews
        if isinstance(result, Preview)
    }
    return [
        sheet.Card(
            manifest.get_value(path_parts, "path"),
            manifest.get_value(path_parts, "scene"),
            parse_confidence(path_parts),
            all_thumbnails[path_parts],
        )
        for path_parts in least_confident_paths
        if path_parts in all_thumbnails
    ]


def _log_errors(errors: dict[PathParts, str]) -> None:
    for path_parts, message in itertools.islice(errors.items(), _MAX_REPORTED_ERRORS):
        logger.warning(f"Skipped {to_url(path_parts)}: {message}")
    if len(errors) > _MAX_REPORTED_ERRORS:
        logger.warning(f"Skipped {len(errors) - _MAX_REPORTED_ERRORS:,} more files that cannot be used")
