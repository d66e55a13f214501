"""Scales images of more than 8 bits to 8. Pillow's own conversion would clip grey values at 255, which is white."""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from finetune_trainer.data.images.decoding import opened, upright
from finetune_trainer.data.readers.rows import BadRow

_DEPTHS = (8, 12, 16)
"""The possible bit depths of 16-bit samples.

Scanners and cameras use 12 bits, and some programs 8, and the file does not say so.
"""
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA);16([BLN])")
"""The raw modes for which Pillow keeps only each sample's high byte."""
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2


def in_eight_bits(file: Any, content: bytes) -> Image.Image | None:
    """Returns the image scaled to 8 bits, or None if it already has 8 bits or fewer.

    The result is upright, with any transparency as an alpha channel. `file` must have been opened from `content`, and
    not yet loaded.
    """
    tags = getattr(file, "tag_v2", {})
    key = file.info.get("transparency")
    is_deep = max(tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if is_deep and len(file.getbands()) > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES:
        raise BadRow("is a 16-bit TIFF with a plane for each colour, which Pillow misreads; save it as PNG")
    if file.mode.startswith(("I", "F")):
        samples = _whole_numbers(np.asarray(upright(file)))[..., None]
    elif file.tile and _DEEP_COLOUR.fullmatch(_raw_mode(file.tile[0])):
        samples = _colour_samples(file, content)
    else:
        return None
    colours, alpha = samples[..., :3], samples[..., 3:]
    depth = _depth_of(colours)
    pixels = (colours >> (depth - 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        pixels = 255 - pixels  # Pillow does this only for 8 bits and fewer.
    if alpha.size:
        pixels = np.dstack([pixels, (alpha >> (max(depth, _depth_of(alpha)) - 8)).astype(np.uint8)])
    elif key is not None:
        pixels = np.dstack([pixels, (colours != key).any(axis=-1) * np.uint8(255)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _depth_of(samples: NDArray[np.uint16]) -> int:
    bits = int(samples.max()).bit_length()
    return next(depth for depth in _DEPTHS if bits <= depth)


def _whole_numbers(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Converts samples to uint16. Floats from 0 to 1 are scaled to 255, and larger ones are treated as integers."""
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        is_fraction = high < 255.5 / 255
        # Floats with a maximum a little above 1 fit neither scale: as integers, they would be black.
        values = np.rint(values * 255 if is_fraction else values) if is_fraction or high >= 16 else np.array(np.nan)
    if not (values.min() >= 0 and values.max() < 2**16):
        problem = f"has values from {low:g} to {high:g}, and does not say which are black and white"
        raise BadRow(f"{problem}; scale them to 0 to 255, and save it as PNG")
    return values.astype(np.uint16)


def _colour_samples(file: Any, content: bytes) -> NDArray[np.uint16]:
    """Returns the full 16-bit samples. To get the low bytes, it decodes the file again with the opposite byte order."""
    bands, order = _raw_mode(file.tile[0]).split(";16")
    if bands == "LA":
        # Pillow has no such decoder for grey with alpha, but a pixel's four bytes can be read as if they were RGBA.
        grey_and_alpha = _decoded_as(content, "RGBA").view(">u2")
        return grey_and_alpha[..., [0, 0, 0, 1]].astype(np.uint16)
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    low_bytes = _decoded_as(content, f"{bands};16{'L' if is_big_endian else 'B'}")
    samples = np.asarray(upright(file)).astype(np.uint16)
    samples <<= 8
    samples |= low_bytes
    return samples


def _decoded_as(content: bytes, raw_mode: str) -> NDArray[np.uint8]:
    file: Any
    with opened(content) as file:
        file.tile = [
            tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
            for tile in file.tile
        ]
        return np.asarray(upright(file))


def _raw_mode(tile: Any) -> str:
    """Returns the layout of the file's own pixels, which is the first argument of a PNG or TIFF decoder."""
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)
