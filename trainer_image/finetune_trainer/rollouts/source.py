"""Turns a step's prompts into its batch: sample, grade, compute advantages, and check the sampler."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from finetune_api.errors import JobError
from finetune_api.metrics import SAMPLER_GAP
from finetune_api.reasons import Reason
from finetune_trainer.generation.policy import PolicySampler, SamplerFailed
from finetune_trainer.model.reference_weights import ReferenceWeights
from finetune_trainer.objectives.on_policy import COMPARED_TOKENS, GAP_SUM, REFERENCE_TOKEN_LOGPROBS, OnPolicyObjective
from finetune_trainer.output.samples import SampleLine
from finetune_trainer.packing.batch_source import Collator, StepBatch
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.rollouts.collector import Collector
from finetune_trainer.rollouts.comparison import SAMPLER_FIELD, Comparison, collate, mean_gap, mismatch
from finetune_trainer.rollouts.metrics import sample_lines, sample_metrics
from finetune_trainer.rollouts.samples import Group


@dataclass
class Rollouts:
    """A step's prompts and seeds follow from its number alone, so a resume skips and repeats none."""

    total_steps: int
    prompts: Callable[[int], list[Document]]
    sampler: PolicySampler
    collector: Collector
    comparison: Comparison
    objective: OnPolicyObjective
    hf_model: Any
    reference: ReferenceWeights | None
    samples: list[SampleLine] = field(default_factory=list)
    """The latest step's lines for samples.jsonl."""

    def training_step(self, step: int, collator: Collator) -> StepBatch:
        groups = self._groups(step)
        advantages = [self.objective.advantages(group.rewards) for group in groups]
        documents = [group.documents(own, self.hf_model) for group, own in zip(groups, advantages, strict=True)]
        logged = zip(groups[: self.collector.spec.monitoring.samples_per_step], advantages, strict=False)
        self.samples = [line for group, own in logged for line in sample_lines(group, own, step)]
        # The watchdog limits "stepping" by the longest earlier step, which here may have had nothing to train.
        self.collector.channel.begin("training", step)

        # An answer without an advantage adds nothing to the loss, unless there is a KL term.
        trained, skipped = list[Document](), list[Document]()
        for own_documents, own_advantages in zip(documents, advantages, strict=True):
            for document, advantage in zip(own_documents, own_advantages, strict=True):
                (trained if advantage or self.reference else skipped).append(document)
        micro_batches = self._with_reference(collate(trained, collator))
        of_samples = sample_metrics(groups, are_graded=self.collector.graders is not None)
        review = partial(self._review, step, of_samples, trained or documents[0])
        return StepBatch(micro_batches, [[document] for document in skipped], review)

    def _groups(self, step: int) -> list[Group]:
        prompts, model = self.prompts(step), self.comparison.model
        try:
            answers, weights_step = self.collector.sample(self.sampler, prompts, step)
        except SamplerFailed as failure:
            # After running out of memory, the job is planned again and leaves more room.
            reason = Reason.GPU_OUT_OF_MEMORY if "out of memory" in str(failure) else Reason.CRASHED
            raise JobError(reason, f"At step {step}, {failure}", SAMPLER_FIELD) from failure
        if weights_step != step - 1:
            problem = f"it has stale weights, those of step {weights_step} and not of step {step - 1}"
            raise mismatch(self.sampler.name, step, problem, model.precision)
        if not all(np.isfinite(answer.logprobs).all() for group in answers for answer in group):
            raise model.non_finite(f"At step {step} the logits of a sampled answer are not finite.", updates=step - 1)
        return self.collector.grade(prompts, answers, step)

    def _with_reference(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Scores the very packs that will be trained, so that the KL term is exactly 0 while the weights are equal."""
        if self.reference is None:
            return micro_batches
        with self.reference.in_use():
            temperature = self.objective.temperature
            scores = self.comparison.model.infer(lambda forward: forward.token_logprobs(temperature), micro_batches)
        return [
            replace(micro_batch, values=micro_batch.values.with_token_values(REFERENCE_TOKEN_LOGPROBS, own))
            for micro_batch, own in zip(micro_batches, scores, strict=True)
        ]

    def _review(
        self, step: int, of_samples: dict[str, float], compared: list[Document], of_loss: dict[str, float]
    ) -> dict[str, float]:
        """Checks the sampler on the answers that were trained or, in a step without any, on the first group."""
        gap = mean_gap(of_loss) if of_loss else self.comparison.gap(compared)
        if problem := self.comparison.problem(gap, compared):
            raise mismatch(self.sampler.name, step, problem, self.comparison.model.precision)
        of_loss = {name: value for name, value in of_loss.items() if name not in (GAP_SUM, COMPARED_TOKENS)}
        return of_samples | of_loss | {SAMPLER_GAP: gap}
