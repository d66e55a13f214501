"""The models that train on images, and the ways in which they differ."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImageFamily:
    name: Literal["idefics3", "gemma3", "qwen3_vl", "mistral3"]
    bidirectional: bool = False
    """Whether the tokens of one image attend to each other bidirectionally."""
    uses_mrope: bool = False
    """Whether the model uses M-RoPE, which gives an image's tokens position ids by height and width."""


_QWEN = ImageFamily("qwen3_vl", uses_mrope=True)
FAMILIES = {
    "idefics3": ImageFamily("idefics3"),
    "smolvlm": ImageFamily("idefics3"),
    "gemma3": ImageFamily("gemma3", bidirectional=True),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "mistral3": ImageFamily("mistral3"),
}
"""The family of each supported `model_type`."""

IMAGE_REFUSAL = (
    "images are trained only in chats, not in pairs, and with SmolVLM, Gemma 3, Qwen3-VL, Qwen3.5 or Mistral 3"
)
