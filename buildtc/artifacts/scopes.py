"""Memory scopes, as graph.json names them: a plain buffer, or one of three ways to fold a tensor into an image."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

GLOBAL = "global"
TEXTURE = "texture"  # In a policy: whichever of TEXTURES is squarest.
TEXEL = 4  # Elements in one RGBA pixel.

# For a tensor of shape [a, b, c, d, 4], how many of its dimensions make the image's height.
TEXTURES = {"global.texture": 3, "global.texture-nhwc": 2, "global.texture-weight": 1}


def image_size(shape: Sequence[int], scope: str) -> tuple[int, int]:
    """Height and width, in pixels."""
    split = TEXTURES[scope]
    return prod(shape[:split]), prod(shape[split:-1])
