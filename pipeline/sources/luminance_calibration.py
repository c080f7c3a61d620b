"""Each source's gain to scene luminance: from its exposure tags (3.1), or else from its scene class (B.4)."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.settings import SourceSettings
from pipeline.core.hashing import hash_to_fraction
from pipeline.sources.source import GainFrom, Source
from simulation.glass_sampling import sample_stop_offset

# Adding one photo changes a level by at most 2 * _MAX_OFFSET_STOPS / (_PRIOR_WEIGHT + 1) stops.
_PRIOR_WEIGHT = 20  # the typical luminance counts as this many groups of photos
_MAX_OFFSET_STOPS = 6


class _LuminanceLevel(NamedTuple):
    median: float  # the median scene luminance
    origin: GainFrom


def calibrate_sources(sources: Sequence[Source], settings: SourceSettings) -> list[Source]:
    """Return `sources` with `gain` and `gain_from` set on each source that is used."""
    tagged_sources = [source for source in sources if source.status == "used" and source.exposure]
    level_by_scene = {
        scene: _estimate_class_level([source for source in tagged_sources if source.scene == scene], scene, settings)
        for scene in ("indoor", "outdoor", None)
    }

    def assign_gain(source: Source) -> Source:
        if source.exposure:
            return source.replace_fields(gain=1 / source.exposure, gain_from="exposure tags")
        level = level_by_scene[source.scene]
        if settings.levels == "realistic":
            level = _sample_source_level(source, level, settings)
        return source.replace_fields(gain=level.median / source.median_y, gain_from=level.origin)

    return [assign_gain(source) if source.status == "used" else source for source in sources]


def _estimate_class_level(
    tagged_sources: Sequence[Source], scene: str | None, settings: SourceSettings
) -> _LuminanceLevel:
    """Estimate the luminance level of the scene class `scene` from its sources that have exposure tags."""
    typical_luminance = settings.outdoor_luminance if scene == "outdoor" else settings.indoor_luminance
    if not tagged_sources:
        return _LuminanceLevel(typical_luminance, "typical level")
    if settings.levels == "paper":
        return _LuminanceLevel(statistics.median(map(_compute_scene_luminance, tagged_sources)), "corpus median")
    stops_by_group = defaultdict(list)
    for source in tagged_sources:
        stops = math.log2(_compute_scene_luminance(source) / typical_luminance)
        stops_by_group[source.group].append(min(max(stops, -_MAX_OFFSET_STOPS), _MAX_OFFSET_STOPS))
    offset_stops = sum(map(statistics.mean, stops_by_group.values())) / (len(stops_by_group) + _PRIOR_WEIGHT)
    return _LuminanceLevel(
        typical_luminance * 2**offset_stops,
        "corpus median" if len(stops_by_group) >= _PRIOR_WEIGHT else "typical level",
    )


def _sample_source_level(source: Source, class_level: _LuminanceLevel, settings: SourceSettings) -> _LuminanceLevel:
    """Return the class level, or the night level, with a pseudorandom offset seeded by the digest of `source`."""
    is_night = source.scene == "outdoor" and source.looks_like_night
    base_level = _LuminanceLevel(settings.night_luminance, "night level") if is_night else class_level
    stops = sample_stop_offset(settings.level_stops, hash_to_fraction("level", str(source.sha256)))
    return _LuminanceLevel(base_level.median * 2**stops, base_level.origin)


def _compute_scene_luminance(source: Source) -> float:
    return source.median_y / (source.exposure or math.nan)
