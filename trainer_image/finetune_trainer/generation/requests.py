"""What a sampler takes and what it gives."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from finetune_trainer.data.examples import IGNORED
from finetune_trainer.packing.documents import Document


@dataclass(frozen=True)
class Request:
    prompt: Document
    max_new_tokens: int
    seeds: Sequence[int] = (0,)
    """One seed for each answer. An answer's random draws follow from its seed alone, and greedy decoding has none."""


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)
    """The generated tokens, including the stop token."""
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability at the sampling temperature, or at temperature 1 if it was decoded greedily."""
    is_complete: bool = False
    """Whether the model ended the answer with a stop token."""


def prompt_document(ids: Sequence[int]) -> Document:
    return Document(np.array(ids, np.int64), np.full(len(ids), IGNORED))


def answer_seeds(seed: int, step: int, prompt: Document, count: int) -> list[int]:
    """Returns seeds that follow from these values and each answer's number alone, and so are equal in every layout."""
    prompt_hash = int.from_bytes(hashlib.blake2b(prompt.identity.astype("<i8").tobytes(), digest_size=16).digest())
    return list(map(int, np.random.SeedSequence([seed, step, prompt_hash]).generate_state(count, np.uint64)))
