"""`glasswork.evaluate`: scores a directory of predictions, or a function, on real pairs."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.dataset.evaluation.benchmarks import REFLECTION_TITLE, Benchmark, open_benchmarks
from pipeline.dataset.evaluation.metrics import score_layers
from pipeline.dataset.evaluation.predictions import find_predictions
from pipeline.dataset.evaluation.rows import CONTROL, MethodScores, Row, Scores, build_rows
from pipeline.dataset.locations import resolve_locations
from pipeline.dataset.pairs.images import read_image, to_srgb_uint8
from pipeline.dataset.pairs.reader import format_size
from pipeline.dataset.pairs.reflection import REFLECTION_LAYOUT
from pipeline.storage import Location

Model = Callable[[np.ndarray], ArrayLike]
_Predictor = Callable[[str, np.ndarray], np.ndarray]  # takes an input's URL and pixels
_PREFETCH_COUNT = 2


def evaluate(predictions: Location | Model, data: Location | Sequence[Location], split: str = "test") -> list[Row]:
    """Score estimates of the transmission on real pairs, by the protocol of `glasswork-train eval`.

    Each full image is compared with its target as 8-bit sRGB, by PSNR and by scikit-image's default SSIM.

    Args:
        predictions: A directory of images that are named as the inputs are, or a function from an HxWx3 uint8 RGB
            input to its prediction in the same format.
        data: A directory of pairs, or a list of them. Each benchmark is scored separately.
        split: "train", "val" or "test". A directory without splits is used whole.

    Returns:
        The rows of `eval --json`. Each benchmark has one for the control, which is the unprocessed input, and then one
        for `predictions`. "psnr_t" and "ssim_t" are means over the samples that have a reflection, and
        "reflection_free" has the scores of the others.

    Raises:
        GlassworkError: If a prediction is missing, ambiguous, corrupt or of the wrong size, or if a pair is invalid.
    """
    if not callable(predictions) and not isinstance(predictions, str | os.PathLike):
        raise GlassworkError(
            f"predictions: expected a function or one directory, got {type(predictions).__name__}. For several "
            "benchmarks, pass a directory that has a subdirectory named after each."
        )
    urls, datasets = resolve_locations(data)
    if datasets:
        raise GlassworkError(
            f"{datasets[0].url}: is a generated dataset; expected a directory of pairs, which `glasswork export` writes"
        )
    benchmarks = open_benchmarks(urls, split, REFLECTION_LAYOUT)
    predict: _Predictor
    if callable(predictions):
        name, directory = getattr(predictions, "__name__", type(predictions).__name__), None
        predict = functools.partial(_call_model, predictions)
    else:
        directory = storage.resolve_url(predictions)
        name = posixpath.basename(directory)
        input_urls = [pair.get_url("m") for benchmark in benchmarks for pair in benchmark.pairs.pairs]
        predict = functools.partial(_read_prediction, find_predictions(directory, input_urls))
    rows = []
    for benchmark in benchmarks:
        control_scores, scores = _score_benchmark(benchmark, predict)
        methods = [MethodScores(CONTROL, None, control_scores), MethodScores(name, directory, scores)]
        keys = [benchmark.pairs.get_key(index) for index in range(len(benchmark.pairs))]
        rows += build_rows(REFLECTION_TITLE + benchmark.title_suffix, benchmark.name, keys, methods)
    return rows


def _score_benchmark(benchmark: Benchmark, predict: _Predictor) -> list[Scores]:
    """Return the scores of the control and of `predict`, which is called only in this thread, in order."""
    reader = benchmark.pairs

    def read_and_score_control(index: int) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        layers = {layer: to_srgb_uint8(picture) for layer, picture in reader.read_pictures(index).items()}
        return layers, score_layers(dict.fromkeys("tr", layers["m"]), layers)

    samples = map_with_prefetch(read_and_score_control, range(len(reader)), _PREFETCH_COUNT)
    scores_by_sample = [
        (control_scores, score_layers({"t": predict(pair.get_url("m"), layers["m"])}, layers))
        for pair, (layers, control_scores) in zip(reader.pairs, samples, strict=True)
    ]
    return [
        {name: [scores[name] for scores in method_scores] for name in method_scores[0]}
        for method_scores in zip(*scores_by_sample, strict=True)
    ]


def _call_model(model: Model, input_url: str, image: np.ndarray) -> np.ndarray:
    prediction = np.asarray(model(image.copy()))  # a copy is contiguous and writable, as `torch.from_numpy` needs
    if (prediction.shape, prediction.dtype) != (image.shape, image.dtype):
        raise GlassworkError(
            f"{input_url}: the function returned {prediction.dtype} of shape {prediction.shape}; expected uint8 RGB of "
            f"the input's shape, {image.shape}"
        )
    return np.ascontiguousarray(prediction)


def _read_prediction(url_by_input: Mapping[str, str], input_url: str, image: np.ndarray) -> np.ndarray:
    prediction = to_srgb_uint8(read_image(url_by_input[input_url]))
    if prediction.shape != image.shape:
        raise GlassworkError(
            f"{url_by_input[input_url]}: is {format_size(prediction)}; expected {format_size(image)}, the size of "
            f"{input_url}. Save each prediction at its input's size."
        )
    return prediction
