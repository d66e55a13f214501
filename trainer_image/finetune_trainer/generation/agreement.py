"""Compares what the sampler generated on the device with the trainer's own forward pass.

The decoding mode was checked on a miniature on the CPU. This covers the rest: the real weights, their precision, and
the kernels that only decoding uses.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GRADERS_FIELD
from finetune_api.spec.hardware import Precision
from finetune_trainer.generation.mode_check import answered, without_image_tokens
from finetune_trainer.generation.requests import Answer
from finetune_trainer.model.patches.rope_length import dynamic_rope_threshold, long_rope_threshold
from finetune_trainer.packing.documents import Document

# These limit the mean difference of log-probabilities. A token that was generated from a wrong context is off by
# about 1 or more.
_TOLERANCES: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.25}
_COMPARED_TOKENS = 32


def require_agreement(
    samples: Iterable[tuple[Document, Answer]],
    token_logprobs: Callable[[Document], torch.Tensor],
    model: Any,
    precision: Precision,
) -> None:
    """Raises JobError unless the trainer gives the start of each greedy answer the sampler's log-probabilities."""
    gaps = []
    for prompt, answer in samples:
        ids = without_image_tokens(answer.ids[:_COMPARED_TOKENS], model)
        ids = ids[: comparable_tokens(model, len(prompt))]
        gaps.append(token_logprobs(answered(prompt, ids)) - torch.tensor(answer.logprobs[: len(ids)]))
    gap = float(torch.cat(gaps).abs().mean())
    if not gap <= _TOLERANCES[precision]:
        problem = f"Generating gives other log-probabilities than training does, by {gap:.2g} on average in {precision}"
        advice = "" if precision == "fp32" else "Set runtime.precision to fp32, or remove graders. "
        message = f"{problem}, so its answers cannot be trusted. {advice}Please report this with the model's name."
        raise JobError(Reason.KERNEL_CHECK_FAILED, message, GRADERS_FIELD)


def comparable_tokens(model: Any, prompt_length: int) -> int | None:
    """Returns the length of the longest answer to which one forward pass gives the probabilities that generated it.

    Beyond it, that pass uses other RoPE frequencies than generating did. Most models have no such limit.
    """
    if dynamic_rope := dynamic_rope_threshold(model):
        return max(1, dynamic_rope + 1 - prompt_length)
    long_rope = long_rope_threshold(model)
    return long_rope + 1 - prompt_length if long_rope and prompt_length <= long_rope else None
