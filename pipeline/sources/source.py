"""The records that describe each input file: the rows of `sources.parquet`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from simulation.pixels.crops import SEARCH_SIZE, get_half_side_length

GainFrom = Literal["exposure tags", "corpus median", "typical level", "night level"]
_MIN_HALF_SIDE_LENGTH = SEARCH_SIZE * 3 // 2


@dataclass(frozen=True, kw_only=True)
class ImageMetadata:
    """The metadata that decoding a file produces. It depends only on the file's content, so it is cached."""

    width: int = 0
    height: int = 0
    is_raw: bool = False
    is_panorama: bool = False
    approximate: bool = False  # a display-referred image, linearized with an assumed tone curve
    signature: str | None = None  # see `near_duplicates.signature`; None in format 1
    keypoints: str | None = None  # see `near_duplicates.keypoints`; None in a dataset that predates them
    camera: str = ""
    serial: str = ""
    taken_at: float | None = None
    exposure: float | None = None
    baseline_exposure: float = 0.0
    iso: float | None = None
    noise_profile: tuple[tuple[float, float], ...] | None = None
    profile: str | None = None  # a `CameraProfile`, as JSON
    white_xy: tuple[float, float] = (0.0, 0.0)
    white_estimated: bool = False
    pitch: float | None = None
    roll: float | None = None
    latitudes_deg: tuple[float, float] = (-90.0, 90.0)
    clipped: tuple[float, float] = (0.0, 0.0)  # the fraction of clipped sensor pixels in each half
    looks_like_night: bool = False  # set only for panoramas
    view_turn: int = 0  # the width of the mip level that a panorama's views are sampled from; 0 in format 1
    median_y: float = 0.0
    mean_y: float = 0.0
    pixel_moments: tuple[float, float] = (0.0, 0.0)  # the mean and mean square of the sRGB-encoded image
    notes: tuple[str, ...] = ()
    decoding_revision: int = 0  # see `Photo.decoding_revision`

    @property
    def crop_side(self) -> int:
        """The side length in pixels of a photo's square halves."""
        return get_half_side_length(self.height, self.width)

    @property
    def is_small_picture(self) -> bool:
        """Whether the halves are so small that the cache also stores the full frame, to crop larger squares from."""
        return self.approximate and not self.is_panorama and self.crop_side < _MIN_HALF_SIDE_LENGTH


@dataclass(frozen=True, kw_only=True)
class Source(ImageMetadata):
    """One row of the catalogue: a file's metadata with its label, status, group, split and calibration."""

    path: str  # the name of its root, a slash, and the path relative to that root
    scene: str | None = None
    model_labelled: bool = False
    scene_from: Literal["exposure tags", "random draw"] | None = None  # None if `scene` is a label
    as_picture: bool = False  # it keeps its own exposure and white balance; see `sources.pictures_as_raw`
    split: str | None = None
    requested_split: str | None = None  # from a manifest's `split` column or a directory name
    status: Literal["used", "skipped"] = "used"
    reason: str | None = None
    sha256: str | None = None
    bytes: int = 0
    group: str | None = None
    joins: str | None = None  # a split conflict: sources of its scene that were assigned to different splits
    pose_from: Literal["manifest", "estimate"] | None = None
    gain: float = 0.0  # the factor that converts the developed image to scene luminance
    gain_from: GainFrom | None = None
    weight: float = 0.0  # the relative sampling weight

    @property
    def uses_full_frame(self) -> bool:
        """Whether its transmission crops are random squares of the full frame, instead of its two halves."""
        return self.as_picture and self.is_small_picture

    def replace_fields(self, **values: Any) -> Source:
        """Return a copy with the fields in `values` replaced, many times faster than `dataclasses.replace`."""
        source = object.__new__(Source)
        vars(source).update(vars(self), **values)
        if len(vars(source)) != len(vars(self)):
            raise TypeError(f"Source has no field {min(values.keys() - vars(self).keys())}")
        return source
