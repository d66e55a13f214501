"""Has the held-out answers generated and graded, and turns the grades into metrics and predictions."""

from collections.abc import Callable, Collection, Iterator
from statistics import fmean

import numpy as np

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GRADERS_FIELD
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import Interrupted
from finetune_trainer.base.storage.entries import content_key
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.generation.requests import Answer
from finetune_trainer.grading.graders import check_failures
from finetune_trainer.grading.grades import Completion, grader_means
from finetune_trainer.output.answer_summary import AnswerSummary, summarize_answers
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.foreign_files import publish_predictions
from finetune_trainer.output.predictions import Prediction
from finetune_trainer.output.stored_answers import GradedAnswer, StoredAnswers
from finetune_trainer.training.answering import held_out_answers
from finetune_trainer.training.generation import Generation
from finetune_trainer.training.scoring_passes import scores_key
from finetune_trainer.training.trainer import Trainer


class HeldOutScores:
    """The graded answers of one run. Every rank builds one and makes the same calls, but only rank 0 holds answers."""

    def __init__(
        self, trainer: Trainer, attempt: OutputAttempt, channel: RankChannel, peers: Axis, generation: Generation
    ) -> None:
        self._trainer = trainer
        self._prepared = prepared = trainer.prepared
        self._attempt = attempt
        self._channel = channel
        self._peers = peers
        self._generation = generation
        self._text_of = generation.text_of
        code = prepared.code_dir.name if prepared.code_dir else None  # The copy is named by a hash of its files.
        key = peers.compute_on_rank_zero(
            lambda: content_key(scores_key(trainer.spec_as_trained, prepared, trainer.engine.precision), code)
        )
        self._stored = StoredAnswers(attempt, key)
        self._answers: dict[int, list[GradedAnswer]] = {}

    def measure(self, step: int) -> dict[str, float]:
        """Generates and grades the answers of the model as it is now, and returns their metrics."""
        self._channel.begin("generating", step)
        answers = held_out_answers(self._trainer, self._generation, self._peers, step)
        self._channel.begin("grading", step)
        with self._generation.signals.watching() as raise_if_signalled:
            problem = self._peers.compute_on_rank_zero(lambda: self._grade(answers, step, raise_if_signalled))
        if isinstance(problem, Interrupted):
            raise problem
        if problem:
            raise JobError(Reason.GRADER_FAILED, problem, GRADERS_FIELD)
        return self._peers.compute_on_rank_zero(lambda: _metrics(self._answers[step]))

    def recall(self, step: int, score: float | None = None) -> dict[str, float] | None:
        """Returns the metrics of the answers that this or an earlier attempt got at `step`, or None if they are gone.

        Answers whose mean is not `score` are from another attempt than the one that the run continues.
        """

        def find() -> dict[str, float] | None:
            answers = self._answers.get(step) or self._stored.read(step)
            if answers is None or score not in (None, _metrics(answers)["score"]):
                return None
            self._answers[step] = answers
            return _metrics(answers)

        return self._peers.compute_on_rank_zero(find)

    def keep_only(self, steps: Collection[int]) -> None:
        if self._peers.is_rank_zero:
            self._answers = {step: answers for step, answers in self._answers.items() if step in steps}
            self._stored.keep_only(steps)

    def publish(self, step: int) -> AnswerSummary:
        """Writes predictions.jsonl for the answers at `step`, and returns their summary. Only rank 0 calls this."""
        rows, examples = self._prepared.held_out_rows, self._prepared.eval
        assert examples is not None
        predictions = [
            Prediction(
                file=row.file,
                line=row.line,
                prompt=row.prompt,
                expected=row.expected,
                before=before.text,
                answer=after.text,
                score=after.score,
                score_before=before.score,
                scores=after.scores,
                truncated=after.truncated,
                error=after.error,
                error_before=before.error,
            )
            for row, before, after in zip(rows, self._answers[0], self._answers[step], strict=True)
        ]
        publish_predictions(self._attempt, predictions)
        return summarize_answers(
            predictions,
            lambda index: [bytes(image.content) for image in examples.images_of(rows[index].example)],
            self._trained_answers(),
        )

    def _grade(
        self, answers: list[Answer], step: int, raise_if_signalled: Callable[[], None]
    ) -> str | Interrupted | None:
        """Grades and stores the answers. A failure's message or an interruption is returned for every rank to raise."""
        rows = zip(self._prepared.held_out_rows, answers, strict=True)
        completions = [
            Completion(row, self._text_of(answer), answer.ids, self._text_of.ends_in_reasoning(row.prompt_ids, answer))
            for row, answer in rows
        ]
        total_steps = self._trainer.source.total_steps
        try:
            with self._generation.graders() as running:
                grades = running.grade(
                    completions, step=step, total_steps=total_steps, while_waiting=raise_if_signalled
                )
            check_failures(completions, grades)
        except Interrupted as interruption:
            return interruption
        except JobError as error:
            return error.message
        if all(grade.score is None for grade in grades):
            return "every grader returned None for every held-out row, so there is no score; return a number"
        self._answers[step] = [
            GradedAnswer(text=completion.text, truncated=not answer.is_complete, **dict(grade))
            for completion, answer, grade in zip(completions, answers, grades, strict=True)
        ]
        self._stored.write(step, self._answers[step])
        return None

    def _trained_answers(self) -> Iterator[str]:
        """Yields the last answer of each training example, from which the summary learns which labels exist."""
        if self._trainer.engine.objective.encoder.stores_prompts:
            yield from (row.expected for row in self._prepared.training_rows or () if row.expected)
            return
        for (ids, labels), *_ in self._prepared.train:
            trained = np.flatnonzero(labels != IGNORED)
            last_span = np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)[-1]
            yield self._text_of(Answer(ids[last_span].tolist(), is_complete=True))


def _metrics(answers: list[GradedAnswer]) -> dict[str, float]:
    return {
        "score": fmean(answer.score for answer in answers if answer.score is not None),
        "truncatedAnswers": fmean(answer.truncated for answer in answers),
        "graderFailures": float(sum(answer.error is not None for answer in answers)),
        **grader_means([answer.scores for answer in answers]),
    }
