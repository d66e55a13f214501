"""What a grader's process needs to know in order to load a reward model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune_api.named_models import TEACHER_FIELD
from finetune_api.spec.hardware import Precision
from finetune_trainer.data.sources.other_model import OpenedModel


@dataclass(frozen=True)
class RewardModelSetup:
    model: OpenedModel
    device: str
    precision: Precision
    threads: int

    def to_wire(self) -> dict[str, Any]:
        model = self.model
        return {
            "modelDir": str(model.model_dir),
            "adapterDir": str(model.adapter_dir) if model.adapter_dir else None,
            "vocabularySize": model.stored.vocabulary_size,
            "device": self.device,
            "precision": self.precision,
            "threads": self.threads,
        }


def reward_model_setups(
    models: Mapping[str, OpenedModel], device: str = "cpu", precision: Precision = "fp32", threads: int = 1
) -> dict[str, RewardModelSetup]:
    """Returns the setup of each reward model among a job's other models, by the address in its grader."""
    return {
        model.stored.identity.uri: RewardModelSetup(model, device, precision, threads)
        for field, model in models.items()
        if field != TEACHER_FIELD
    }
