"""distillation: match a teacher's distribution of the next token, on the rows' answers or on the student's samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from finetune_api.metrics import TEACHER_AGREEMENT
from finetune_api.spec.training import DistillationSpec, TrainingSpec
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.examples import Example
from finetune_trainer.data.prompt_encoder import PromptEncoder
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.objectives.causal_lm import CausalLmEncoder
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.objectives.on_policy import OnPolicyObjective, comparison_sums
from finetune_trainer.packing.documents import Document, next_token_document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward

_CHECK_TEMPERATURE, _CHECK_BETA = 1.25, 0.3


class Distillation(Objective):
    head = CAUSAL_LM
    encoder: ClassVar[type[RowEncoder]] = CausalLmEncoder
    allows_dropout = False  # The teacher runs without dropout, so the student is compared in the same state.

    @classmethod
    def variant(cls, training: TrainingSpec) -> type[Objective]:
        return OnPolicyDistillation if training.samples_answers else cls

    @property
    def _settings(self) -> DistillationSpec:
        assert self.training.distillation is not None
        return self.training.distillation

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [next_token_document(*sequence) for sequence in example]

    def loss(self, forward: "Forward") -> LossSums:
        from finetune_trainer.model.heads.divergence import Divergence  # It imports torch.

        settings = self._settings
        assert self.teacher is not None
        assert settings.beta is not None
        sampling_temperature = self.temperature if settings.on_policy else None
        compared = forward.compare(Divergence(self.teacher, settings.beta, settings.temperature, sampling_temperature))
        of_sampler = comparison_sums(forward, compared.logprobs) if settings.on_policy else {}
        return LossSums(compared.summed_loss, {TEACHER_AGREEMENT: compared.agreements, **of_sampler})

    def for_miniature(self) -> Self:
        """Returns the objective with a random teacher, and with mild settings that do not amplify rounding errors."""
        from finetune_trainer.objectives.distillation.random_teacher import RandomTeacher  # It imports torch.

        settings = self._settings
        beta = settings.beta if settings.beta in (0, 1) else _CHECK_BETA
        temperature = 1 if settings.temperature == 1 else _CHECK_TEMPERATURE
        mild = settings.model_copy(update={"beta": beta, "temperature": temperature})
        return replace(self, training=self.training.model_copy(update={"distillation": mild}), teacher=RandomTeacher())


class OnPolicyDistillation(OnPolicyObjective, Distillation):
    """As in TRL, no gradient flows through the sampling."""

    encoder = PromptEncoder

    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        return [1.0] * len(rewards)


OBJECTIVE = Distillation
