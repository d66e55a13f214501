"""A sampled answer with its grade, and the document in which it is trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.examples import IGNORED
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.generation.agreement import comparable_tokens
from finetune_trainer.generation.mode_check import answered
from finetune_trainer.generation.requests import Answer
from finetune_trainer.grading.grades import Grade
from finetune_trainer.objectives.on_policy import ADVANTAGES, IS_COMPARED, SAMPLER_LOGPROBS
from finetune_trainer.packing.documents import Document


@dataclass(frozen=True)
class Sample:
    answer: Answer
    is_trained: NDArray[np.bool_]
    """For each token of the answer, whether the model wrote it. Any other token is only context."""
    text: str
    grade: Grade


@dataclass(frozen=True)
class Group:
    """The answers to one prompt."""

    row: PromptRow
    prompt: Document
    samples: list[Sample]

    @property
    def rewards(self) -> list[float | None]:
        return [sample.grade.score for sample in self.samples]

    @property
    def is_tied(self) -> bool:
        return len(set(self.rewards) - {None}) < 2

    def documents(self, advantages: Sequence[float], hf_model: Any) -> list[Document]:
        pairs = zip(self.samples, advantages, strict=True)
        return [
            sampled_document(self.prompt, own.answer, own.is_trained, advantage, hf_model) for own, advantage in pairs
        ]


def sampled_document(
    prompt: Document, answer: Answer, is_trained: NDArray[np.bool_], advantage: float, hf_model: Any
) -> Document:
    """Returns the document of the sampled ids. Their text is never tokenized again, as that can give other ids."""
    document, trained = answered(prompt, answer.ids), np.count_nonzero(is_trained)
    limit = comparable_tokens(hf_model, len(prompt))
    values = {
        SAMPLER_LOGPROBS: np.array(answer.logprobs)[is_trained],
        ADVANTAGES: np.full(trained, advantage),
        IS_COMPARED: np.full(trained, limit is None or len(answer.ids) <= limit),
    }
    is_target = np.append(np.zeros(len(prompt) - 1, bool), is_trained)
    return replace(document, targets=np.where(is_target, document.targets, IGNORED), token_values=values)
