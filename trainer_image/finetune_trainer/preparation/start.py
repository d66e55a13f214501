"""What a run starts from: a whole model, and perhaps an adapter on it."""

from dataclasses import dataclass, field
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import KnownFiles
from finetune_trainer.data.sources.parent import Parent


@dataclass(frozen=True)
class Start:
    model: ModelFolder
    """The whole model. If there is an adapter, `model.adapter_path` is its folder."""
    base_uri: str
    """The address of the whole model."""
    parent: Parent | None
    adapter_hash: str | None = None
    hashed_files: KnownFiles = field(default_factory=dict)
    """The model's files that were already hashed to check it against the adapter, so that none is read twice."""


def scratch_assignment(model: ModelSpec, folder: Path, claims: dict[str, str]) -> Assignment:
    """Returns an assignment with which a command can fetch a model outside a job. `folder` stands for the output."""
    sections = {"model": model, "dataset": {"uri": str(folder)}, "output": {"uri": str(folder)}}
    return Assignment(name="scratch", spec=FineTuneJobSpec.model_validate(sections), claims=claims)


def with_model(assignment: Assignment, model: ModelSpec) -> Assignment:
    return assignment.model_copy(update={"spec": assignment.spec.model_copy(update={"model": model})})
