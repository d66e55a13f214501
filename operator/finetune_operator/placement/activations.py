"""Estimates a micro-batch's activation memory, from what each kind of sublayer saves per token for backward."""

from functools import lru_cache
from typing import NamedTuple

from finetune_api.facts import LinearAttentionFacts, MambaFacts
from finetune_operator.placement.scans import Scan, linear_attention_scan, mamba_scan, scan_of
from finetune_operator.placement.workload import FP32, TrainingLayout, Workload

_EAGER_QUERY_BLOCK = 512
_SMALL_TENSORS = 1.02
"""A factor for tensors too small to list: softmax statistics, routing, RoPE tables and LoRA's low-rank products."""

# For each activation function, how many tensors of the feed-forward's width are kept, its output included, and how
# many more exist while it runs forward or backward. The gated activation is fused.
_DENSE_TENSORS = {"gated": (3, 2), "clamped": (7, 3), "relu2": (2, 3), "other": (4, 2)}
_INFERENCE_TENSORS = {"gated": 3, "clamped": 7, "relu2": 3, "other": 3}
"""How many tensors of the feed-forward's width exist at once when nothing is kept for a backward pass."""
_EXCHANGED_COPIES = 5
"""Under expert parallelism a row is received, computed, sent back, unsorted and weighted, each into a new tensor."""
_UNFUSED_SCAN_TENSORS = 24
"""The peak of transformers' own scans, which run without the GPU kernels, in fp32 tensors of the layer's width."""
_DELTA_RULE_CHUNK = 64


class ActivationPeaks(NamedTuple):
    in_loss: int
    in_last_block: int
    """The peak while the last block runs, when all earlier blocks still hold their saved activations."""
    in_earlier_block: int
    """The peak in the backward pass of the block before the last."""
    between_blocks: int
    """The peak after the backward pass of the last block."""


class _PerToken(NamedTuple):
    in_loss: int
    in_feed_forward: int
    in_attention: int
    kept: int
    """The bytes that all blocks together save for the backward pass."""
    kept_by_last_block: int


class Sublayer(NamedTuple):
    """The number of sublayers of one kind, and the bytes that one of them needs per token."""

    layers: int = 0
    kept: int = 0
    """The bytes that are kept from the forward pass until the backward pass."""
    transient: int = 0
    """The further bytes that are needed only while the sublayer runs."""


def activation_peaks(workload: Workload, layout: TrainingLayout, tokens: int) -> ActivationPeaks:
    if layout.recomputed_percent is None:
        return _peaks(workload, layout, tokens)
    # By the time that the backward pass reaches the recomputed blocks, the other blocks have freed their activations.
    in_recomputed_blocks = _peaks(workload, layout._replace(recomputed_percent=None), tokens)
    return ActivationPeaks(*map(max, _peaks(workload, layout, tokens), in_recomputed_blocks))


def sublayer_memory(workload: Workload, context_parallel: int = 1) -> tuple[Sublayer, Sublayer, Sublayer, Sublayer]:
    """Returns the memory of attention, recurrent layers, dense feed-forward layers and experts, in that order."""
    mixers = _attention(workload, context_parallel), _recurrent(workload, context_parallel)
    return *mixers, _dense(workload), _experts(workload)


