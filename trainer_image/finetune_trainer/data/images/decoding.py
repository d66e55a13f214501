"""Decodes the bytes of an image file into pixels."""

import hashlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, UnidentifiedImageError

from finetune_trainer.data.readers.rows import BadRow

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 65_000_000
"""The pixel limit. It leaves some room, because a camera sold as 64 megapixels has slightly more."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""The accepted formats. Pillow knows others, but would run an external program for some of them."""
_HEIC_BRANDS = (b"ftypheic", b"ftypheix")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition for each value of the EXIF orientation tag."""
_HASHED_ROWS = 256


def decode(content: bytes) -> Image.Image:
    """Decodes an image that is stored with the examples, upright and in RGB, as transformers' `load_image` does.

    This must never change, because a resumed run has to get the pixels that it began with. Preparation stores a
    converted copy of any image that needs more than this.
    """
    with opened(content) as image:
        return in_rgb(upright(image))


@contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    """Opens an image. Pillow reads pixels lazily, so its errors inside the `with` block become BadRow too."""
    too_large = f"has more than {MAX_PIXELS // 10**6} million pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about odd metadata, or sizes that are refused below.
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise BadRow(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise BadRow(too_large) from error
    except UnidentifiedImageError as error:
        if content[4:12] in _HEIC_BRANDS:
            raise BadRow("is a HEIC file, which Pillow cannot read; convert it to JPEG") from error
        raise BadRow(f"is not in a supported format ({', '.join(_FORMATS)})") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, IndexError, struct.error) as error:
        raise BadRow(f"is truncated or damaged ({error!s:.80})") from error


def upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation.

    `ImageOps.exif_transpose` would copy every image and rewrite its tags, which fails for some cameras.
    """
    image.load()  # Loading rotates a TIFF and removes its orientation tag.
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def in_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_hash(image: Image.Image) -> bytes:
    """Returns a hash of the size and the pixels, which does not depend on the file format."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    for top in range(0, image.height, _HASHED_ROWS):  # Hash in strips, to avoid two more copies of a large photo.
        digest.update(image.crop((0, top, image.width, min(top + _HASHED_ROWS, image.height))).tobytes())
    return digest.digest()
