"""Builds the model inputs that replace image placeholder tokens with image features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.packing.documents import DocumentImage, TowerInputs
from finetune_trainer.packing.packs import Pack

Tower = Callable[[TowerInputs], Tensor]
"""A function that returns one image's features as [levels, tokens, width].

Levels after the first are Qwen3-VL's DeepStack features, which it adds in its first layers.
"""


@dataclass(frozen=True)
class ImageInputs:
    family: ImageFamily
    tower: Tower
    config: Any
    """The config of the whole multimodal model."""

    def for_pack(self, pack: Pack, *, own_attention: bool) -> dict[str, Any]:
        """Returns the model's keyword arguments other than the tokens.

        With `own_attention`, the pack is one document.
        """
        images = pack.images
        assert images is not None
        inputs: dict[str, Any] = {"position_ids": pack.positions[None]}
        if self.family.uses_mrope:
            inputs["position_ids"] = torch.cat([pack.positions[None], images.grid_positions])[:, None]
        if own_attention:
            inputs |= self._mask_inputs(pack.tokens[None])
        if images.inputs:
            features = self._features(images.inputs, images.feature_count)
            inputs |= self._as_encoder_outputs(features.index_select(1, images.feature_indices))
        return inputs

    def for_document(self, tokens: Tensor, images: Sequence[DocumentImage]) -> dict[str, Any]:
        """Returns inputs in the processor's form, so that stock transformers computes positions and masks itself."""
        inputs = self.for_batch(tokens[None], images)
        if self.family.uses_mrope:
            merge = self.config.vision_config.spatial_merge_size
            grids = [[1, merge * image.grid[0], merge * image.grid[1]] for image in images]
            inputs["image_grid_thw"] = torch.tensor(grids, device=tokens.device)
            inputs["mm_token_type_ids"] = self._token_types(tokens[None])
        return inputs

    def for_batch(self, tokens: Tensor, images: Sequence[DocumentImage]) -> dict[str, Any]:
        """Returns the image inputs for tokens of [sequences, length], without M-RoPE positions."""
        loaded = [{name: value.to(tokens.device) for name, value in image.load().items()} for image in images]
        inputs = self._as_encoder_outputs(self._features(loaded, sum(len(image.positions) for image in images)))
        return inputs | self._mask_inputs(tokens)

    def _mask_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """Returns the token types from which Gemma builds its attention masks. Its config decides whether it does."""
        name = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(self.family.name)
        return {name: self._token_types(tokens)} if name else {}

    def _token_types(self, tokens: Tensor) -> Tensor:
        is_image: Tensor = tokens == self.config.image_token_id
        return is_image.long()

    def _features(self, inputs: Sequence[TowerInputs], count: int) -> Tensor:
        features = torch.cat([self.tower(own) for own in inputs], dim=1)
        if features.size(1) != count:
            raise ValueError(
                f"the vision tower returned {features.size(1)} features, but the processor expects {count}"
            )
        return features

    def _as_encoder_outputs(self, features: Tensor) -> dict[str, Any]:
        first, *deeper = features
        outputs = BaseModelOutputWithPooling(
            last_hidden_state=first, pooler_output=first[None] if self.family.name == "gemma3" else [first]
        )
        outputs.deepstack_features = [[level] for level in deeper]
        return {"mm_encoder_outputs": {"image": outputs}}


@torch.no_grad()
def image_features(base_model: Any, inputs: TowerInputs) -> Tensor:
    """Returns one image's features. Binding `base_model`, a transformers model without its head, makes a Tower."""
    pixels = inputs["pixel_values"].to(base_model.dtype)
    outputs = base_model.get_image_features(**inputs | {"pixel_values": pixels}, return_dict=True)
    levels = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
    return torch.stack([torch.cat([part.flatten(0, -2) for part in level]) for level in levels])
