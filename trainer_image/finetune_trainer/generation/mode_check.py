"""Finds the fastest way to decode a model that gives the log-probabilities of a plain forward pass.

Some models ignore position ids or the padding mask, and some keep state outside their cache. Such a model generates
wrong text without any error, so each way is tried on the miniature, in fp32 on the CPU.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import TOLERANCES, CheckFailed, first_failure, under_test
from finetune_trainer.base.mesh import Axis
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.generation.decoding import DecodingMode
from finetune_trainer.generation.requests import Request
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.packing.documents import Document

# The sequences outgrow the miniature's windows, but stay below the length at which dynamic RoPE would change.
_PROMPT_LENGTHS, _LENGTHS_WITH_IMAGES = (3, 10, 10), (12, 21, 21)
_NEW_TOKENS = (6, 3, 6)
_BATCH_TOKENS = 1024
_FIRST_TOKEN = 7


def find_decoding_mode(miniature: MiniatureCheck | None, attention: str, ranks: Axis) -> tuple[DecodingMode, list[str]]:
    """Collective. Returns the mode for a model that is built with `attention`, and a note if it is not the fastest."""
    implementations = ["sdpa", "eager"] if attention == PACKED_ATTENTION else [attention]
    plainest = DecodingMode(implementations[-1], caches=False, pads=False)
    slow = "Generating without a KV cache, which is slow"
    if miniature is None:
        return plainest, [f"{slow}: the model has no miniature on which to check its cache."]

    def first_right(**settings: bool) -> DecodingMode | str:
        for implementation in implementations:
            mode = DecodingMode(implementation, **settings)
            if not (failure := first_failure(partial(_check, miniature, attention, mode), ranks)):
                return mode
        return str(failure)

    if isinstance(joined := first_right(joins=True), DecodingMode):
        return joined, []
    padded = first_right()
    if isinstance(padded, DecodingMode):
        return padded, []
    unpadded = first_right(pads=False)
    if isinstance(unpadded, DecodingMode):
        return unpadded, [f"Generating in batches of equally long prompts: with padding, {padded}."]
    return plainest, [f"{slow}: with one, {unpadded}."]


def answered(prompt: Document, ids: Sequence[int]) -> Document:
    """Returns the document whose targets are the answer's tokens, with exactly the inputs that generated them."""
    tokens = np.append(prompt.tokens, np.array(ids[:-1], np.int64))
    return replace(prompt, tokens=tokens, targets=np.append(np.full(len(prompt) - 1, IGNORED), ids))


def without_image_tokens(ids: list[int], model: Any) -> list[int]:
    """Truncates an answer after its first image token, which a plain forward pass would take for a missing image."""
    image_token = getattr(model.config, "image_token_id", None)
    return ids[: ids.index(image_token) + 1] if image_token in ids else ids


@torch.no_grad()
def _check(miniature: MiniatureCheck, attention: str, mode: DecodingMode) -> None:
    """Samples two answers to each of three prompts, so that the cache is padded, copied and thinned out."""
    model, stock, images = miniature.model(attention).eval(), miniature.stock.eval(), miniature.images
    if mode.attention == "sdpa" and not model._supports_sdpa:
        raise CheckFailed("it does not support SDPA")
    lengths = _LENGTHS_WITH_IMAGES if images else _PROMPT_LENGTHS
    documents = map(Document.truncated, miniature.documents(seed=1), lengths)
    # All prompts get a common first token, which comes before their images.
    prompts = [replace(prompt, tokens=np.append(_FIRST_TOKEN, prompt.tokens[1:])) for prompt in documents]
    requests = [Request(prompt, count, seeds=(0, 1)) for prompt, count in zip(prompts, _NEW_TOKENS, strict=True)]
    with under_test():
        results = Sampler(model, mode, (), _BATCH_TOKENS, images).sample(requests, temperature=1)
    for request, answers in zip(requests, results, strict=True):
        for answer in answers:
            ids = without_image_tokens(answer.ids, model)
            forward = miniature.architecture.head.stock_forward(stock, [[answered(request.prompt, ids)]], images)
            gap = float((forward.token_logprobs() - torch.tensor(answer.logprobs[: len(ids)])).abs().max())
            if not gap <= TOLERANCES[torch.float32]:
                raise CheckFailed(f"a log-probability is off by {gap:.2g}")
