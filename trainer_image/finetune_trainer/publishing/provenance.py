"""Says where a published model came from. The values come from the spec and the metrics, and never from a row."""

from finetune_api.named_models import TEACHER_FIELD
from finetune_api.verdict import verdict
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG
from finetune_trainer.output.record import RunRecord
from finetune_trainer.publishing.result import exported_files, result_key


def provenance(record: RunRecord) -> dict[str, str]:
    """It depends on run.json alone, so that publishing a result twice gives the same image."""
    progress, teacher = record.final and record.final.progress, record.other_models.get(TEACHER_FIELD)
    values = {
        "job": record.name,
        "submitter": record.submitter,
        "kind": "adapter" if ADAPTER_CONFIG in exported_files(record)[1] else "model",
        "base": record.base_address,
        "base-revision": record.model_commit,
        "base-hash": record.model_hash,
        "parent": record.parent and record.parent.uri,
        "teacher": teacher and teacher.uri,
        "objective": record.spec["training"].get("objective"),
        "data-hash": record.data_hash,
        "step": record.exported_step,
        "verdict": progress and verdict(progress, record.facts),
        "version": record.versions.get("finetune-operator"),
        "trainer-image": record.image_id,
        "result": result_key(record),
    }
    return {name: str(value) for name, value in values.items() if value}
