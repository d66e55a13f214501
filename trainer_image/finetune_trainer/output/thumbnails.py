"""Small copies of a row's images, which run.json holds so that the report needs neither the data nor Pillow."""

import base64
import io
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from finetune_api.base import ApiModel

_MAX_THUMBNAILS = 4
_BYTES_PER_ROW = 7000
_LONGEST_SIDE = 224


class Pictures(ApiModel):
    count: int
    """The number of images in the row. Only the first few have thumbnails."""
    thumbnails: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]]
    """JPEG files in base64."""


def pictures_of(images: Sequence[bytes]) -> Pictures | None:
    """Returns thumbnails of the image files that preparation stored for a row, or None if it has none."""
    shown = images[:_MAX_THUMBNAILS]
    thumbnails = [base64.b64encode(_thumbnail(image, _BYTES_PER_ROW // len(shown))).decode() for image in shown]
    return Pictures(count=len(images), thumbnails=thumbnails) if images else None


def _thumbnail(content: bytes, max_bytes: int) -> bytes:
    from finetune_trainer.data.images.decoding import decode  # `finetune report` must work without Pillow.

    image, side = decode(content), _LONGEST_SIDE
    image.info.clear()  # Pillow would copy a JPEG's comment, whose size no scaling reduces.
    while True:
        image.thumbnail((side, side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=70, optimize=True)
        if file.tell() <= max_bytes:
            return file.getvalue()
        side = side * 4 // 5
