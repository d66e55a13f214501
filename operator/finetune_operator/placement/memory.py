"""The peak memory of one rank's tensors in a training step, in an evaluation, and while it generates answers.

In a step, memory peaks in the loss, in a block, between two blocks while gradients are reduced, or at the edges of a
micro-batch, where the embedding is gathered or gets its gradient. Each is added up from what the trainer holds then.
benchmarks/memory_estimate.py compares the result with torch's own tracking of the real step.
"""

from typing import NamedTuple

from finetune_operator.placement.activations import (
    activation_peaks,
    eager_score_bytes,
    inference_bytes_per_token,
    sublayer_memory,
)
from finetune_operator.placement.scans import MAMBA_STATE_SIZE
from finetune_operator.placement.workload import FP32, TrainingLayout, Workload, with_padded_experts

_LOSS_CHUNK_LOGITS = 2**27
_DIVERGENCE_CHUNK_TOKENS = 384
_DIVERGENCE_BYTES_PER_LOGIT = 6 * FP32
"""The divergence holds both models' logits, their log-probabilities and two temporaries."""
_GPU_CONTEXT_BYTES = 2**30
"""What another process takes of a GPU before it holds any tensor."""
_SAMPLER_BYTES_PER_LOGIT = 24
"""The sampler holds an answer's logits, their fp32 copies and the temporaries of drawing from them."""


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


class _TeacherMemory(NamedTuple):
    """What the teacher takes beside `teacher_bytes`. The first two are needed only while it runs."""

    activations: int = 0
    gathered: int = 0
    hidden_states: int = 0
    """Its last hidden states, which wait for the student's."""


def estimate(workload: Workload, layout: TrainingLayout, ranks: int) -> MemoryEstimate:
    """Returns the memory that a layout must have room for: a micro-batch, and one answer to the longest prompt."""
    in_micro_batch = micro_batch_estimate(workload, layout, ranks)
    if workload.generation is None:
        return in_micro_batch
    in_sampler = sampling_estimate(workload, layout, ranks, workload.generation.longest, keep_gathered=False)
    return max(in_micro_batch, in_sampler, key=sum)


def room_needed(workload: Workload, layout: TrainingLayout, ranks: int) -> int:
    """Returns the estimate and, under expert parallelism, room for one layer in which a rank gets extra tokens.

    The estimate assumes even routing. Over many layers, the busy and the idle ones make up for each other.
    """
    total = estimate(workload, layout, ranks).total
    if layout.expert_parallel == 1:
        return total
    *_, experts = sublayer_memory(_as_gathered(workload, layout))
    extra_tokens = _tokens(workload, layout) * (workload.rank_imbalance(layout.expert_parallel) - 1)
    return total + int(extra_tokens * (experts.kept + experts.transient))


def _as_gathered(workload: Workload, layout: TrainingLayout) -> Workload:
    """Returns the workload that sizes a rank's buffers and activations, which has only the experts that it computes."""
    return with_padded_experts(workload, layout.shard_size, layout.expert_parallel)


def _tokens(workload: Workload, layout: TrainingLayout) -> int:
    return max(layout.micro_batch_tokens, workload.longest_per_rank(layout.context_parallel))


def micro_batch_estimate(workload: Workload, layout: TrainingLayout, ranks: int) -> MemoryEstimate:
    """Returns the peak in a training step or, for a job of no steps, in the evaluation of the loss."""
    stored, workload = with_padded_experts(workload, layout.shard_size), _as_gathered(workload, layout)
    tokens = _tokens(workload, layout)
    if not workload.only_evaluates:
        return _step_estimate(stored, workload, layout, ranks, tokens)
    in_block = tokens * inference_bytes_per_token(workload, layout.context_parallel) + eager_score_bytes(workload)
    in_loss = 2 * tokens * workload.model.hidden_size * workload.compute_bytes + _logits(workload, tokens)
    teacher = _teacher_memory(workload, layout, tokens)
    activations = max(in_block, in_loss, _tower_bytes(workload)) + workload.pixel_bytes(tokens)
    activations = max(activations + teacher.hidden_states, teacher.activations + teacher.gathered)
    return _without_gradients(stored, workload, layout, ranks, activations)


def sampling_estimate(
    workload: Workload, layout: TrainingLayout, ranks: int, batch_tokens: int, *, keep_gathered: bool
) -> MemoryEstimate:
    """Returns the peak while the sampler generates a batch, between two steps.

    A layout that keeps the weights gathered through a step does so here too, whatever `keep_gathered` says.
    """
    stored, workload = with_padded_experts(workload, layout.shard_size), _as_gathered(workload, layout)
    if keep_gathered and workload.gathers_blocks(layout, ranks):
        layout = layout._replace(keep_gathered=True)
    return _without_gradients(stored, workload, layout, ranks, _sampler_bytes(workload, ranks, batch_tokens))


