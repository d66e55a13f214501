"""Generates the model's greedy answers to the held-out prompts, on all ranks together."""

import logging
import time

import numpy as np
import torch

from finetune_trainer.base.mesh import Axis
from finetune_trainer.generation.agreement import require_agreement
from finetune_trainer.generation.requests import Answer, Request, prompt_document
from finetune_trainer.generation.sampler import GREEDY
from finetune_trainer.packing.documents import Document
from finetune_trainer.training.generation import Generation
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_COMPARED_ANSWERS = 4


def held_out_answers(trainer: Trainer, generation: Generation, peers: Axis, step: int) -> list[Answer]:
    """Collective. Returns every row's answer. Raises Interrupted on all ranks if a signal ends the work."""
    assert generation.spec.generation is not None
    started, limit = time.monotonic(), generation.spec.generation.max_new_tokens
    prompts = _prompts(trainer)
    requests = [Request(prompt, max(1, min(limit, generation.context - len(prompt)))) for prompt in prompts]
    answers = [answer for (answer,) in generation.builtin.sample(requests, GREEDY, step).answers]
    if not all(np.isfinite(answer.logprobs).all() for answer in answers):
        problem = f"At step {step} the logits of a generated answer are not finite."
        raise trainer.engine.non_finite(problem, updates=step)
    _compare_with_training(list(zip(prompts, answers, strict=True)), trainer, peers)
    tokens, seconds = sum(len(answer.ids) for answer in answers), time.monotonic() - started
    log.info("generated %s tokens for %s held-out prompts in %.1f s", f"{tokens:,}", f"{len(answers):,}", seconds)
    return answers


def _prompts(trainer: Trainer) -> list[Document]:
    rows, examples, image_feed = trainer.prepared.held_out_rows, trainer.prepared.eval, trainer.image_feed
    assert examples is not None
    prompts = [prompt_document(row.prompt_ids) for row in rows]
    if image_feed is None:
        return prompts
    return [image_feed.attach(own, examples.images_of(row.example)) for own, row in zip(prompts, rows, strict=True)]


def _compare_with_training(samples: list[tuple[Document, Answer]], trainer: Trainer, peers: Axis) -> None:
    """Compares a few answers, from the longest prompt to the shortest, which has the most padding."""
    engine, longest_first = trainer.engine, sorted(samples, key=lambda sample: -len(sample[0]))
    places = np.unique(np.linspace(0, len(samples) - 1, _COMPARED_ANSWERS, dtype=int)).tolist()

    def token_logprobs(document: Document) -> torch.Tensor:
        # Every rank judges by rank 0's values, because they save a checkpoint together if the check fails.
        return peers.broadcast(engine.token_logprobs([document]))

    compared = [longest_first[place] for place in places]
    require_agreement(compared, token_logprobs, engine.build.hf_model, engine.precision)
