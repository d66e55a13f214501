"""Chooses how many answers each rank generates at once, and explains the choice."""

import bisect
import math
from typing import NamedTuple

from finetune_api.plan import Sampling
from finetune_operator.placement.layouts import Sizing
from finetune_operator.placement.memory import MemoryEstimate, sampling_estimate
from finetune_operator.placement.quantities import count, gib
from finetune_operator.placement.sizing import FRACTION_AFTER_OOM, FRACTION_WITH_HEADROOM
from finetune_operator.placement.workload import Generation, Workload

_MAX_GPU_BATCH_TOKENS = 131_072
_MAX_CPU_BATCH_TOKENS = 8192
"""A CPU is busy with a few dozen answers, so a larger batch would only take memory from the rest of the node."""
_SENSIBLE_ANSWERS = 4
"""The fewest answers in a batch that make it worth keeping the whole weights on each rank."""


class SamplerSizing(NamedTuple):
    settings: Sampling
    estimate: MemoryEstimate


def size_sampler(
    workload: Workload, sizing: Sizing, out_of_memory: int = 0, failed: SamplerSizing | None = None
) -> SamplerSizing | None:
    """Returns the largest useful batch that fits beside the training state, or None if nothing is generated.

    The batch always holds one answer to the longest prompt, because the layout was chosen with room for that. `failed`
    is the sampler of the plan that ran out of memory.
    """
    generation = workload.generation
    if generation is None:
        return None
    allocation, layout, _ = sizing
    budget = allocation.budget * FRACTION_WITH_HEADROOM * FRACTION_AFTER_OOM**out_of_memory
    most_tokens = _MAX_CPU_BATCH_TOKENS if workload.on_cpu else _MAX_GPU_BATCH_TOKENS
    if failed:
        most_tokens = min(most_tokens, failed.settings.batch_tokens // 2)
    most_answers = max(1, min(generation.most_answers(allocation.ranks), most_tokens // generation.longest))

    def sized(answers: int, keep_gathered: bool) -> SamplerSizing:
        settings = Sampling(batch_tokens=answers * generation.longest, keep_gathered=keep_gathered)
        peak = sampling_estimate(workload, layout, allocation.ranks, settings.batch_tokens, keep_gathered=keep_gathered)
        return SamplerSizing(settings, peak)

    def fitting_answers(keep_gathered: bool) -> int:
        choices = range(1, most_answers + 1)
        return bisect.bisect_right(choices, budget, key=lambda answers: sized(answers, keep_gathered).estimate.total)

    answers = fitting_answers(keep_gathered=True)
    is_whole_anyway = layout.keep_gathered or not workload.gathers_blocks(layout, allocation.ranks)
    if is_whole_anyway or answers >= min(_SENSIBLE_ANSWERS, most_answers):
        return sized(max(1, answers), keep_gathered=True)
    return sized(max(1, fitting_answers(keep_gathered=False)), keep_gathered=False)


def batches_for(answers: int, generation: Generation, sampling: Sampling) -> int:
    """Returns the number of batches in which a rank generates so many answers."""
    return math.ceil(answers / (sampling.batch_tokens // generation.longest))


def sampling_reasons(workload: Workload, sizing: Sizing, sampler: SamplerSizing | None) -> list[str]:
    generation = workload.generation
    if generation is None or sampler is None:
        return []
    settings, peak = sampler
    reasons = [
        f"generation: each rank needs about {gib(peak.total)}, of which the KV cache and activations take "
        f"{gib(peak.activations)}, for batches of {settings.batch_tokens:,} tokens; that is "
        f"{count(settings.batch_tokens // generation.longest, 'answer')} of up to {generation.new_tokens:,} tokens "
        f"to prompts of {generation.longest_prompt:,}"
    ]
    if not settings.keep_gathered:
        action = "gathered" if sizing.layout.shard_size > 1 else "cast to half precision"
        remedy = "use GPUs with more memory" if workload.frozen_base else "use more or larger GPUs, set lora"
        reasons.append(
            f"generation is slow: the whole weights ({gib(workload.base_bytes)}) leave no room for a batch of answers, "
            f"so each block is {action} again for every token; for more speed, "
            f"{'use nodes with more memory' if workload.on_cpu else remedy}, or lower generation.maxNewTokens"
        )
    return reasons
