"""Classifying unlabelled sources as indoor or outdoor, which decides their pairings and their typical light level."""

from __future__ import annotations

import math

from pipeline.config.settings import SourceSettings
from pipeline.core.hashing import hash_to_fraction
from pipeline.sources.source import Source

# Four of the six positions in the three pairings are indoor, so this uses each unlabelled source equally often.
_INDOOR_PROBABILITY = 2 / 3


def infer_scene(source: Source, settings: SourceSettings) -> Source:
    """Return `source` with a scene, and with `scene_from` saying how it was found.

    A source with exposure tags gets the class whose typical luminance is nearer to its own, in stops. For any other
    source the class is drawn by its group, so that copies of one picture agree.
    """
    if source.exposure:
        threshold = math.sqrt(settings.indoor_luminance * settings.outdoor_luminance)
        is_indoor = source.median_y / source.exposure < threshold
        return source.replace_fields(scene="indoor" if is_indoor else "outdoor", scene_from="exposure tags")
    is_indoor = hash_to_fraction("scene", str(source.group)) < _INDOOR_PROBABILITY
    return source.replace_fields(scene="indoor" if is_indoor else "outdoor", scene_from="random draw")