def inference_bytes_per_token(workload: Workload, context_parallel: int = 1) -> int:
    """Returns the peak activations per token of a forward pass without gradients, which holds one sublayer's."""
    model, facts, size = workload.model, workload.sublayers, workload.compute_bytes
    hidden, tensors = model.hidden_size, _INFERENCE_TENSORS[facts.activation]
    # RoPE makes three temporaries of the size of the queries.
    attention = (4 * model.attention_heads + 2 * model.key_value_heads) * model.head_size * size
    norm = 3 * hidden * FP32
    peaks = [attention + gathered_kv_bytes(workload, context_parallel), norm]
    if facts.dense_layers:
        peaks.append(tensors * facts.dense_width * size)
    if experts := facts.experts:
        routed = _in_second_matmul(workload, experts.width)
        if workload.expert_parallel > 1:
            routed = max(routed + hidden, _EXCHANGED_COPIES * hidden)
        peaks.append(max(experts.per_token * routed, tensors * experts.shared_width) * size)
    if scan := scan_of(facts, context_parallel):
        in_scan = (_UNFUSED_SCAN_TENSORS if workload.on_cpu else 2) * scan.outputs * FP32
        # Context parallelism holds the inputs twice, for this rank's tokens and for its heads.
        inputs = (2 + (context_parallel > 1)) * scan.inputs
        peaks.append((inputs + 4 * scan.outputs) * size + in_scan)
    elif mamba := facts.mamba:
        in_scan = (_UNFUSED_SCAN_TENSORS if workload.on_cpu else 2) * mamba.width * FP32
        peaks.append(context_parallel * (2 * (mamba.projection_width + mamba.width) * size + in_scan))
    # The embeddings, the block's input, the residual stream and the sublayer's normalized input are held throughout.
    return int((4 * hidden * size + max(peaks)) * _SMALL_TENSORS)


def eager_score_bytes(workload: Workload) -> int:
    """Returns the bytes of the scores that the trainer's eager attention holds for one block of queries."""
    if not workload.eager:
        return 0
    return 4 * FP32 * workload.model.attention_heads * min(_EAGER_QUERY_BLOCK, workload.longest) * workload.longest


def _peaks(workload: Workload, layout: TrainingLayout, tokens: int) -> ActivationPeaks:
    # The shard size and the micro-batch size do not matter here, so they are normalized to get more cache hits.
    per_token = _per_token(workload, layout._replace(shard_size=1, micro_batch_tokens=1, keep_gathered=False))
    scores = eager_score_bytes(workload)
    in_last_block = max(tokens * per_token.in_feed_forward, tokens * per_token.in_attention + scores)
    kept, freed = tokens * per_token.kept, tokens * per_token.kept_by_last_block
    return ActivationPeaks(tokens * per_token.in_loss, in_last_block, in_last_block - freed, kept - freed)


@lru_cache(maxsize=4096)
def _per_token(workload: Workload, layout: TrainingLayout) -> _PerToken:
    model, context_parallel = workload.model, layout.context_parallel
    residual = model.hidden_size * workload.compute_bytes
    attention, recurrent, dense, experts = sublayers = sublayer_memory(workload, context_parallel)
    norms = workload.sublayers.norm_width * _bytes_per_normalized_value(workload)
    feed_forward = max(dense, experts, key=lambda sublayer: sublayer.kept + sublayer.transient)

    # A recomputed block keeps only its input.
    recomputed_blocks = workload.recomputed_blocks(layout)
    plain_blocks = model.layers - recomputed_blocks
    in_plain_blocks = norms * plain_blocks // model.layers
    in_plain_blocks += sum((kind.layers - layout.recomputed(kind.layers)) * kind.kept for kind in sublayers)
    # Blocks before the first trained weight keep nothing. They are the first ones, as the recomputed blocks are.
    in_backward = max(1, workload.trained_part.backward_layers)
    kept = in_plain_blocks * min(plain_blocks, in_backward) // max(1, plain_blocks)
    kept += min(recomputed_blocks, max(0, in_backward - plain_blocks)) * residual

    if plain_blocks:
        kept_by_last_block = in_plain_blocks // plain_blocks
        # The last feed-forward layer has freed what it kept before the backward pass reaches a token mixer.
        in_feed_forward = kept + max(feed_forward.transient, recurrent.transient - feed_forward.kept)
        in_attention = kept - feed_forward.kept + attention.transient
        # If all blocks of a kind are recomputed, one of them may be the last block, and run again while all other
        # activations are still held.
        for kind in sublayers:
            if layout.recomputed(kind.layers) == kind.layers:
                in_feed_forward = max(in_feed_forward, kept + kind.kept + kind.transient)
    else:
        kept_by_last_block = residual
        # Every block is recomputed, one at a time.
        shared = kept + norms // model.layers
        in_attention = shared + attention.kept + attention.transient
        in_recurrent = shared + recurrent.kept + recurrent.transient
        in_feed_forward = shared + feed_forward.kept + feed_forward.transient
        if not workload.has_one_sublayer_per_block:
            in_feed_forward += max(attention.kept + gathered_kv_bytes(workload, context_parallel), recurrent.kept)
        in_feed_forward = max(in_feed_forward, in_recurrent)

    # The loss adds the last norm's input and output, the hidden states of the trained tokens, and their gradient.
    in_loss = kept + 4 * residual
    if workload.on_cpu:
        in_loss += 4 * model.hidden_size * FP32  # An unfused norm's backward pass makes four fp32 temporaries.
    sizes = in_loss, in_feed_forward, in_attention, kept, kept_by_last_block
    return _PerToken(*(int(size * _SMALL_TENSORS) for size in sizes))


