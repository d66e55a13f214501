"""Decides when a run evaluates, which step is the best, and when early stopping ends the run.

All of that follows from the metrics that checkpoints hold, so a restart changes none of it.
"""

import math
from collections.abc import Sequence

from finetune_api.metrics import held_out_name
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.objectives.scorecard import Miss
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics
from finetune_trainer.output.worst_examples import WorstExample, describe_miss
from finetune_trainer.training.trainer import Trainer

_DEFAULT_EVALUATIONS = 4


class Evaluations:
    """The evaluations of one run. Every rank builds one and makes the same calls."""

    def __init__(
        self, trainer: Trainer, spec: FineTuneJobSpec, prepared: Prepared, channel: RankChannel, peers: Axis
    ) -> None:
        self._trainer = trainer
        self._metric = trainer.engine.objective.best_metric
        self._channel = channel
        self._peers = peers
        self._has_rows = prepared.eval is not None
        self._examples = prepared.eval
        self._every = spec.monitoring.eval_every_steps or math.ceil(trainer.source.total_steps / _DEFAULT_EVALUATIONS)
        self._patience = spec.training.early_stopping_patience
        self._costs: dict[int, float] = {}
        """The deciding metric by step, signed so that lower is better. Step 0 is the model before training."""
        self._worst: dict[int, list[Miss]] = {}
        self._tokenizer = None
        if self._has_rows and prepared.tokenizer_dir and peers.is_rank_zero:
            # Load it now, because its files may be gone when the run ends.
            self._tokenizer = Tokenizer(prepared.config_dir, spec.model)

    def restore(self, before: HeldOutMetrics, history: Sequence[StepMetrics]) -> None:
        by_step = {0: before} | {metrics.step: metrics.held_out for metrics in history}
        self._costs = {step: self._cost(held_out) for step, held_out in by_step.items() if held_out.loss is not None}

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._trainer.source.total_steps

    def evaluate(self, step: int) -> HeldOutMetrics:
        """Evaluates all held-out examples, and returns empty metrics if there are none."""
        if not self._has_rows:
            return HeldOutMetrics()
        self._channel.begin("evaluating", step)
        evaluation = self._trainer.evaluate(step)
        if self._metric.name not in map(held_out_name, ("loss", *evaluation.metrics)):
            raise ValueError(f"the objective's best_metric is {self._metric.name}, which it does not report")
        held_out = HeldOutMetrics.of(evaluation.loss, evaluation.metrics)
        # Broadcast rank 0's value, because every rank bases decisions on it and they must agree exactly.
        self._costs[step] = self._peers.compute_on_rank_zero(lambda: self._cost(held_out))
        self._worst[step] = evaluation.worst
        self._worst = {kept: self._worst[kept] for kept in self._worst.keys() & {step, self.best_step}}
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

    def worst_examples(self, step: int) -> list[WorstExample]:
        """Returns the worst held-out examples at `step`.

        The model must hold that step's weights, because the evaluation is repeated if an earlier attempt made it.
        """
        if step not in self._worst:
            self.evaluate(step)
        first_predicted = self._trainer.engine.objective.encoder.first_predicted
        return [
            describe_miss(miss, self._tokenizer, first_predicted, self._examples) for miss in self._worst.get(step, ())
        ]

    def _cost(self, held_out: HeldOutMetrics) -> float:
        """Returns the deciding metric, signed so that lower is better.

        A non-finite one is absent, and counts as worst.
        """
        value = held_out.by_name().get(self._metric.name)
        return math.inf if value is None else self._metric.cost(value)