def _sampler_bytes(workload: Workload, ranks: int, tokens: int) -> int:
    """Returns the most bytes that a batch takes in the KV cache and in activations.

    The peak is either in the prefill, which computes all prompts at once, or at the last token, when the cache is full.
    """
    model, size, generation = workload.model, workload.compute_bytes, workload.generation
    assert generation is not None, "only a job that generates has a sampler"
    # Long prompts give a batch the most prompt tokens, and short ones the most answers.
    prompt_tokens = tokens * generation.longest_prompt // generation.longest
    answers = min(generation.most_answers(ranks), tokens // (generation.new_tokens + 1))

    # One layer's cache is copied while it grows, and attention repeats its keys and values for every query head.
    cache = (workload.sublayers.attention_layers + 1) * workload.layer_cache_bytes
    cache += 2 * model.attention_heads * model.head_size * size
    # The mask of padding and windows is boolean, and attention converts it to the compute precision.
    per_pair = (2 if model.sliding_window else 1) + size
    # Only eager attention has these. It holds the scores and their softmax, which is in fp32 unless there are sinks.
    if model.softcap or model.sinks:
        per_pair += model.attention_heads * (2 * size + (FP32 if model.softcap else size))
    in_prefill = prompt_tokens * (cache + inference_bytes_per_token(workload) + per_pair * generation.longest_prompt)
    in_prefill += workload.pixel_bytes(prompt_tokens) + _tower_bytes(workload)

    per_answer = _SAMPLER_BYTES_PER_LOGIT * model.vocabulary_size
    per_answer += (workload.sublayers.linear_attention_state or 0) * FP32
    if mamba := workload.sublayers.mamba:
        per_answer += (mamba.layers + 1) * mamba.width * MAMBA_STATE_SIZE * FP32
    return max(in_prefill, tokens * cache) + answers * per_answer


def _without_gradients(
    stored: Workload, workload: Workload, layout: TrainingLayout, ranks: int, activations: int
) -> MemoryEstimate:
    """Returns the peak of a forward pass between steps, when the optimizer's moments are held but no gradients."""
    if workload.gathers_blocks(layout, ranks):
        gathered = _gathered_weights(workload, layout)
        # A block is all-gathered into a buffer before it joins the others.
        in_block = gathered.in_block + (workload.block_bytes if layout.keep_gathered else 0)
        moments = [(0, gathered.at_edges), (activations, in_block + workload.dequantized_bytes)]
        activations, buffers = max(moments, key=sum)
    elif workload.frozen_base:
        buffers = (
            workload.adapter_parameters + workload.master_parameters
        ) * workload.compute_bytes + workload.dequantized_bytes
    else:
        buffers = _weight_copies(workload).in_block
    return MemoryEstimate(_weights(stored, layout), _moments(stored, layout), activations, buffers)


def _weights(workload: Workload, layout: TrainingLayout) -> int:
    reference = workload.trained * FP32 if workload.keeps_reference else 0
    sharded = (workload.weight_bytes + reference) // layout.shard_size + teacher_bytes(workload, layout)
    return sharded + workload.tower_parameters * workload.compute_bytes + reward_model_bytes(workload)


def teacher_bytes(workload: Workload, layout: TrainingLayout) -> int:
    """Returns what a rank always holds of the teacher: its shard and, for the loss, the whole embedding and head."""
    if workload.teacher is None:
        return 0
    teacher, shards = with_padded_experts(workload.teacher, layout.shard_size), layout.shard_size
    return teacher.weight_bytes // shards + (teacher.root_parameters * teacher.compute_bytes if shards > 1 else 0)


def _teacher_memory(workload: Workload, layout: TrainingLayout, tokens: int) -> _TeacherMemory:
    if workload.teacher is None:
        return _TeacherMemory()
    teacher, size = with_padded_experts(workload.teacher, layout.shard_size), workload.compute_bytes
    activations = tokens * inference_bytes_per_token(teacher, layout.context_parallel) + eager_score_bytes(teacher)
    hidden_states = tokens * teacher.model.hidden_size * size
    # FSDP holds a block, the buffer that it was copied out of, and the buffer of the next block.
    gathered = 3 * teacher.block_bytes if layout.shard_size > 1 else 0
    return _TeacherMemory(activations, gathered, hidden_states)


def reward_model_bytes(workload: Workload) -> int:
    """Returns what the graders' models take of a rank's device.

    Each has a process of its own, with which the rank cannot share freed memory, so their activations always count.
    """
    models, generation, size = workload.reward_models, workload.generation, workload.compute_bytes
    if models is None or generation is None:
        return 0
    scores = models.eager_heads * generation.longest**2 * (2 * size + FP32)
    contexts = 0 if workload.on_cpu else models.count * _GPU_CONTEXT_BYTES
    return (models.parameters + generation.longest * models.activation_width) * size + scores + contexts


def _moments(workload: Workload, layout: TrainingLayout) -> int:
    return 2 * workload.trained * FP32 // layout.shard_size


def _tower_bytes(workload: Workload) -> int:
    return workload.images.tower_values * workload.compute_bytes if workload.images else 0


def _step_estimate(
    stored: Workload, workload: Workload, layout: TrainingLayout, ranks: int, tokens: int
) -> MemoryEstimate:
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
        moments.append((_tower_bytes(workload), buffers.at_edges))
    if workload.teacher:
        teacher = _teacher_memory(workload, layout, tokens)
        moments = [(own + teacher.hidden_states, held) for own, held in moments]
        # The teacher runs first, when the student holds no activations but may hold copies of its weights.
        moments.append((teacher.activations, teacher.gathered + buffers.in_block))
    peak_activations, peak_buffers = max(moments, key=sum)

    gradients = workload.trained * FP32 if layout.keep_gathered else stored.trained * FP32 // layout.shard_size
    return MemoryEstimate(
        weights=_weights(stored, layout),
        optimizer=gradients + _moments(stored, layout),
        activations=peak_activations + workload.pixel_bytes(tokens),
        buffers=peak_buffers,
    )


def _logits(workload: Workload, tokens: int) -> int:
    """Returns the bytes of one chunk of logits and their gradient. Without the fused loss there is an fp32 copy too."""
    if workload.scores_sequences:
        return 0
    vocabulary = workload.model.vocabulary_size
    if workload.teacher:
        rows = min(tokens, max(1, _LOSS_CHUNK_LOGITS // vocabulary // 2), _DIVERGENCE_CHUNK_TOKENS)
        return rows * max(vocabulary, workload.teacher.model.vocabulary_size) * _DIVERGENCE_BYTES_PER_LOGIT
    rows = min(tokens, max(1, _LOSS_CHUNK_LOGITS // vocabulary))
    bytes_per_logit = 2 * workload.compute_bytes + (FP32 if workload.on_cpu else 0)
    return rows * vocabulary * bytes_per_logit


def _buffers(workload: Workload, layout: TrainingLayout, ranks: int) -> _Buffers:
    model, size = workload.model, workload.compute_bytes
    part = workload.trained_part
    # These four count only the parameters that get a gradient.
    head, embedding = workload.head_parameters * part.head, model.vocabulary_size * model.hidden_size * part.embedding
    root, block = workload.trained_root_parameters, part.block_parameters
    is_tied = model.tied_embeddings and not workload.scores_sequences

    if workload.lora_rank and layout.shard_size == 1 and not part.parameters:
        if not workload.uses_fsdp(layout, ranks):
            return _weight_copies(workload)
        # The frozen base is used in place. The adapters have a copy and a gradient in the compute precision.
        adapters = 2 * workload.trained * size
        return _Buffers(adapters + 2 * workload.trained * FP32, adapters, adapters)
    uses_fsdp = workload.uses_fsdp(layout, ranks)
    weights = (
        _gathered_weights(workload, layout) if workload.gathers_blocks(layout, ranks) else _weight_copies(workload)
    )
    if workload.lora_rank and not part.parameters:
        return weights
    if uses_fsdp and not workload.gathers_blocks(layout, ranks):
        root, block = workload.trained, 0  # All trained weights are one unit, whose gradients are reduced together.

    # The head's gradient is summed over the chunks in fp32, from products in the compute precision.
    in_loss = head * (FP32 + size if workload.half_precision else FP32)
    # With tied embeddings, the head's gradient is held until the embedding's is ready, and the two are added into a
    # third tensor.
    tied_gradients = 3 * head * size
    if not uses_fsdp:
        in_embedding = tied_gradients if is_tied else embedding * size
        in_embedding = max(in_embedding, min(root, workload.per_layer_parameters) * size)
        waiting = head * size if is_tied else 0
        return _Buffers(weights.at_edges + in_embedding, weights.in_loss + in_loss, weights.in_block + waiting)

    # FSDP copies a unit's gradients into one fp32 buffer, which it then reduces into this rank's shard.
    reducing_root = root * max(size + FP32, FP32 + FP32 // layout.shard_size)
    if not workload.gathers_blocks(layout, ranks):
        reducing_root = root * FP32  # A single shard is the gradient itself, which is counted already.
    in_embedding = tied_gradients if is_tied else root * size
    in_block = weights.in_block + head * size
    return _Buffers(
        at_edges=max(weights.at_edges, reducing_root, weights.in_loss + in_embedding),
        in_loss=weights.in_loss + in_loss,
        in_block=in_block + _expert_gradient_bytes(workload),
        reduction=block * FP32,
        # The block's gradients have taken the place of its gathered weights.
        between_blocks=in_block + block * FP32,
    )


def _expert_gradient_bytes(workload: Workload) -> int:
    """Returns the gradients of one layer's experts, which are complete while the layer still holds its widest rows."""
    experts = workload.sublayers.experts
    if experts is None or workload.lora_rank or not workload.trained_part.feed_forward:
        return 0
    if workload.has_one_sublayer_per_block:  # The block that is being reduced then has no experts, which leaves room.
        return 0
    return experts.parameters // experts.layers // workload.expert_parallel * workload.compute_bytes


def _weight_copies(workload: Workload) -> _Buffers:
    """Returns the buffers of a rank without FSDP, which copies the trained weights if it computes in half precision."""
    masters = workload.master_parameters + workload.adapter_parameters
    copies = masters * workload.compute_bytes if workload.half_precision else 0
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
