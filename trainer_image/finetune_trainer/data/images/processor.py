"""Computes an image's pixel tensors and the text that replaces its placeholder, as the model's processor does.

It loads only the image processor, because several of transformers' full processors need torchvision for video.
"""

import copy
import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from upath import UPath

from finetune_trainer.data.images.families import FAMILIES, ImageFamily
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import PROCESSOR_CONFIG, PROCESSOR_FILES, read_json, unsupported

COLOURS = 3
_IDEFICS_EDGE, _IDEFICS_WHOLE = "<fake_token_around_image>", "<global-img>"
_ONLY_FOR_TEXT = ("rows", "cols", "num_crops", "num_soft_tokens_per_image")


class ImageLayout(NamedTuple):
    """The tokens and the tensor size that the processor gives to an image of one size."""

    text: str
    grid: tuple[int, int]
    """The height and width of the grid of tokens that the image's features replace."""
    values: int
    """The number of values in the image's pixel tensor."""


class ImageProcessor:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the model's config and its processor's files."""
        # Importing transformers takes seconds, which a cached preparation need not spend.
        from transformers import CONFIG_MAPPING, AutoImageProcessor

        self.config = ModelConfig(UPath(folder)).outer
        self.full_config = CONFIG_MAPPING[self.config["model_type"]].from_dict(copy.deepcopy(self.config))
        """The config with transformers' defaults for whatever its file leaves out."""
        self._settings = read_json(UPath(folder / PROCESSOR_CONFIG)) if (folder / PROCESSOR_CONFIG).exists() else {}
        try:
            # transformers would resize with torchvision if it is installed, so pixels would depend on the environment.
            self.stock = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False, local_files_only=True
            )
        except (OSError, ValueError) as error:
            advice = f"copy the model's {' and '.join(PROCESSOR_FILES)} into its folder"
            raise unsupported(f"its image processor cannot be loaded ({error!s:.120}); {advice}") from error
        settings = [read_json(UPath(folder / name)) for name in PROCESSOR_FILES if (folder / name).exists()]
        self.settings_hash = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()
        self.family = self._configured(FAMILIES[self.config["model_type"]])

    def _configured(self, family: ImageFamily) -> ImageFamily:
        config = self.full_config
        if family.name == "gemma3":
            return replace(family, bidirectional="all", max_tokens=config.mm_tokens_per_image)
        # Gemma 4's small models, E2B and E4B, are causal throughout.
        if family.name == "gemma4" and config.text_config.use_bidirectional_attention == "vision":
            return replace(family, bidirectional="sliding", max_tokens=self.stock.max_soft_tokens)
        return family

    def tower_inputs(self, image: Image.Image) -> dict[str, Any]:
        """Returns the arguments for the model's `get_image_features`."""
        return {name: value for name, value in self._process(image).items() if name not in _ONLY_FOR_TEXT}

    def _process(self, image: Image.Image) -> dict[str, Any]:
        options: dict[str, dict[str, Any]] = {
            "idefics3": {"return_row_col_info": True},
            "gemma3": {"do_pan_and_scan": False},
            "mistral3": {"patch_size": self.merged_patch},
        }
        return dict(self.stock([[image]], return_tensors="pt", **options.get(self.family.name, {})))

    @property
    def merged_patch(self) -> int:
        """The side of the square of pixels that becomes one of Mistral 3's tokens."""
        return int(self._settings.get("patch_size", 16) * self._settings.get("spatial_merge_size", 1))