def _bytes_per_normalized_value(workload: Workload) -> int:
    """Returns the bytes that a norm saves for each input value.

    A fused norm saves its input. An unfused one saves it in fp32, and also its result if its weight is trained.
    """
    if not (workload.on_cpu and workload.half_precision):
        return workload.compute_bytes
    return FP32 if workload.lora_rank else FP32 + workload.compute_bytes


def _attention(workload: Workload, context_parallel: int) -> Sublayer:
    model, size = workload.model, workload.compute_bytes
    if not workload.sublayers.attention_layers:
        return Sublayer()
    projections = 2 * (model.attention_heads + model.key_value_heads) * model.head_size
    gradients = (projections + model.hidden_size) * size
    if workload.sublayers.gated_attention:  # The gate is kept before and after its sigmoid, and so is the product.
        projections += 3 * model.attention_heads * model.head_size
    # The gradient of the all-gathered keys and values is summed in fp32, from an fp32 copy.
    gathered = gathered_kv_bytes(workload, context_parallel)
    gathered += 2 * FP32 * gathered // size
    return Sublayer(workload.sublayers.attention_layers, (model.hidden_size + projections) * size, gradients + gathered)


def gathered_kv_bytes(workload: Workload, context_parallel: int) -> int:
    """Returns the bytes of keys and values that context parallelism all-gathers, per token of this rank."""
    if context_parallel == 1:
        return 0
    return 2 * workload.model.key_value_heads * workload.model.head_size * context_parallel * workload.compute_bytes


def _dense(workload: Workload) -> Sublayer:
    facts = workload.sublayers
    return _feed_forward(workload, facts.dense_layers, facts.dense_width) if facts.dense_layers else Sublayer()


def _feed_forward(workload: Workload, layers: int, width: int) -> Sublayer:
    hidden, size, activation = workload.model.hidden_size, workload.compute_bytes, workload.sublayers.activation
    if activation == "gated" and workload.on_cpu:
        activation = "other"
    kept, transient = _DENSE_TENSORS[activation]
    if not workload.trained_part.feed_forward:  # A frozen matmul does not keep its input.
        return Sublayer(layers, (kept - 1) * width * size, (2 * hidden + (transient + 1) * width) * size)
    return Sublayer(layers, (hidden + kept * width) * size, (2 * hidden + transient * width) * size)


def _experts(workload: Workload) -> Sublayer:
    """Returns the memory of a mixture-of-experts layer.

    For each of a token's experts the trainer saves the activation's input and, unless the experts are frozen, its
    output. Copies of the hidden size exist only while the layer runs.
    """
    experts = workload.sublayers.experts
    if experts is None:
        return Sublayer()
    hidden, size = workload.model.hidden_size, workload.compute_bytes
    projected = _projected_width(workload, experts.width)
    is_frozen = (workload.lora_rank and not workload.adapts_experts) or not workload.trained_part.feed_forward
    kept = projected + (0 if is_frozen else experts.width)
    # Memory peaks either in the second matmul, or in the activation's backward pass.
    peak = max(_in_second_matmul(workload, experts.width), 2 * projected + experts.width)
    if workload.expert_parallel > 1:
        # A step peaks in recomputation or the backward pass, neither of which makes the weighted rows.
        peak = max(peak + hidden, kept + (_EXCHANGED_COPIES - 1) * hidden)
        kept += hidden if is_frozen else 2 * hidden  # The rows that come back, and those that were received.
    shared = _feed_forward(workload, experts.layers, experts.shared_width)
    transient = max(shared.transient, 2 * hidden * size + experts.per_token * (peak - kept) * size)
    return Sublayer(experts.layers, shared.kept + experts.per_token * kept * size, transient)


