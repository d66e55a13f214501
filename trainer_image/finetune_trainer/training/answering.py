"""Generates the model's greedy answers to the held-out prompts, on all ranks together."""

import logging
import time
from collections.abc import Callable

import numpy as np
import torch

from finetune_api.spec.training import LONGEST_EXAMPLE
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.data.tokenizer import declared_stop_ids
from finetune_trainer.generation.agreement import require_agreement
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.requests import Answer, Request, prompt_document
from finetune_trainer.generation.sampler import GREEDY, Sampler
from finetune_trainer.generation.training_model import generate_with_trained_weights
from finetune_trainer.packing.documents import Document
from finetune_trainer.training.signals import Interrupted, SharedSignals
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_COMPARED_ANSWERS = 4


class Answering:
    """Every rank builds one and makes the same calls."""

    def __init__(self, trainer: Trainer, channel: RankChannel, peers: Axis, signals: SharedSignals) -> None:
        engine, prepared, spec = trainer.engine, trainer.prepared, trainer.spec_as_trained.resolved()
        settings = engine.build.settings
        assert spec.generation is not None
        assert settings.plan.sampling is not None
        self._trainer = trainer
        self._channel = channel
        self._peers = peers
        self._signals = signals
        self._max_new_tokens = spec.generation.max_new_tokens
        self._context = max(prepared.facts.model.context_length or LONGEST_EXAMPLE, spec.training.max_length or 0)
        self._longest_first = np.argsort([-len(row.prompt_ids) for row in prepared.held_out_rows], kind="stable")
        mode, self.notes = find_decoding_mode(engine.miniature, settings.attention, peers)
        # These are the tokens that the export's generation config will list.
        stop_ids = {*declared_stop_ids(prepared.config_dir), *prepared.stop_token_ids}
        batch_tokens = settings.plan.sampling.batch_tokens
        self._sampler = Sampler(engine.build.hf_model, mode, stop_ids, batch_tokens, settings.images)

    def answers(self, step: int) -> list[Answer]:
        """Returns every row's answer on every rank. Raises Interrupted on all ranks if a signal ends the work."""
        self._channel.begin("generating", step)
        started, peers = time.monotonic(), self._peers
        own_rows = self._longest_first[peers.rank :: peers.size].tolist()
        build, attention = self._trainer.engine.build, self._sampler.mode.attention
        with self._signals.watching() as raise_if_signalled:
            own = generate_with_trained_weights(
                build, attention, peers, lambda: self._own_answers(own_rows, raise_if_signalled)
            )
        by_row = {row: answer for part in peers.all_gather(own) for row, answer in part.items()}
        if len(by_row) < len(self._longest_first):
            raise Interrupted
        answers = [by_row[row] for row in range(len(by_row))]
        if not all(np.isfinite(answer.logprobs).all() for answer in answers):
            problem = f"At step {step} the logits of a generated answer are not finite."
            raise self._trainer.engine.non_finite(problem, updates=step)
        self._compare_with_training(answers)
        tokens, seconds = sum(len(answer.ids) for answer in answers), time.monotonic() - started
        log.info("generated %s tokens for %s held-out prompts in %.1f s", f"{tokens:,}", f"{len(answers):,}", seconds)
        return answers

    def _own_answers(self, rows: list[int], raise_if_signalled: Callable[[], None]) -> dict[int, Answer]:
        """Returns no answers if it is interrupted, so that this rank still joins the collectives that follow."""
        requests = [
            Request(prompt, max(1, min(self._max_new_tokens, self._context - len(prompt))))
            for prompt in map(self._prompt, rows)
        ]
        try:
            results = self._sampler.sample(requests, GREEDY, lambda _: raise_if_signalled())
        except Interrupted:
            return {}
        return {row: answer for row, (answer,) in zip(rows, results, strict=True)}

    def _prompt(self, index: int) -> Document:
        prepared, image_feed = self._trainer.prepared, self._trainer.image_feed
        row = prepared.held_out_rows[index]
        prompt = prompt_document(row.prompt_ids)
        assert prepared.eval is not None
        return image_feed.attach(prompt, prepared.eval.images_of(row.example)) if image_feed else prompt

    def _compare_with_training(self, answers: list[Answer]) -> None:
        """Compares a few answers, from the longest prompt to the shortest, which has the most padding."""
        engine = self._trainer.engine
        places = np.unique(np.linspace(0, len(answers) - 1, _COMPARED_ANSWERS, dtype=int))
        samples = [(self._prompt(row), answers[row]) for row in self._longest_first[places].tolist()]

        def token_logprobs(document: Document) -> torch.Tensor:
            # Every rank judges by rank 0's values, because they save a checkpoint together if the check fails.
            return self._peers.broadcast(engine.token_logprobs([document]))

        require_agreement(samples, token_logprobs, self._sampler.model, engine.precision)
