"""Samples a group of answers to each prompt of a step, and has them graded if the job takes rewards."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GRADERS_FIELD
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import Interrupted, SharedSignals
from finetune_trainer.data.prompt_rows import PromptRow, TrainingRows
from finetune_trainer.generation.policy import PolicySampler, Sampled
from finetune_trainer.generation.requests import Answer, Request, answer_seeds
from finetune_trainer.generation.text import AnswerText
from finetune_trainer.grading.graders import Graders, check_failures
from finetune_trainer.grading.grades import Completion, Grade
from finetune_trainer.packing.documents import Document
from finetune_trainer.rollouts.samples import Group, Sample

_Graded = list[tuple[Completion, Grade]]
_UNGRADED = Grade(score=None, scores={})


@dataclass(frozen=True)
class Collector:
    """Every rank builds one and makes the same calls. Each rank grades some of the groups, and gets all of them."""

    spec: FineTuneJobSpec
    """The resolved spec."""
    rows: TrainingRows
    max_length: int
    """The most tokens in a prompt and its answer."""
    total_steps: int
    graders: Graders | None
    text_of: AnswerText
    channel: RankChannel
    peers: Axis
    signals: SharedSignals

    def sample(self, sampler: PolicySampler, prompts: Sequence[Document], step: int) -> Sampled:
        generation, training = self.spec.generation, self.spec.training
        assert generation is not None
        self.channel.begin("generating", step)
        size, occurrences, requests = training.answers_per_prompt, Counter[bytes](), []
        for prompt in prompts:
            # The answers to a prompt that a step holds twice are numbered on, so that its groups differ.
            occurrences[key := prompt.identity.tobytes()] += 1
            seeds = answer_seeds(training.seed, step, prompt, occurrences[key] * size)[-size:]
            requests.append(Request(prompt, min(generation.max_new_tokens, self.max_length - len(prompt)), seeds))
        return sampler.sample(requests, generation.temperature, updates=step - 1)

    def grade(self, prompts: Sequence[Document], answers: list[list[Answer]], step: int) -> list[Group]:
        """Raises Interrupted, or a JobError if the graders fail, on all ranks."""
        rows = [self._row(prompt) for prompt in prompts]
        if self.graders is None:
            grades = [[_UNGRADED] * len(group) for group in answers]
        else:
            grades = self._grades(rows, answers, step)
        return [
            Group(row, prompt, [self._sample(*pair) for pair in zip(group, own, strict=True)])
            for row, prompt, group, own in zip(rows, prompts, answers, grades, strict=True)
        ]

    def _grades(self, rows: list[PromptRow], answers: list[list[Answer]], step: int) -> list[list[Grade]]:
        self.channel.begin("grading", step)
        peers = self.peers
        with self.signals.watching() as raise_if_signalled:
            own = slice(peers.rank, None, peers.size)
            parts = peers.all_gather(self._grade_own(rows[own], answers[own], step, raise_if_signalled))
        by_rank = [iter(_raised_if_failed(part)) for part in parts]
        graded = [[next(by_rank[index % peers.size]) for _ in group] for index, group in enumerate(answers)]
        if problem := peers.compute_on_rank_zero(lambda: _failure([pair for group in graded for pair in group])):
            raise JobError(Reason.GRADER_FAILED, f"at step {step}, {problem}", GRADERS_FIELD)
        return [[grade for _, grade in group] for group in graded]

    def _sample(self, answer: Answer, grade: Grade) -> Sample:
        return Sample(answer, np.ones(len(answer.ids), bool), self.text_of(answer), grade)

    def _row(self, prompt: Document) -> PromptRow:
        assert prompt.example is not None
        return self.rows[prompt.example]

    def _grade_own(
        self, rows: list[PromptRow], answers: list[list[Answer]], step: int, raise_if_signalled: Callable[[], None]
    ) -> _Graded | str | Interrupted:
        """A failure's message or an interruption is returned for every rank to raise."""
        assert self.graders is not None
        completions = [
            Completion(row, self.text_of(answer), answer.ids, self.text_of.ends_in_reasoning(row.prompt_ids, answer))
            for row, group in zip(rows, answers, strict=True)
            for answer in group
        ]
        try:
            # As in TRL, a function's `trainer_state.global_step` is the number of steps that are done.
            grades = self.graders.grade(
                completions, step=step - 1, total_steps=self.total_steps, while_waiting=raise_if_signalled
            )
        except Interrupted as interruption:
            return interruption
        except JobError as error:
            return error.message
        return list(zip(completions, grades, strict=True))


def _raised_if_failed(part: _Graded | str | Interrupted) -> _Graded:
    if isinstance(part, Interrupted):
        raise part
    if isinstance(part, str):
        raise JobError(Reason.GRADER_FAILED, part, GRADERS_FIELD)
    return part


def _failure(graded: _Graded) -> str | None:
    try:
        check_failures([completion for completion, _ in graded], [grade for _, grade in graded])
    except JobError as error:
        return error.message
    return None