def _projected_width(workload: Workload, width: int) -> int:
    """Returns the output width of an expert's first matrix, which includes the gate if there is one."""
    return width if workload.sublayers.activation == "relu2" else 2 * width


def _in_second_matmul(workload: Workload, width: int) -> int:
    """Returns the values that an expert holds for a token then.

    torch's matmul also copies up to 256 MiB of its output to unsort it, which matters only at a CPU's sizes.
    """
    return _projected_width(workload, width) + width + (2 if workload.on_cpu else 1) * workload.model.hidden_size


def _recurrent(workload: Workload, context_parallel: int) -> Sublayer:
    facts = workload.sublayers
    if facts.linear_attention:
        return _linear_attention(workload, facts.linear_attention, context_parallel)
    if facts.mamba is None:
        return Sublayer()
    if context_parallel > 1 and (scan := mamba_scan(facts.mamba, context_parallel)):
        return _divided_mamba(workload, facts.mamba, scan)
    return _whole_mamba(workload, facts.mamba, context_parallel)


def _linear_attention(workload: Workload, facts: LinearAttentionFacts, context_parallel: int) -> Sublayer:
    """Returns the memory of a gated delta-rule layer, with the kernels of flash-linear-attention."""
    hidden, size, width = workload.model.hidden_size, workload.compute_bytes, facts.value_heads * facts.value_size
    scan = linear_attention_scan(facts, context_parallel)
    # The convolution and the scan each save their inputs, and the scan also a triangular matrix for each chunk. The
    # gated norm saves its two inputs, and the output projection a third tensor of that width.
    kept = hidden + 2 * scan.inputs + scan.heads * _DELTA_RULE_CHUNK + 3 * width
    # The backward pass holds each chunk's state and its gradient, and three tensors each like the keys and the values.
    per_head = 2 * facts.key_size * facts.value_size // _DELTA_RULE_CHUNK + 3 * (facts.key_size + facts.value_size)
    gradients = hidden + scan.inputs + scan.outputs + width
    return Sublayer(facts.layers, kept * size, (scan.heads * per_head + gradients - 3 * width) * size)


def _divided_mamba(workload: Workload, mamba: MambaFacts, scan: Scan) -> Sublayer:
    """Returns the memory of a Mamba-2 layer under context parallelism, where its kernels run one after the other."""
    hidden, size = workload.model.hidden_size, workload.compute_bytes
    # The gated norm saves its two inputs. LoRA does not adapt the output projection, which then saves nothing.
    after_scan = (2 if workload.lora_rank else 3) * mamba.width
    kept = hidden + 2 * scan.inputs + scan.outputs + after_scan
    transient = hidden + scan.inputs + mamba.width - after_scan
    return Sublayer(mamba.layers, kept * size, transient * size + _mamba_states(scan.outputs, size))


def _whole_mamba(workload: Workload, mamba: MambaFacts, context_parallel: int) -> Sublayer:
    """Returns the memory of a Mamba layer that is not divided.

    mamba-ssm's fused kernel saves its input and the scan's output, and recomputes the rest.
    """
    hidden, size = workload.model.hidden_size, workload.compute_bytes
    kept = (hidden + mamba.projection_width + mamba.width) * size
    transient = (hidden + 3 * mamba.projection_width + mamba.width) * size + _mamba_states(mamba.width, size)
    if context_parallel == 1:
        return Sublayer(mamba.layers, kept, transient)
    # Under context parallelism every rank scans each whole example, so it saves only its own input and repeats the scan
    # in the backward pass.
    return Sublayer(mamba.layers, hidden * size, context_parallel * (kept + transient))


def _mamba_states(width: int, size: int) -> int:
    """Each chunk has a state and a gradient, in both precisions. A chunk is assumed to be as long as a state."""
    return 2 * width * (FP32 + size)
