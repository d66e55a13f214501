"""The built-in sampler: batched decoding that computes a prompt once for all of its answers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_trainer.base.liveness import report_alive
from finetune_trainer.generation.batching import BatchLimits, form_batches
from finetune_trainer.generation.decoding import (
    CachedDecoding,
    Decoding,
    DecodingMode,
    UncachedDecoding,
    continued,
    using_attention,
)
from finetune_trainer.generation.joined_decoding import JoinedDecoding
from finetune_trainer.generation.requests import Answer, Request
from finetune_trainer.kernels.cpu.onednn import thin_matmuls
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.patches.rope_length import dynamic_rope_threshold, long_rope_threshold
from finetune_trainer.packing.documents import Document

GREEDY = 0.0
"""The temperature at which the likeliest token is always taken."""

OnTokens = Callable[[list[int]], None]

# A decoding step reads all weights and launches every kernel, however few tokens it has. A GPU could have computed
# hundreds of tokens in that time.
_CPU_STEP_COST, _GPU_STEP_COST = 32, 512


class _Sequence(NamedTuple):
    """An answer while it is being generated."""

    answer: Answer
    random: np.random.RandomState | None
    max_tokens: int

    @property
    def tokens_left(self) -> int:
        return 0 if self.answer.is_complete else self.max_tokens - len(self.answer.ids)


class _Group(NamedTuple):
    prompt: Document
    sequences: list[_Sequence]


@dataclass(frozen=True)
class Sampler:
    model: Any
    """A transformers model in eval mode."""
    mode: DecodingMode
    stop_ids: Collection[int]
    batch_tokens: int
    images: ImageInputs | None = None

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], temperature: float, on_tokens: OnTokens = lambda _: None
    ) -> list[list[Answer]]:
        """Returns each request's answers. `on_tokens` gets the tokens of each decoding step as they are drawn."""
        # RandomState's stream is frozen, so a run resumed under a newer numpy draws the same numbers.
        groups = [
            _Group(own.prompt, [_Sequence(Answer(), _random(s, temperature), own.max_new_tokens) for s in own.seeds])
            for own in requests
        ]
        with using_attention(self.model, self.mode.attention), thin_matmuls() if self._is_on_cpu else nullcontext():
            for phase in _phases(groups, long_rope_threshold(self.model)):
                for batch in self._batches(phase):
                    self._decode(batch, temperature, on_tokens)
        return [[sequence.answer for sequence in group.sequences] for group in groups]

    @property
    def _is_on_cpu(self) -> bool:
        return bool(next(self.model.parameters()).device.type == "cpu")

    @property
    def _limits(self) -> BatchLimits:
        return BatchLimits(self.batch_tokens, self.mode.pads, _CPU_STEP_COST if self._is_on_cpu else _GPU_STEP_COST)

    def _decoding(self, prompts: list[Document], new_tokens: int) -> Decoding:
        if self.mode.joins:
            return JoinedDecoding(self.model, prompts, self.images, new_tokens, self._limits)
        if self.mode.caches:
            return CachedDecoding(self.model, prompts, self.images, new_tokens)
        return UncachedDecoding(self.model, prompts, self.images)

    def _batches(self, groups: list[_Group]) -> Iterator[list[_Group]]:
        # If caches are joined, padding costs no work on the prompts, and so is no reason for another batch.
        limits = replace(self._limits, step_cost=self.batch_tokens) if self.mode.joins else self._limits
        new_tokens = max((own.tokens_left for group in groups for own in group.sequences), default=0)
        parts = []
        for prompt, sequences in groups:  # A group that does not fit in one batch is divided among several.
            size = limits.max_answers(len(prompt), new_tokens)
            parts += [_Group(prompt, sequences[start : start + size]) for start in range(0, len(sequences), size)]
        if threshold := dynamic_rope_threshold(self.model):
            # A sequence beyond this length would change the RoPE frequencies of the shorter ones in its batch.
            yield from ([part] for part in parts if len(part.prompt) + new_tokens > threshold)
            parts = [part for part in parts if len(part.prompt) + new_tokens <= threshold]
        lengths, answers = [len(part.prompt) for part in parts], [len(part.sequences) for part in parts]
        for indices in form_batches(lengths, answers, new_tokens, limits):
            yield [parts[index] for index in indices]

    def _decode(self, groups: list[_Group], temperature: float, on_tokens: OnTokens) -> None:
        prompts, sequences = [group.prompt for group in groups], [own for group in groups for own in group.sequences]
        decoding = self._decoding(prompts, max(sequence.tokens_left for sequence in sequences))
        # These are the sequences' rows in `decoding`, in which the answers to a prompt share one at first.
        rows = [row for row, group in enumerate(groups) for _ in group.sequences]
        logits, batch_size = decoding.prefill()[rows], len(groups)
        while True:
            tokens, logprobs = _draw(logits, temperature, sequences)
            drawn = tokens.tolist()
            for (answer, _, _), token, logprob in zip(sequences, drawn, logprobs.tolist(), strict=True):
                answer.ids.append(token)
                answer.logprobs.append(logprob)
                answer.is_complete = token in self.stop_ids
            report_alive()
            on_tokens(drawn)
            going = [index for index, sequence in enumerate(sequences) if sequence.tokens_left]
            if not going:
                return
            if (kept := [rows[index] for index in going]) != list(range(batch_size)):
                decoding.select(kept)
            tokens = tokens if len(going) == len(sequences) else tokens[going]
            sequences, rows, batch_size = [sequences[index] for index in going], list(range(len(going))), len(going)
            logits = decoding.extend(tokens)


def _random(seed: int, temperature: float) -> np.random.RandomState | None:
    return None if temperature == GREEDY else np.random.RandomState(divmod(seed, 2**32))


def _phases(groups: list[_Group], threshold: int | None) -> Iterator[list[_Group]]:
    """Yields the groups that may share batches. The caller must finish each list before it takes the next.

    LongRoPE gives a whole batch other frequencies as soon as one sequence is longer than `threshold`. So short
    sequences are decoded apart from long ones, and one that grows past the threshold starts again as a long prompt,
    as it does in transformers' `generate`.
    """
    if threshold is None:
        yield groups
        return
    short = [group for group in groups if len(group.prompt) <= threshold]
    yield [
        _Group(prompt, [own._replace(max_tokens=min(own.max_tokens, threshold + 1 - len(prompt))) for own in sequences])
        for prompt, sequences in short
    ]
    unfinished = [(prompt, own) for prompt, sequences in short for own in sequences if own.tokens_left]
    grown = [_Group(continued(prompt, own.answer.ids), [own]) for prompt, own in unfinished]
    yield grown + [group for group in groups if len(group.prompt) > threshold]


def _draw(logits: torch.Tensor, temperature: float, sequences: list[_Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns one token for each row of logits, and its log-probability."""
    probabilities = (logits if temperature in (GREEDY, 1) else logits.float() / temperature).softmax(1, torch.float32)
    if temperature == GREEDY:
        tokens = logits.max(dim=1, keepdim=True).indices
    else:
        # Inverting the distribution function takes one number from each answer's own stream, whatever its batch and
        # device. The sums are in fp64, because in fp32 a rare token would add nothing to them and never be drawn.
        sums = probabilities.double().cumsum_(dim=1)
        uniform = sums.new_tensor([[own.random.random_sample()] for own in sequences if own.random])
        tokens = torch.searchsorted(sums, uniform * sums[:, -1:], right=True).clamp(max=sums.size(1) - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
