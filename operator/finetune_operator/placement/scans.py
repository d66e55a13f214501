"""The sizes of a recurrent layer's convolution and scan on one rank, per token that the rank holds."""

from typing import NamedTuple

from finetune_api.facts import LinearAttentionFacts, MambaFacts, SublayerFacts
from finetune_api.recurrent_heads import rank_heads

MAMBA_STATE_SIZE = 128
"""The usual number of state values for each channel of a Mamba layer. The facts do not record it."""
_MAMBA_HEAD_SIZE = 64


class Scan(NamedTuple):
    """A rank scans its heads for the tokens of all ranks, so these sizes grow if heads are padded or groups copied."""

    layers: int
    heads: int
    inputs: int
    """The channels of the convolution, whose output the scan reads."""
    outputs: int


def scan_of(facts: SublayerFacts, context_parallel: int) -> Scan | None:
    """Returns None if the model has no layer that context parallelism can divide."""
    if facts.linear_attention:
        return linear_attention_scan(facts.linear_attention, context_parallel)
    return mamba_scan(facts.mamba, context_parallel) if facts.mamba else None


def linear_attention_scan(facts: LinearAttentionFacts, context_parallel: int) -> Scan:
    own = rank_heads(facts.value_heads, facts.key_heads, context_parallel)
    heads, key_heads = context_parallel * own.heads, context_parallel * own.groups
    values = heads * facts.value_size
    return Scan(facts.layers, heads, values + 2 * key_heads * facts.key_size, values)


def mamba_scan(facts: MambaFacts, context_parallel: int) -> Scan | None:
    """Returns None for the first Mamba, whose projection has only the scan's input and the gate."""
    if facts.projection_width <= 2 * facts.width:
        return None
    # The facts of earlier releases lack the heads and groups, so those are inferred from the usual sizes.
    all_heads = facts.heads or max(1, facts.width // _MAMBA_HEAD_SIZE)
    shared = max(0, facts.projection_width - 2 * facts.width - all_heads)
    groups = facts.groups or max(1, shared // (2 * MAMBA_STATE_SIZE))
    groups = 1 if all_heads % groups else groups
    own = rank_heads(all_heads, groups, context_parallel)
    heads = context_parallel * own.heads
    outputs = heads * facts.width // all_heads
    return Scan(facts.layers, heads, outputs + context_parallel * own.groups * shared // groups, outputs)
