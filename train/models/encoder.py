"""A frozen DINOv2 vision transformer with trainable low-rank adapters (LoRA, Hu et al. 2021)."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from pipeline.core.errors import GlassworkError
from train.models.vgg import normalise_imagenet
from train.models.vit import PATCH_SIDE, VisionTransformer

EncoderSize = Literal["small", "base"]
WEIGHTS_FILE = "model.safetensors"

_CHANNEL_COUNT_BY_SIZE = {"small": 384, "base": 768}
_FEATURE_BLOCK_INDICES = (2, 5, 8, 11)
_ADAPTER_SCALE = 0.25
_FINGERPRINT_TOLERANCE = 1e-2  # relative; a copy that was rounded to 16 bits passes


class LoraLinear(nn.Module):
    """A frozen linear layer plus a trainable low-rank update, which starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, features: Tensor) -> Tensor:
        update = F.linear(F.linear(features, self.lora_down), _ADAPTER_SCALE * self.lora_up)
        return F.linear(features, self.weight, self.bias) + update


class DinoEncoder(nn.Module):
    """Its state dict holds only the adapters and a fingerprint of the frozen weights, which `load_weights` reads."""

    fingerprint: Tensor
    channel_count: int

    def __init__(self, size: EncoderSize, adapter_rank: int, image_side: int) -> None:
        """`image_side` is the side, in pixels, of the images that the adapters are trained on."""
        super().__init__()
        self.model_name = f"vit_{size}_patch14_reg4_dinov2.lvd142m"
        self.grid_side = image_side // PATCH_SIDE
        with torch.device("meta"):
            self.vit = VisionTransformer(_CHANNEL_COUNT_BY_SIZE[size], self.grid_side).requires_grad_(False)
        self.channel_count = len(_FEATURE_BLOCK_INDICES) * _CHANNEL_COUNT_BY_SIZE[size]
        self._frozen_names = sorted(self.vit.state_dict())
        for block in self.vit.blocks:
            for parent, name in ((block.attn, "qkv"), (block.attn, "proj"), (block.mlp, "fc1"), (block.mlp, "fc2")):
                setattr(parent, name, LoraLinear(getattr(parent, name), adapter_rank))
        self.register_buffer("fingerprint", torch.zeros(len(self._frozen_names)))
        self.register_state_dict_post_hook(_drop_frozen_weights)
        self.register_load_state_dict_pre_hook(_keep_frozen_weights)

    def load_weights(self, directory: Path | None) -> None:
        """Load the frozen weights from `directory`, or from Hugging Face if it is None.

        Raises:
            GlassworkError: If they cannot be read, or differ from those that the loaded adapters were trained with.
        """
        path = self._find_weights(directory)
        try:
            stored = safetensors.torch.load_file(path)
            weights = {name: stored[name].float() for name in self._frozen_names}
            fingerprint = torch.stack([tensor.flatten()[-1] for tensor in weights.values()])
            weights["pos_embed"] = self._resample_positions(weights["pos_embed"])
            self.vit.load_state_dict(weights, strict=False, assign=True)
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise GlassworkError(
                f"{path}: expected the weights of timm/{self.model_name}, but the file is damaged or holds another "
                f"model ({type(error).__name__}); {self._download_hint}"
            ) from error
        is_trained = bool(self.fingerprint.any())
        if is_trained and not torch.allclose(fingerprint, self.fingerprint, _FINGERPRINT_TOLERANCE, atol=1e-6):
            raise GlassworkError(
                f"{path}: differs from the encoder weights that this run was trained with; pass the same --encoder "
                f"as in training, or {self._download_hint}"
            )
        if not is_trained:
            self.fingerprint = fingerprint

    def forward(self, image: Tensor) -> Tensor:
        """Return B x `channel_count` x H/14 x W/14 features of an sRGB-encoded image whose sides divide by 14."""
        vit = self.vit
        patches = vit.patch_embed["proj"](normalise_imagenet(image))
        batch_size, _, height, width = patches.shape
        positions = vit.pos_embed.transpose(1, 2).reshape(1, -1, self.grid_side, self.grid_side)
        patches = patches + F.interpolate(positions, (height, width), mode="bicubic")
        prefix = torch.cat([vit.cls_token, vit.reg_token], 1).expand(batch_size, -1, -1)
        tokens = torch.cat([prefix, patches.flatten(2).transpose(1, 2)], 1)
        features = []
        for index, block in enumerate(vit.blocks):
            tokens = block(tokens)
            if index in _FEATURE_BLOCK_INDICES:
                features.append(vit.norm(tokens[:, prefix.shape[1] :]))
        return torch.cat(features, 2).reshape(batch_size, height, width, self.channel_count).permute(0, 3, 1, 2)

    @property
    def _download_hint(self) -> str:
        return (
            f"download {WEIGHTS_FILE} from https://huggingface.co/timm/{self.model_name} into a directory, and name "
            "that directory with --encoder DIR or GLASSWORK_ENCODER"
        )

    def _find_weights(self, directory: Path | None) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if directory is not None:
            path = directory if directory.is_file() else directory / WEIGHTS_FILE
            if not path.is_file():
                raise GlassworkError(f"{path}: no such file; {self._download_hint}")
            return path
        repository = f"timm/{self.model_name}"
        if isinstance(cached_path := try_to_load_from_cache(repository, WEIGHTS_FILE), str):
            return Path(cached_path)
        try:
            return Path(hf_hub_download(repository, WEIGHTS_FILE))
        except Exception as error:  # the hub's exception types change with its HTTP library
            raise GlassworkError(
                f"The encoder {repository} could not be downloaded from Hugging Face ({type(error).__name__}); "
                f"on another machine, {self._download_hint}"
            ) from error

    def _resample_positions(self, embedding: Tensor) -> Tensor:
        """Antialiasing is done once, here, because ONNX cannot express it in `forward`."""
        stored_side = math.isqrt(embedding.shape[1])
        grid = embedding.reshape(1, stored_side, stored_side, -1).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, (self.grid_side, self.grid_side), mode="bicubic", antialias=True)
        return grid.flatten(2).transpose(1, 2).contiguous()


def _drop_frozen_weights(encoder: DinoEncoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in encoder._frozen_names:
        del state[f"{prefix}vit.{name}"]


def _keep_frozen_weights(encoder: DinoEncoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state |= {f"{prefix}vit.{name}": encoder.vit.get_parameter(name) for name in encoder._frozen_names}
