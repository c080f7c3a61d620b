"""Selects the run that `eval packaged` evaluates."""

from __future__ import annotations

from pipeline.core.errors import GlassworkError
from pipeline.dataset.pairs.reflection import REFLECTION_LAYOUT
from train.data.source import DataSource
from train.engine.registry import ENHANCEMENT_MODEL, REMOVAL_MODEL
from train.engine.run import Run
from train.engine.settings import PACKAGED
from train.tasks.separation import KIND


def select_packaged_run(data: DataSource) -> Run:
    """Return the packaged removal run for reflection data, and the packaged enhancement run for other data.

    Raises:
        GlassworkError: If `data` has locations of both kinds.
    """
    kind_by_url = {dataset.url: dataset.kind for dataset in data.datasets}
    reflection_urls = [
        url
        for url in data.urls
        if (kind_by_url[url] == KIND if url in kind_by_url else REFLECTION_LAYOUT.is_used_in(url))
    ]
    if reflection_urls and (other_urls := [url for url in data.urls if url not in reflection_urls]):
        raise GlassworkError(
            f"{other_urls[0]}: has no reflection samples or pairs, unlike {reflection_urls[0]}; expected images in "
            f"{REFLECTION_LAYOUT.directory_hint}. To score low-light data, run `eval {PACKAGED}` on it separately"
        )
    return Run.from_path_or_packaged(REMOVAL_MODEL if reflection_urls else ENHANCEMENT_MODEL, PACKAGED)
