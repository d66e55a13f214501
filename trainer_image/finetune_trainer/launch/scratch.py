"""Computes how much each trainer pod will copy from S3 to its node's disk, so that the operator can request it."""

from finetune_api.assignment import Assignment
from finetune_api.facts import Facts
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local, work_folder
from finetune_trainer.preparation.records import model_folder, read_preparation


def with_scratch_bytes(facts: Facts, assignment: Assignment) -> Facts:
    preparation = read_preparation(assignment)
    model, examples = model_folder(assignment, preparation), work_folder(assignment) / "examples" / preparation.examples
    size = 0
    if not is_local(model.path):
        with named_storage_errors("spec.model.uri"):
            size += sum((model.path / name).stat().st_size for name in {*model.needed_files, *model.companion_files})
    if not is_local(examples):
        with named_storage_errors("spec.output.uri"):
            size += examples.fs.du(examples.path)
    return facts.model_copy(update={"scratch_bytes": size})