class ImageTokens(ImageProcessor):
    """An image processor that also knows which of the tokenizer's tokens stand for an image."""

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        super().__init__(folder)
        self._tokenizer = tokenizer
        self.feature_token = {
            "idefics3": "<image>",
            "mistral3": self._settings.get("image_token", "[IMG]"),
        }.get(self.family.name) or getattr(tokenizer, "image_token", "<|image_pad|>")
        """The token whose embedding is replaced by one of an image's features."""
        self.feature_id: int = tokenizer.convert_tokens_to_ids(self.feature_token)
        self.placeholder: str = self.feature_token
        """What the chat template writes for an image."""
        if self.family.name == "gemma3":
            self.placeholder = getattr(tokenizer, "boi_token", "")
        stated = self.config.get("image_token_id", self.config.get("image_token_index", self.feature_id))
        marks = [getattr(tokenizer, name, None) for name in ("image_token", "boi_token", "eoi_token")]
        if self.family.name in ("gemma3", "gemma4") and not all(marks):
            problem = "its tokenizer does not name an image_token, a boi_token and an eoi_token"
            raise unsupported(f"{problem}; use the tokenizer that the model was published with")
        if stated != self.feature_id:
            problem = f"its tokenizer does not give {self.feature_token} the id {stated} that its config has for images"
            raise unsupported(f"{problem}; use the tokenizer that the model was published with")
        self.layout = cache(self._layout)

    def _layout(self, size: tuple[int, int]) -> ImageLayout:
        try:
            if self.family.name == "qwen_vl" and self.stock.do_resize:
                return self._resized_by_qwen(size)
            inputs = self._process(Image.new("RGB", size))
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(f"is {size[0]} x {size[1]}, which the model's processor refuses ({error!s:.100})") from error
        text, grid = getattr(self, f"_{self.family.name}")(inputs)
        return ImageLayout(text, grid, inputs["pixel_values"].numel())

    def _resized_by_qwen(self, size: tuple[int, int]) -> ImageLayout:
        """Computes Qwen's layout without processing an image.

        Qwen keeps up to 16 million pixels, so processing a blank photo would take seconds and a gigabyte.
        """
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        stock = self.stock
        side = stock.patch_size * stock.merge_size
        height, width = smart_resize(size[1], size[0], side, stock.size.shortest_edge, stock.size.longest_edge)
        rows, columns = height // side, width // side
        values = COLOURS * stock.temporal_patch_size * height * width
        return ImageLayout(self.feature_token * rows * columns, (rows, columns), values)

    def _idefics3(self, inputs: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        """Returns the text and the grid. A large image becomes tiles in raster order, followed by a thumbnail of it."""
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        per_tile = self._settings.get("image_seq_len", 169)
        features = self.feature_token * per_tile
        lines = [
            "".join(f"{_IDEFICS_EDGE}<row_{row}_col_{column}>{features}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        tiles = "".join(lines) + "\n" if lines else ""
        return f"{tiles}{_IDEFICS_EDGE}{_IDEFICS_WHOLE}{features}{_IDEFICS_EDGE}", (rows * columns + 1, per_tile)

    def _gemma3(self, _: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        count = self._settings.get("image_seq_length", 256)
        return f"\n\n{self.placeholder}{self.feature_token * count}{self._tokenizer.eoi_token}\n\n", (1, count)

    def _gemma4(self, inputs: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        pooled = self.stock.pooling_kernel_size
        columns, rows = (int(last) + 1 for last in inputs["image_position_ids"][0].amax(dim=0))
        if rows % pooled or columns % pooled or rows * columns > self.stock.max_soft_tokens * pooled**2:
            raise BadRow("has a size that the vision tower cannot take; set do_resize in the model's image processor")
        rows, columns = rows // pooled, columns // pooled
        features = self.feature_token * rows * columns
        return f"{self._tokenizer.boi_token}{features}{self._tokenizer.eoi_token}", (rows, columns)

    def _qwen_vl(self, inputs: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        _, rows, columns = (size // self.stock.merge_size for size in inputs["image_grid_thw"][0].tolist())
        return self.feature_token * rows * columns, (rows, columns)

    def _mistral3(self, inputs: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        rows, columns = (int(size) // self.merged_patch for size in inputs["image_sizes"][0])
        row_end = self._settings.get("image_break_token", "[IMG_BREAK]")
        end = self._settings.get("image_end_token", "[IMG_END]")
        return row_end.join([self.feature_token * columns] * rows) + end, (rows, columns)
