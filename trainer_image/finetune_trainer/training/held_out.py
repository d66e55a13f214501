"""Decides when a run evaluates, which step is the best, and when early stopping ends the run.

All of that follows from the metrics that checkpoints hold, so a restart changes none of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finetune_api.metrics import HIGHEST_SCORE, held_out_name
from finetune_api.progress import ScoreReport
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.output.answer_summary import AnswerSummary
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics
from finetune_trainer.output.worst_examples import WorstExample, describe_miss
from finetune_trainer.training.engine import Evaluation
from finetune_trainer.training.generation import Generation
from finetune_trainer.training.held_out_choices import held_out_choices
from finetune_trainer.training.held_out_scores import HeldOutScores
from finetune_trainer.training.trainer import Trainer

_DEFAULT_EVALUATIONS = 4


@dataclass(frozen=True)
class HeldOutResults:
    """How the exported step does on the held-out rows. Only rank 0 has `answers`."""

    held_out: HeldOutMetrics
    worst: list[WorstExample]
    answers: AnswerSummary | None

    @property
    def score(self) -> ScoreReport | None:
        return self.answers.score if self.answers else None


class Evaluations:
    """The evaluations of one run. Every rank builds one and makes the same calls."""

    def __init__(
        self, trainer: Trainer, generation: Generation | None, attempt: OutputAttempt, channel: RankChannel, peers: Axis
    ) -> None:
        spec, prepared = trainer.spec_as_trained, trainer.prepared
        self._trainer = trainer
        self.best_metric = HIGHEST_SCORE if spec.graders else trainer.engine.objective.best_metric
        self._channel = channel
        self._peers = peers
        self._has_rows = prepared.eval is not None
        self._examples = prepared.eval
        self._every = spec.monitoring.eval_every_steps or math.ceil(trainer.source.total_steps / _DEFAULT_EVALUATIONS)
        self._patience = spec.training.early_stopping_patience
        self._costs: dict[int, float] = {}
        """The deciding metric by step, signed so that lower is better. Step 0 is the model before training."""
        self._kept: dict[int, Evaluation] = {}
        """The evaluations of the steps that may still be exported."""
        self._tokenizer = None
        if self._has_rows and prepared.tokenizer_dir and peers.is_rank_zero:
            # Load it now, because its files may be gone when the run ends.
            self._tokenizer = prepared.load_tokenizer(spec.model)
        self._scores = None
        if generation and spec.graders and self._has_rows:
            self._scores = HeldOutScores(trainer, attempt, channel, peers, generation)
        self._scores_before: dict[str, float] = {}
        self._attempt = attempt
        self._choices = held_out_choices(prepared) if spec.training.scores_sequences and self._has_rows else None
        self._first: Evaluation | None = None
        """A sequence head's evaluation before step 1. It is cheap, so each attempt repeats it instead of storing it."""

    def answer_before_training(self) -> HeldOutMetrics:
        """Gets the answers of the starting weights, and so must be called before a checkpoint is loaded."""
        if self._choices:
            self._first = self._measure(0)
            return HeldOutMetrics.of(None, self._first.metrics)
        if self._scores:
            self._scores_before = self._scores.recall(0) or self._scores.measure(0)
        return HeldOutMetrics.of(None, self._scores_before)

    def restore(self, before: HeldOutMetrics, history: Sequence[StepMetrics]) -> None:
        by_step = {0: before} | {metrics.step: metrics.held_out for metrics in history}
        self._costs = {step: self._cost(held_out) for step, held_out in by_step.items() if not held_out.is_empty}

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._trainer.source.total_steps

    def evaluate(self, step: int) -> HeldOutMetrics:
        """Evaluates all held-out examples, and returns empty metrics if there are none."""
        if not self._has_rows:
            return HeldOutMetrics()
        evaluation = self._first if self._first and not step else self._measure(step)
        scores = self._scores.measure(step) if self._scores and step else self._scores_before
        metrics = scores | evaluation.metrics
        if self.best_metric.name not in map(held_out_name, ("loss", *metrics)):
            raise ValueError(f"the objective's best_metric is {self.best_metric.name}, which it does not report")
        held_out = HeldOutMetrics.of(evaluation.loss, metrics)
        # Broadcast rank 0's value, because every rank bases decisions on it and they must agree exactly.
        self._costs[step] = self._peers.compute_on_rank_zero(lambda: self._cost(held_out))
        self._kept[step] = evaluation
        self._kept = {kept: self._kept[kept] for kept in self._kept.keys() & {step, self.best_step}}
        if self._scores:
            self._scores.keep_only({0, step, self.best_step or 0})
        return held_out

    @property
    def steps_best_first(self) -> list[int]:
        """The evaluated steps from best to worst. In a tie the earlier step comes first."""
        return sorted(self._costs.keys() - {0}, key=lambda step: (self._costs[step], step))

    @property
    def best_step(self) -> int | None:
        return next(iter(self.steps_best_first), None)

    def is_out_of_patience(self) -> bool:
        """Returns whether early stopping should end the run.

        The evaluation before training counts too, so a run that never improves on its base also ends.
        """
        if self._patience is None:
            return False
        best = min(self._costs, key=lambda step: (self._costs[step], step))
        return sum(step > best for step in self._costs) >= self._patience

    def conclude(self, step: int, held_out: HeldOutMetrics) -> HeldOutResults:
        """Writes predictions.jsonl for the exported step, whose recorded metrics are `held_out`.

        The model must hold that step's weights, because what an earlier attempt has not kept is computed again.
        """
        if self._has_rows and step not in self._kept:
            self._kept[step] = self._measure(step)
        answers = None
        if self._choices and self._first:
            before, after = self._first.scores, self._kept[step].scores
            assert before is not None
            assert after is not None
            held_out = held_out.updated(HeldOutMetrics.of(None, self._kept[step].metrics))
            answers = self._choices.publish(self._attempt, before, after) if self._peers.is_rank_zero else None
        if scores := self._scores:
            metrics = scores.recall(step, held_out.named.get(HIGHEST_SCORE.name)) or scores.measure(step)
            held_out = held_out.updated(HeldOutMetrics.of(None, metrics))
            answers = scores.publish(step) if self._peers.is_rank_zero else None
        return HeldOutResults(held_out, self._worst_examples(step), answers)

    def _measure(self, step: int) -> Evaluation:
        self._channel.begin("evaluating", step)
        evaluation = self._trainer.evaluate(step)
        if self._choices is None or evaluation.scores is None:
            return evaluation
        return evaluation._replace(metrics=evaluation.metrics | self._choices.metrics(evaluation.scores))

    def _worst_examples(self, step: int) -> list[WorstExample]:
        first_predicted = self._trainer.engine.objective.encoder.first_predicted
        misses = self._kept[step].worst if step in self._kept else ()
        return [describe_miss(miss, self._tokenizer, first_predicted, self._examples) for miss in misses]

    def _cost(self, held_out: HeldOutMetrics) -> float:
        """Returns the deciding metric, signed so that lower is better.

        A non-finite one is absent, and counts as worst.
        """
        value = held_out.by_name().get(self.best_metric.name)
        return math.inf if value is None else self.best_metric.cost(value)
