"""Computes how much each trainer pod will copy from S3 to its node's disk, so that the operator can request it."""

from finetune_api.assignment import Assignment
from finetune_api.facts import Facts
from finetune_api.named_models import MODEL_FIELD, errors_about
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local, resolve, work_folder
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.preparation.records import model_folder, read_preparation


def with_scratch_bytes(facts: Facts, assignment: Assignment) -> Facts:
    preparation = read_preparation(assignment)
    model, examples = model_folder(assignment, preparation), work_folder(assignment) / "examples" / preparation.examples
    size = 0
    with named_storage_errors(MODEL_FIELD):
        size += _copied_bytes(model)
    for field, other in preparation.other_models.items():
        with errors_about(field), named_storage_errors(field):
            size += _copied_bytes(ModelFolder(resolve(other.folder, assignment), trust_code=False))
            if other.adapter_folder and not is_local(adapter := resolve(other.adapter_folder, assignment)):
                size += adapter.fs.du(adapter.path)
    if not is_local(examples):
        with named_storage_errors("spec.output.uri"):
            size += examples.fs.du(examples.path)
    return facts.model_copy(update={"scratch_bytes": size})


def _copied_bytes(model: ModelFolder) -> int:
    if is_local(model.path):
        return 0
    return sum((model.path / name).stat().st_size for name in {*model.needed_files, *model.companion_files})
