"""The layers of DINOv2's vision transformer (Oquab et al. 2023, Darcet et al. 2024), named as in timm's weights.

timm has this model too, but importing timm takes longer than removing the reflection from a large photo.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH_SIDE = 14

_BLOCK_COUNT = 12
_HEAD_CHANNEL_COUNT = 64
_MLP_EXPANSION = 4
_REGISTER_COUNT = 4
_NORM_EPSILON = 1e-6


class Attention(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.head_count = channel_count // _HEAD_CHANNEL_COUNT
        self.qkv = nn.Linear(channel_count, 3 * channel_count)
        self.proj = nn.Linear(channel_count, channel_count)

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.qkv(tokens).reshape(*tokens.shape[:2], 3, self.head_count, _HEAD_CHANNEL_COUNT)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(tokens.shape))


class Block(nn.Module):
    """A pre-norm transformer block, whose two branches are scaled for each channel by `ls1` and `ls2`."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        hidden_count = _MLP_EXPANSION * channel_count
        self.norm1 = nn.LayerNorm(channel_count, _NORM_EPSILON)
        self.attn = Attention(channel_count)
        self.ls1 = nn.ParameterDict({"gamma": torch.empty(channel_count)})
        self.norm2 = nn.LayerNorm(channel_count, _NORM_EPSILON)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(channel_count, hidden_count), "fc2": nn.Linear(hidden_count, channel_count)}
        )
        self.ls2 = nn.ParameterDict({"gamma": torch.empty(channel_count)})

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens)) * self.ls1["gamma"]
        return tokens + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(tokens)))) * self.ls2["gamma"]


class VisionTransformer(nn.Module):
    """The layers for a square grid of patches. They are not initialised, and `DinoEncoder` loads and runs them."""

    def __init__(self, channel_count: int, grid_side: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, channel_count))
        self.reg_token = nn.Parameter(torch.empty(1, _REGISTER_COUNT, channel_count))
        self.pos_embed = nn.Parameter(torch.empty(1, grid_side**2, channel_count))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, channel_count, PATCH_SIDE, PATCH_SIDE)})
        self.blocks = nn.ModuleList(Block(channel_count) for _ in range(_BLOCK_COUNT))
        self.norm = nn.LayerNorm(channel_count, _NORM_EPSILON)
