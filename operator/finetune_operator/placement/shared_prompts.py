"""What a step saves by computing a prompt once for the answers that were sampled for it."""

import math

from finetune_api.plan import MAX_KEYS_PER_TOKEN
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.workload import Generation, TrainingLayout, Workload


def computed_fraction(workload: Workload, batch: Batch, layout: TrainingLayout, data_groups: int) -> float:
    """Returns the fraction of a step's tokens that is computed. Every pack of a group's answers computes the prompt."""
    generation = _with_long_prompts(workload, batch)
    if generation is None:
        return 1
    answers, answer, length = generation.answers_per_prompt, generation.new_tokens, batch.mean_length
    capacity = layout.micro_batch_tokens * layout.context_parallel
    fitting = min(1 + (capacity - length) // answer, MAX_KEYS_PER_TOKEN * capacity // length)
    # A group is also divided if some ranks would otherwise be idle.
    together = max(1, min(fitting, math.ceil(batch.examples / data_groups)))
    return (math.ceil(answers / together) * (length - answer) + answers * answer) / (answers * length)


def group_tokens(workload: Workload, batch: Batch, context_parallel: int) -> int | None:
    """Returns the micro-batch size that holds the longest prompt with all of its answers, if it is shared."""
    generation = _with_long_prompts(workload, batch)
    if generation is None:
        return None
    answers = generation.answers_per_prompt
    # Context parallelism pads the first sequence to two chunks for each rank, and every later answer to one.
    first = 2 * math.ceil(batch.longest / (2 * context_parallel))
    return first + (answers - 1) * math.ceil(generation.new_tokens / context_parallel)


def _with_long_prompts(workload: Workload, batch: Batch) -> Generation | None:
    """A prompt that is shorter than its answers saves little, and nothing under context parallelism."""
    generation = workload.generation
    is_long = generation is not None and batch.mean_length >= 2 * generation.new_tokens
    return generation if workload.shares_prompts and is_long else None
