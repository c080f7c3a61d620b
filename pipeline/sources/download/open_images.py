"""CC BY photos from Open Images, which is documented at https://storage.googleapis.com/openimages/web/index.html.

The files are the Common Visual Data Foundation's copies of the training images, at most 1024 pixels long. The columns
`OriginalSize` and `OriginalMD5` describe the originals on Flickr, so they cannot verify these copies.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator

from colorproc.metadata.tags import Tag
from colorproc.photo import UnusableImage
from colorproc.picture import read_picture
from pipeline.sources.attribution import Attribution
from pipeline.sources.download.client import DownloadError, HttpClient, RangeReader
from pipeline.sources.download.service import Asset, RemoteFile

_METADATA_BASE_URL = "https://storage.googleapis.com/openimages"
_METADATA_PATH = "2018_04/train/train-images-boxable-with-rotation.csv"
_IMAGE_BASE_URL = "https://open-images-dataset.s3.amazonaws.com"
_CREDIT = "Open Images (https://storage.googleapis.com/openimages/web/index.html)"
_COLUMNS = ("ImageID", "OriginalLandingURL", "License", "Author", "Title", "Rotation")
_CC_BY_PATTERN = re.compile(r"https?://creativecommons\.org/licenses/by/(\d\.\d)/?")
_RANGE_BYTES = 1 << 16  # about 180 rows


class OpenImages:
    """Implements `Service`. `mirror_url` replaces the base URLs of both the metadata and the images."""

    name = "open-images"
    suffix = ".jpg"
    default_count = 1000
    typical_file_bytes = 294_000  # the 1,743,042 training images take 513 GB
    notice = (
        f"The photos are from {_CREDIT}, which lists them as CC BY but does not warrant that. Credit their authors."
    )

    def __init__(self, client: HttpClient, mirror_url: str | None) -> None:
        self._client = client
        self._metadata_url = f"{mirror_url or _METADATA_BASE_URL}/{_METADATA_PATH}"
        self._image_base_url = mirror_url or _IMAGE_BASE_URL

    def list_assets(self) -> Iterator[Asset]:
        """Yield the photos that are upright, are under CC BY and have an author, in the order of the metadata file."""
        for row in self._read_metadata_rows():
            licence_match = _CC_BY_PATTERN.fullmatch(row["License"])
            # `Rotation` is 90, 180 or 270 for a photo that is stored rotated, and empty or nan if that is unknown.
            if licence_match and row["Author"].strip() and row["Rotation"] in ("0", "0.0"):
                licence = f"CC BY {licence_match[1]} ({licence_match[0]})"
                attribution = Attribution(row["Title"], row["Author"], licence, row["OriginalLandingURL"], _CREDIT)
                yield Asset(row["ImageID"], attribution)

    def locate_file(self, asset: Asset) -> RemoteFile:
        return RemoteFile(f"{self._image_base_url}/train/{asset.id}.jpg")

    def validate_content(self, url: str, content: bytes) -> None:
        try:
            picture = read_picture(content, at_least=1)  # decoding at 1/8 scale still reads all the data
        except UnusableImage as error:
            raise DownloadError(f"{url}: cannot decode the {len(content):,} bytes received: {error}") from error
        orientation = picture.exif.main.get_integer(Tag.ORIENTATION, 1)
        if orientation in range(2, 9):
            raise DownloadError(
                f"{url}: its Exif orientation is {orientation}, but its `Rotation` in the metadata is 0"
            )

    def _read_metadata_rows(self) -> Iterator[dict[str, str]]:
        stream = io.BufferedReader(RangeReader(self._client, self._metadata_url), _RANGE_BYTES)
        reader = csv.DictReader(codecs.iterdecode(stream, "utf-8-sig", "replace"), restval="")
        try:
            if missing_columns := [name for name in _COLUMNS if name not in (reader.fieldnames or ())]:
                raise DownloadError(
                    f"{self._metadata_url}: not the metadata of Open Images, as it has no `{missing_columns[0]}` column"
                )
            yield from reader
        except csv.Error as error:
            raise DownloadError(f"{self._metadata_url}, line {reader.line_num}: not valid CSV ({error})") from error
