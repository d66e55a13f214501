"""Defines a checkpoint's shards.json, which says which file holds which shard of each tensor."""

from typing import NamedTuple

from pydantic import NonNegativeInt, model_validator

from finetune_api.base import ApiModel
from finetune_api.paths import ConfinedPath
from finetune_trainer.base.tensor_files import DTYPES

INDEX_NAME = "shards.json"


class Shard(NamedTuple):
    """A block of a tensor. In JSON it is a list, because a large model on many ranks has hundreds of thousands."""

    file: ConfinedPath
    offsets: tuple[NonNegativeInt, ...]
    shape: tuple[NonNegativeInt, ...]


class ShardedTensor(ApiModel):
    dtype: str
    """The dtype, under the name that safetensors gives it."""
    shape: tuple[NonNegativeInt, ...]
    shards: list[Shard]

    @model_validator(mode="after")
    def _is_consistent(self) -> "ShardedTensor":
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.dtype!r} is not a tensor dtype")
        if any(not len(shard.offsets) == len(shard.shape) == len(self.shape) for shard in self.shards):
            raise ValueError("a shard and its tensor have different numbers of dimensions")
        return self


class ShardIndex(ApiModel):
    tensors: dict[str, ShardedTensor]


def shard_file(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"
