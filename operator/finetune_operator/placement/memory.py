"""The peak memory of one rank's tensors in a training step.

Memory peaks in the loss, in a block, between two blocks while gradients are reduced, or at the edges of a micro-batch,
where the embedding is gathered or gets its gradient. Each of these is added up from what the trainer holds then.
benchmarks/memory_estimate.py compares the result with torch's own tracking of the real step.
"""

from typing import NamedTuple

from finetune_operator.placement.activations import activation_peaks
from finetune_operator.placement.workload import FP32, TrainingLayout, Workload, with_padded_experts

_LOSS_CHUNK_LOGITS = 2**27


class MemoryEstimate(NamedTuple):
    """Bytes on one rank, at the peak."""

    weights: int
    optimizer: int
    """Gradients and AdamW's two moments."""
    activations: int
    buffers: int
    """Gathered or half-precision copies of weights, unreduced gradients and logits."""

    @property
    def total(self) -> int:
        return sum(self)


class _Buffers(NamedTuple):
    at_edges: int
    in_loss: int
    in_block: int
    reduction: int = 0
    """The fp32 buffer of one block's gradients, which FSDP holds until those of the block before it are ready."""
    between_blocks: int = 0


def estimate(workload: Workload, layout: TrainingLayout, ranks: int) -> MemoryEstimate:
    workload = with_padded_experts(workload, layout.shard_size)
    tokens = max(layout.micro_batch_tokens, workload.longest_per_rank(layout.context_parallel))
    activations = activation_peaks(workload, layout, tokens)
    buffers = _buffers(workload, layout, ranks)
    moments = [
        (0, buffers.at_edges),
        (activations.in_loss, buffers.in_loss + _logits(workload, tokens)),
        (activations.in_last_block, buffers.in_block + workload.dequantized_bytes),
        (activations.in_earlier_block, buffers.in_block + workload.dequantized_bytes + buffers.reduction),
        (activations.between_blocks, buffers.between_blocks),
    ]
    if workload.images:  # The vision tower runs before the first block, and saves no activations.
        moments.append((workload.images.tower_values * workload.compute_bytes, buffers.at_edges))
    peak_activations, peak_buffers = max(moments, key=sum)

    gradients = workload.trained * FP32
    if not layout.keep_gathered:
        gradients //= layout.shard_size
    return MemoryEstimate(
        weights=workload.weight_bytes // layout.shard_size + workload.tower_parameters * workload.compute_bytes,
        optimizer=gradients + 2 * workload.trained * FP32 // layout.shard_size,
        activations=peak_activations + workload.pixel_bytes(tokens),
        buffers=peak_buffers,
    )


def _logits(workload: Workload, tokens: int) -> int:
    """Returns the bytes of one chunk of logits and their gradient. Without the fused loss there is an fp32 copy too."""
    vocabulary = workload.model.vocabulary_size
    rows = min(tokens, max(1, _LOSS_CHUNK_LOGITS // vocabulary))
    bytes_per_logit = 2 * workload.compute_bytes + (FP32 if workload.on_cpu else 0)
    return rows * vocabulary * bytes_per_logit


def _buffers(workload: Workload, layout: TrainingLayout, ranks: int) -> _Buffers:
    model, size = workload.model, workload.compute_bytes
    head = model.vocabulary_size * model.hidden_size
    root = workload.root_parameters
    block = workload.block_parameters

    if workload.lora_rank and layout.shard_size == 1:
        # The frozen base is used in place. The adapters have a copy and a gradient in the compute precision.
        adapters = 2 * workload.trained * size
        return _Buffers(adapters + 2 * workload.trained * FP32, adapters, adapters)
    uses_fsdp = workload.uses_fsdp(layout, ranks)
    weights = _gathered_weights(workload, layout) if uses_fsdp else _weight_copies(workload)
    if workload.lora_rank:
        return weights

    # The head's gradient is summed over the chunks in fp32, from products in the compute precision.
    in_loss = head * (FP32 + size if workload.half_precision else FP32)
    # With tied embeddings, the head's gradient is held until the embedding's is ready, and the two are added into a
    # third tensor.
    tied_gradients = 3 * head * size
    if not uses_fsdp:
        in_embedding = tied_gradients if model.tied_embeddings else head * size
        waiting = head * size if model.tied_embeddings else 0
        return _Buffers(weights.at_edges + in_embedding, weights.in_loss + in_loss, weights.in_block + waiting)

    # FSDP copies a unit's gradients into one fp32 buffer, which it then reduces into this rank's shard.
    reducing_root = root * max(size + FP32, FP32 + FP32 // layout.shard_size)
    in_embedding = tied_gradients if model.tied_embeddings else root * size
    in_block = weights.in_block + head * size
    return _Buffers(
        at_edges=max(weights.at_edges, reducing_root, weights.in_loss + in_embedding),
        in_loss=weights.in_loss + in_loss,
        in_block=in_block,
        reduction=block * FP32,
        # The block's gradients have taken the place of its gathered weights.
        between_blocks=in_block + block * FP32,
    )


def _weight_copies(workload: Workload) -> _Buffers:
    """Returns the buffers of a rank without FSDP, which copies all weights if it computes in half precision."""
    copies = workload.model.parameters * workload.compute_bytes if workload.half_precision else 0
    return _Buffers(copies, copies, copies)


def _gathered_weights(workload: Workload, layout: TrainingLayout) -> _Buffers:
    root, block = workload.root_parameters * workload.compute_bytes, workload.block_bytes
    # With several shards, FSDP all-gathers into a buffer and copies out of it. A single shard is only cast.
    copies = 2 if layout.shard_size > 1 else 1
    at_edges = copies * (root + block)
    if layout.keep_gathered:
        whole = workload.base_bytes
        return _Buffers(max(at_edges, whole), whole, whole)
    # The next block is gathered while one runs. Where blocks of different kinds alternate, only one of them is large.
    gathered_blocks = 1 if workload.has_one_sublayer_per_block else copies
    return _Buffers(at_edges, root, root + gathered_blocks * block)
