"""Decodes an image as a viewer shows it: upright, in 8-bit RGB, and with transparency composited onto white."""

from typing import NamedTuple

from PIL import ExifTags, Image, ImageSequence

from finetune_trainer.data.images.bit_depth import in_eight_bits
from finetune_trainer.data.images.decoding import in_rgb, opened, upright
from finetune_trainer.data.readers.rows import BadRow

_THUMBNAIL_OR_MASK = 0b101
"""The bits of a TIFF directory's NewSubfileType that mark it as a thumbnail or a mask, and not a page."""
_GREY_STEPS = {"L;2": 85, "L;4": 17}
"""The factors by which Pillow scales these PNGs' pixels to 8 bits. It does not scale their transparent grey value."""


class Appearance(NamedTuple):
    image: Image.Image
    is_converted: bool
    """Whether `decode` may give other pixels for the same file."""


def appearance_of(content: bytes) -> Appearance:
    """Decodes an image file. Raises BadRow if it cannot be used."""
    with opened(content) as file:
        _refuse_other_frames(file)
    with opened(content) as file:
        scaled = in_eight_bits(file, content)
        image = scaled or upright(_with_scaled_transparency(file))
        if image.has_transparency_data:
            layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
            if layer.getchannel("A").getextrema() != (255, 255) or image.mode == "La":
                white = Image.new("RGBA", layer.size, "white")
                return Appearance(Image.alpha_composite(white, layer).convert("RGB"), is_converted=True)
        return Appearance(in_rgb(image), is_converted=scaled is not None)


def _refuse_other_frames(file: Image.Image) -> None:
    """Refuses animations and multi-page TIFFs.

    A phone's MPO file is accepted, because its extra frames are only previews, depth maps and gain maps of the first.
    """
    if file.format == "MPO" or not getattr(file, "is_animated", False):
        return
    if file.format != "TIFF":
        raise BadRow("is an animation, of which the model would see only one frame; save the frames as images")
    kinds = (page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(file))
    is_page = [not kind & _THUMBNAIL_OR_MASK for kind in kinds]
    if any(is_page[1:]):
        raise BadRow("is a TIFF of several pages, of which the model would see only one; save each as an image")


def _with_scaled_transparency(file: Image.Image) -> Image.Image:
    if file.format == "PNG" and file.mode == "L" and "transparency" in file.info:
        step = _GREY_STEPS.get(file.tile[0].args, 1)  # type: ignore[attr-defined]
        if file.info["transparency"] * step <= 255:
            file.info["transparency"] *= step
    return file
