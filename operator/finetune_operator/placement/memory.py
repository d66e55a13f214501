"""The peak memory of one rank's tensors in a training step.

A step has a few moments at which memory can peak, and each is added up from what the trainer holds then.
benchmarks/memory_estimate.py compares the result with torch's own tracking of the real step.
"""

from dataclasses import dataclass
from typing import NamedTuple

from finetune_api.facts import ModelFacts

_FP32 = 4
_LOSS_CHUNK_LOGITS = 2**27
_EAGER_QUERY_BLOCK = 512


@dataclass(frozen=True)
class Workload:
    """All that memory depends on, apart from the layout."""

    model: ModelFacts
    lora_rank: int | None
    compute_bytes: int
    """The size of a number in the compute precision."""
    longest: int
    """Tokens in the longest example."""
    eager: bool = False
    """Whether attention builds its scores, a block of queries at a time."""

    @property
    def trainable(self) -> int:
        model = self.model
        if self.lora_rank is None:
            return model.parameters
        projections = 2 * (model.attention_heads + model.key_value_heads) * model.head_size
        llama_like = model.layers * (7 * model.hidden_size + projections + 3 * model.intermediate_size)
        return self.lora_rank * (model.lora_width or llama_like)

    @property
    def weight_bytes(self) -> int:
        return self.trainable * _FP32 + (self.model.parameters * self.compute_bytes if self.lora_rank else 0)

    @property
    def state_bytes(self) -> int:
        """Weights, gradients and moments: what all ranks together hold in any layout."""
        return self.weight_bytes + 3 * _FP32 * self.trainable


class TrainingLayout(NamedTuple):
    shard_size: int
    context_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    keep_gathered: bool = False


class MemoryEstimate(NamedTuple):
    """Bytes on one rank, at the peak."""

    weights: int
    optimizer: int
    """Gradients and AdamW's two moments."""
    activations: int
    buffers: int
    """Gathered weights, unreduced gradients and logits."""

    @property
    def total(self) -> int:
        return sum(self)


def estimate(workload: Workload, layout: TrainingLayout, ranks: int) -> MemoryEstimate:
    trainable, shards = workload.trainable, layout.shard_size
    tokens = max(layout.micro_batch_tokens, -(-workload.longest // layout.context_parallel))
    in_loss, in_block = _activations(workload, layout, tokens)
    at_edges, beside_loss, beside_block = _buffers(workload, layout, tokens, ranks)
    activations, buffers = max((0, at_edges), (in_loss, beside_loss), (in_block, beside_block), key=sum)
    gradients = trainable * _FP32 // (1 if layout.keep_gathered else shards)
    return MemoryEstimate(
        weights=workload.weight_bytes // shards,
        optimizer=gradients + trainable * 2 * _FP32 // shards,
        activations=activations,
        buffers=buffers,
    )


def _activations(workload: Workload, layout: TrainingLayout, tokens: int) -> tuple[int, int]:
    """While the loss is formed, and in the backward pass of the last block."""
    model, width, hidden = workload.model, workload.compute_bytes, workload.model.hidden_size
    # A norm keeps its input in fp32 and its output, and one more copy if its weight is trained.
    norm = hidden * (_FP32 + width * (1 if workload.lora_rank else 2))
    key_and_value = 2 * model.key_value_heads * model.head_size
    attention = norm + (2 * model.attention_heads * model.head_size + key_and_value) * width
    feed_forward = norm + 4 * model.intermediate_size * width
    block = attention + feed_forward
    earlier_blocks = (model.layers - 1) * (hidden * width if layout.activation_checkpointing else block)

    # The last norm's backward pass makes four fp32 temporaries, which is more than the loss itself holds.
    in_loss = (hidden * width if layout.activation_checkpointing else block) + norm + 4 * hidden * _FP32
    collected = key_and_value * layout.context_parallel if layout.context_parallel > 1 else 0
    in_feed_forward = block + 2 * (model.intermediate_size + hidden) * width
    if layout.activation_checkpointing:
        in_feed_forward += collected * width
    # The gradient of the collected keys and values is summed in fp32, from an fp32 copy.
    in_attention = tokens * (attention + collected * (width + 2 * _FP32))
    if workload.eager:
        in_attention += 4 * _FP32 * model.attention_heads * min(_EAGER_QUERY_BLOCK, workload.longest) * workload.longest
    return tokens * (earlier_blocks + in_loss), tokens * earlier_blocks + max(tokens * in_feed_forward, in_attention)


def _buffers(workload: Workload, layout: TrainingLayout, tokens: int, ranks: int) -> tuple[int, int, int]:
    """At the start or end of a micro-batch, beside the loss, and beside a block's backward pass."""
    model, width, shards = workload.model, workload.compute_bytes, layout.shard_size
    head = model.vocabulary_size * model.hidden_size
    root = head * (1 if model.tied_embeddings else 2)
    block = model.largest_block_parameters or max(0, model.parameters - root) // model.layers
    # Shards are gathered into a buffer and copied out. One rank in fp32 uses the weights as they are.
    copies = 2 if shards > 1 else 1 if ranks > 1 or width < _FP32 else 0
    whole = model.parameters * width if layout.keep_gathered else root * width * min(copies, 1)

    rows = max(1, _LOSS_CHUNK_LOGITS // model.vocabulary_size)
    half = width if width < _FP32 else 0
    # A chunk's logits and their gradient are still there while the next chunk's are made.
    logits = min(tokens, 2 * rows) * model.vocabulary_size * (_FP32 + half)
    at_edges = copies * (root + block) * width
    beside_loss = whole + logits
    beside_block = whole + (0 if layout.keep_gathered else copies * block * width)
    if workload.lora_rank is None:
        reduced = root * max(width + _FP32, _FP32 + _FP32 // shards) if copies else 0
        summed = whole + (3 * head if model.tied_embeddings else root) * width
        at_edges = max(at_edges, reduced, summed)
        beside_loss += head * (_FP32 + half)
        beside_block += head * width + block * (width + _FP32 * min(copies, 1))
    return at_edges, beside_loss, beside_block
