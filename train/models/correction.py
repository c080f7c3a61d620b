"""The base class of the networks that predict low-resolution maps and apply them to a photo at its full size."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from train.ops.imaging import decode_srgb, to_display_srgb

_BAND_PIXEL_COUNTS = {"cpu": 1 << 15, "cuda": 1 << 21}  # on a CPU, few enough to stay in a core's cache


class CorrectionNetwork(nn.Module):
    """Corrects each pixel of an sRGB-encoded photo by smooth maps, so the photo's fine detail is kept."""

    def predict_maps(self, view: Tensor) -> Tensor:
        """Return the Bx6xhxw maps of one small sRGB-encoded view. This is the function that is trained."""
        raise NotImplementedError

    def predict_photo_maps(self, photo: Tensor) -> Tensor:
        """Return the Bx6xhxw maps of an sRGB-encoded photo of any size, from one or more views of it."""
        raise NotImplementedError

    def correct_pixels(self, photo: Tensor, maps: Tensor) -> Tensor:
        """Return the sRGB-encoded estimate of t, not clipped. `maps` has the height and width of `photo`.

        Each colour channel must depend only on its own maps, since the inputs may come from `_interleave_channels`.
        """
        raise NotImplementedError

    def apply_maps(self, photo: Tensor, maps: Tensor) -> Tensor:
        """Return `correct_pixels` for maps of any size."""
        return self.correct_pixels(photo, stretch_image(maps, photo.shape[2], photo.shape[3]))

    def predict_symmetric_maps(self, view: Tensor) -> Tensor:
        """Return the mean of the maps of `view` and of its mirror image, which has less variance than either."""
        return (self.predict_maps(view) + self.predict_maps(view.flip(3)).flip(3)) / 2

    def forward(self, m: Tensor, c: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return linear t and r of the linear Bx3xHxW mixture `m`, at any size. The context `c` is not used."""
        photo = to_display_srgb(m)
        t = _to_clipped_linear(self.apply_maps(photo, self.predict_photo_maps(photo)))
        return t, compute_reflection(m, t)

    @torch.no_grad()
    def separate_in_bands(self, m: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `forward`, computed a few rows at a time so that no large temporary is allocated."""
        t = self.estimate_transmission(m)
        return t, compute_reflection(m, t)

    @torch.no_grad()
    def estimate_transmission(self, m: Tensor) -> Tensor:
        """Return the t of `separate_in_bands`. It is the only allocation of the size of a channels-last `m`."""
        height, width = m.shape[-2:]
        row_count = max(1, _BAND_PIXEL_COUNTS[m.device.type] // width)
        bands = [slice(top, top + row_count) for top in range(0, height, row_count)]
        m = _interleave_channels(m)
        photo = torch.empty_like(m, dtype=torch.float32)
        for band in bands:
            photo[:, :, band] = to_display_srgb(m[:, :, band])
        maps = self.predict_photo_maps(_separate_channels(photo))
        maps = _interleave_channels(stretch_image(maps, min(maps.shape[2], height), width))
        upper_rows, lower_rows, lower_weights = _compute_row_taps(maps.shape[2], height, m.device)
        t = photo  # each band of t overwrites the rows that it is computed from
        for band in bands:
            band_maps = maps.index_select(2, upper_rows[band])
            band_maps.lerp_(maps.index_select(2, lower_rows[band]), lower_weights[band, None])
            t[:, :, band] = _to_clipped_linear(self.correct_pixels(photo[:, :, band], band_maps))
        return _separate_channels(t)


def stretch_image(image: Tensor, height: int, width: int) -> Tensor:
    """Resize bilinearly without antialiasing, which ONNX can express."""
    return F.interpolate(image, (height, width), mode="bilinear")


def compute_reflection(m: Tensor, t: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the light of the mixture `m` that `t` lacks. It is written to `out` if that is set, which may be `m`."""
    return torch.sub(m, t, out=out).clamp_(min=0)


def _to_clipped_linear(encoded: Tensor) -> Tensor:
    return decode_srgb(encoded.clamp(0, 1))


def _interleave_channels(images: Tensor) -> Tensor:
    """Reshape B x 3N x H x W to B x N x H x 3W, which is a view of a channels-last photo.

    A photo and each half of its maps then have the same dense layout, so that operations on them vectorise.
    """
    return images.unflatten(1, (-1, 3)).permute(0, 1, 3, 4, 2).flatten(3)


def _separate_channels(rows: Tensor) -> Tensor:
    """Return a channels-last Bx3xHxW view of the B x 1 x H x 3W result of `_interleave_channels`."""
    return rows[:, 0].unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def _compute_row_taps(source_height: int, height: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two source rows from which `stretch_image` interpolates each row, and the weight of the second."""
    positions = ((torch.arange(height, device=device) + 0.5) * (source_height / height) - 0.5).clamp(min=0)
    upper_rows = positions.long()
    return upper_rows, (upper_rows + 1).clamp(max=source_height - 1), positions - upper_rows
