"""The models that train on images, and the ways in which they differ."""

from dataclasses import dataclass
from typing import Literal

BidirectionalLayers = Literal["all", "sliding"]


@dataclass(frozen=True)
class ImageFamily:
    name: Literal["idefics3", "gemma3", "gemma4", "qwen_vl", "mistral3"]
    bidirectional: BidirectionalLayers | None = None
    """The layers in which the tokens of one image attend to each other bidirectionally."""
    max_tokens: int = 0
    """The most tokens that one image can have. `ImageProcessor` sets it where they attend bidirectionally."""
    uses_mrope: bool = False
    """Whether the model uses M-RoPE, which gives an image's tokens position ids by height and width."""


_QWEN = ImageFamily("qwen_vl", uses_mrope=True)
FAMILIES = {
    "idefics3": ImageFamily("idefics3"),
    "smolvlm": ImageFamily("idefics3"),
    "gemma3": ImageFamily("gemma3"),
    # Gemma 4 12B, of type gemma4_unified, is left out. transformers' forward pass makes its images bidirectional in
    # every layer, but vLLM does so only in the sliding ones, so it would not be served as it was trained.
    "gemma4": ImageFamily("gemma4"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "mistral3": ImageFamily("mistral3"),
}
"""The family of each supported `model_type`. `ImageProcessor.family` adds what depends on a model's own settings."""

CAN_IGNORE_IMAGES = ("gemma4", "qwen2_vl", "qwen2_5_vl")
"""The model types whose images are left out with `ignore: [images]`. For the others that word only permits it.

Earlier versions required the word for these models, and a manifest that has it must go on training the same examples.
"""

IMAGE_REFUSAL = (
    "images are trained only in chats, not in pairs, and with SmolVLM, Gemma 3, Gemma 4 except 12B, "
    "Qwen2/2.5/3-VL, Qwen3.5 or Mistral 3"
)
