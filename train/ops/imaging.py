"""Differentiable image operations on BxCxHxW tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def encode_srgb(linear: Tensor) -> Tensor:
    """Apply the sRGB transfer function, extended below 0 and above 1 so that out-of-range values have a gradient."""
    return torch.minimum(12.92 * linear, 1.055 * _compute_power(linear.clamp(min=0.0031308), 1 / 2.4) - 0.055)


def decode_srgb(encoded: Tensor) -> Tensor:
    """Invert `encode_srgb`, for values of at least 0."""
    return torch.where(encoded <= 0.04045, encoded / 12.92, _compute_power((encoded + 0.055) / 1.055, 2.4))


def _compute_power(base: Tensor, exponent: float) -> Tensor:
    """Return a power of the positive `base`. On a CPU, `torch.pow` is several times slower."""
    return (exponent * base.log()).exp()


def to_display_srgb(linear: Tensor) -> Tensor:
    """Clip a linear image to [0, 1] and encode it as float32 sRGB."""
    return encode_srgb(linear.float().clamp(0, 1))


def resize_image(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resample to the (height, width) `size` with a triangle filter.

    Halving applies the kernel [1, 3, 3, 1] / 8, which is one step of a Gaussian pyramid.
    """
    if tuple(image.shape[-2:]) == tuple(size):
        return image
    return F.interpolate(image, tuple(size), mode="bilinear", antialias=True)


def build_pyramid(image: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Return `image` at each of the ascending `sizes`. Each level is resampled from the next larger one."""
    levels = [image]
    for size in reversed(sizes):
        levels.append(resize_image(levels[-1], size))
    return levels[:0:-1]


def compute_pyramid_sizes(low_size: Sequence[int], high_size: Sequence[int]) -> list[tuple[int, int]]:
    """Return the (height, width) of each pyramid level from `low_size` to `high_size`.

    Each step doubles the size, except the first, whose ratio is the remainder.
    """
    sizes = [(high_size[0], high_size[1])]
    while min(sizes[0]) > 2.1 * min(low_size):
        sizes.insert(0, (-(-sizes[0][0] // 2), -(-sizes[0][1] // 2)))
    return sizes if sizes[0] == tuple(low_size) else [(low_size[0], low_size[1]), *sizes]


def compute_differences(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the forward differences in y and in x. Each is one pixel shorter along its axis."""
    return image.diff(dim=-2), image.diff(dim=-1)


def blur_image(image: Tensor) -> Tensor:
    """Filter with [1, 2, 1] / 4 in y and in x. Replicate padding preserves the size."""
    taps = (0.25, 0.5, 0.25)
    return correlate_separable(F.pad(image, (1, 1, 1, 1), mode="replicate"), taps, taps)


def correlate_separable(image: Tensor, taps_y: Sequence[float], taps_x: Sequence[float]) -> Tensor:
    """Apply a separable filter without padding. It sums slices, so autocast keeps it in float32."""
    for dim, taps in ((-2, taps_y), (-1, taps_x)):
        length = image.shape[dim] - len(taps) + 1
        terms = [tap * image.narrow(dim, offset, length) for offset, tap in enumerate(taps) if tap]
        image = sum(terms[1:], terms[0])
    return image
