"""Checks and loads a job's teacher, and limits the job's packing to what is exact for the teacher too."""

from dataclasses import replace

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.named_models import TEACHER_FIELD, other_models
from finetune_api.spec.training import TrainingSpec
from finetune_trainer.checks.loaded_weights import verify_loaded_weights
from finetune_trainer.checks.startup import TrainingSetup, Verified, verify
from finetune_trainer.data.sources.config_overrides import stored_patch
from finetune_trainer.data.sources.other_model import OpenedModel
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.dropout import switch_off_dropout
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.roles import Frozen
from finetune_trainer.model.teacher import FrozenTeacher
from finetune_trainer.objectives.causal_lm import CausalLm
from finetune_trainer.training.accumulation import accumulate_gradients

_STUDENT_FIELDS = ("spec.model", "spec.training.objective")


def with_teacher(setup: TrainingSetup, teacher: OpenedModel) -> tuple[TrainingSetup, list[str]]:
    """Collective. Returns the setup whose objective has the loaded teacher, and the notes on that teacher."""
    try:
        verified, build = _load(setup, teacher)
    except JobError as error:
        field = TEACHER_FIELD if error.field and error.field.startswith(_STUDENT_FIELDS) else error.field
        raise JobError(error.reason, f"In the teacher: {error.message}", field) from error
    spec = setup.spec
    if not verified.packer.packing:
        spec = spec.model_copy(update={"runtime": spec.runtime.model_copy(update={"packing": "never"})})
    objective = replace(setup.objective, teacher=FrozenTeacher(build))
    setup = replace(setup, spec=spec, objective=objective, has_shared_prefixes=verified.packer.share_prefixes)
    return setup, [f"In the teacher: {note}" for note in verified.notes + build.notes]


def _load(setup: TrainingSetup, teacher: OpenedModel) -> tuple[Verified, ModelBuild]:
    """The teacher passes the start-up check as if it were fine-tuned, which covers all that its forward pass uses."""
    spec, directory = setup.spec, teacher.model_dir
    assert setup.facts.teacher is not None
    patch = stored_patch(UPath(teacher.adapter_dir) if teacher.adapter_dir else None)
    architecture = find_architecture(directory, CausalLm.head, trust_remote_code=False, config_patch=patch)
    switch_off_dropout(architecture.config)
    own_facts = setup.facts.teacher.model_copy(update={"attention_dropout": False})  # The plan's kernel may lack it.
    runtime = spec.runtime.model_copy(update={"fsdp_wrap": []})  # That field names the student's classes.
    own_spec = spec.model_copy(update={"model": other_models(spec)[TEACHER_FIELD], "lora": None, "runtime": runtime})
    own_setup = replace(
        setup,
        spec=own_spec,
        plan=setup.plan.model_copy(
            update={"activation_checkpointing": False, "expert_parallel": 1, "precision": setup.plan.base_precision}
        ),
        facts=setup.facts.model_copy(update={"model": own_facts}),
        architecture=architecture,
        objective=CausalLm(TrainingSpec(), architecture.config, None),
        new_token_ids=[],
        frozen=(),
    )
    verified = verify(own_setup, accumulate_gradients)
    adapter = None
    if folder := teacher.adapter_dir:  # Its own config has the size to which it has grown the embedding.
        adapter = EarlierAdapter.read(folder, find_architecture(folder, CausalLm.head, trust_remote_code=False))
    settings = replace(
        verified.settings, role=Frozen(), earlier_adapter=adapter, vocabulary_size=teacher.stored.vocabulary_size
    )
    build = build_model(architecture, directory, settings)
    verify_loaded_weights(build, directory)
    return verified, build
