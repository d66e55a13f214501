"""The peak memory of one rank's tensors in a training step."""

from dataclasses import dataclass
from typing import NamedTuple

from finetune_api.facts import ModelFacts

_FP32 = 4
_LOSS_CHUNK_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    """All that memory depends on, apart from the layout."""

    model: ModelFacts
    lora_rank: int | None
    compute_bytes: int
    """The size of a number in the compute precision."""
    longest: int
    """Tokens in the longest example."""
    step_tokens: int
    """The most tokens that a step can hold."""
    dense_attention: bool = False
    """Whether the kernel keeps every pair's score."""


class Layout(NamedTuple):
    shard_size: int
    context_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool


class Estimate(NamedTuple):
    """Bytes on one rank."""

    weights: int
    optimizer: int
    """Gradients and AdamW's two moments."""
    activations: int
    buffers: int
    """Gathered weights, unreduced gradients and logits."""

    @property
    def total(self) -> int:
        return sum(self)


def estimate(workload: Workload, layout: Layout) -> Estimate:
    model, width = workload.model, workload.compute_bytes
    trainable = trainable_parameters(model, workload.lora_rank)
    frozen = model.parameters if workload.lora_rank else 0
    tokens = max(layout.micro_batch_tokens, -(-workload.longest // layout.context_parallel))
    embedding = model.vocabulary_size * model.hidden_size
    outer = embedding * (1 if model.tied_embeddings else 2)
    block = max(0, model.parameters - outer) // model.layers
    buffers = (outer + 2 * block) * width + min(tokens, _LOSS_CHUNK_TOKENS) * model.vocabulary_size * 2 * _FP32
    if not workload.lora_rank:
        buffers += embedding * _FP32 + block * (width + _FP32)
    one_block = _block_activations(workload, tokens, layout.context_parallel)
    kept = tokens * model.hidden_size * width if layout.activation_checkpointing else one_block
    return Estimate(
        weights=(trainable * _FP32 + frozen * width) // layout.shard_size,
        optimizer=trainable * 3 * _FP32 // layout.shard_size,
        activations=model.layers * kept + one_block,
        buffers=buffers,
    )


def trainable_parameters(model: ModelFacts, lora_rank: int | None) -> int:
    if lora_rank is None:
        return model.parameters
    queries, keys = model.attention_heads * model.head_size, model.key_value_heads * model.head_size
    return lora_rank * model.layers * (7 * model.hidden_size + 2 * queries + 2 * keys + 3 * model.intermediate_size)


def _block_activations(workload: Workload, tokens: int, context_parallel: int) -> int:
    model, width = workload.model, workload.compute_bytes
    queries, keys = model.attention_heads * model.head_size, model.key_value_heads * model.head_size
    each_token = (4 * model.hidden_size + 2 * queries + 2 * keys + 4 * model.intermediate_size) * width
    each_token += 2 * model.hidden_size * _FP32
    if workload.dense_attention:
        each_token += model.attention_heads * workload.longest * (_FP32 + width)
    return tokens * each_token
