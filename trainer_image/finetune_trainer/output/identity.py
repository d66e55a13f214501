"""Decides whether an output that is in use belongs to this job, and so may be resumed."""

from collections.abc import Mapping

from pydantic import ValidationError
from upath import UPath

from finetune_api.errors import NEW_OUTPUT_ADVICE, HoldsAnotherRun, JobError, removal_command
from finetune_api.reasons import Reason
from finetune_api.spec.fields import Affects, spec_fields
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.prepared import PreparationResult
from finetune_trainer.data.sources.model_identity import first_difference
from finetune_trainer.data.sources.other_model import ModelIdentity
from finetune_trainer.output.checkpoints.catalog import committed_checkpoints, list_checkpoints
from finetune_trainer.output.export.completeness import has_intact_checkpoint, unfinished_folders
from finetune_trainer.output.files import list_names, read_if_present
from finetune_trainer.output.foreign_files import refuse_links_out
from finetune_trainer.output.record import RunRecord, read_record, resolved_spec

_RESULT_FOLDERS = ("model", "merged", "checkpoints")


def check_output_and_read_record(output: UPath, spec: FineTuneJobSpec) -> RunRecord | None:
    """Returns the record of the output's run, or None for an unused output. A run with other settings is refused.

    The run's model and data can be compared only after preparation, by `check_same_inputs`.
    """
    refuse_links_out(output)
    record = read_record(output)
    results = _results_in(output)
    if not results and (record is None or record.export is None):
        return None  # A run that never finished a step has left nothing to protect.
    if record is None:
        message = (
            f"the output holds {results[0]}, but no run.json to identify the run that wrote it; {NEW_OUTPUT_ADVICE}"
        )
        raise HoldsAnotherRun(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    if difference := _changed_setting(record, spec):
        raise another_run(spec, record, f"with {difference}", _advice_to_continue(output, record, spec))
    return record


def check_same_inputs(output: UPath, record: RunRecord, spec: FineTuneJobSpec, prepared: PreparationResult) -> None:
    """Refuses the output if its run was trained on another model or other data than this job has prepared."""
    if difference := _changed_model(record, prepared):
        raise another_run(spec, record, f"on another model ({difference})")
    if difference := changed_other_model(record.other_models, prepared):
        raise another_run(spec, record, f"with {difference}", _advice_to_continue(output, record, spec))
    if record.chat_template or prepared.chat_template:
        stored = record.chat_template or record.spec["model"].get("chatTemplate")
        if stored != (prepared.chat_template or spec.model.chat_template):
            raise another_run(spec, record, "with another chat template", _advice_to_continue(output, record, spec))
    if record.data_hash not in (prepared.data_hash, prepared.replaces_data_hash):
        raise another_run(spec, record, "on other data", _advice_to_continue(output, record, spec))
    if record.graded_rows_hash != prepared.graded_rows_hash:
        difference = "whose graded rows had other expected answers or columns"
        raise another_run(spec, record, difference, _advice_to_continue(output, record, spec))
    if record.code_hash != prepared.code_hash:
        raise another_run(spec, record, "with other files in spec.code", _advice_to_continue(output, record, spec))


def changed_other_model(stored: Mapping[str, ModelIdentity], prepared: PreparationResult) -> str | None:
    """Describes the first teacher or reward model that is not the stored one, or returns None."""
    if unmatched := stored.keys() ^ prepared.other_models.keys():
        return f"another {min(unmatched)}"
    for field, model in prepared.other_models.items():
        if part := stored[field].difference_from(model.identity):
            return f"another model in {field} (its {part} differs)"
    return None


def is_finished(output: UPath, record: RunRecord, spec: FineTuneJobSpec) -> bool:
    """Returns whether the export is complete, or False if a missing or damaged folder can be made from a checkpoint.

    If that checkpoint is gone too, this raises, because a finished run is never trained again.
    """
    if record.export is None:
        return False
    if not unfinished_folders(output, record.export, spec):
        return True
    for step in (record.last_step, record.exported_step):
        if not has_intact_checkpoint(output, step):
            raise cannot_export_again(output, record, spec, step)
    return False


def cannot_export_again(output: UPath, record: RunRecord, spec: FineTuneJobSpec, step: int) -> JobError:
    """Returns the error for a finished run that lacks an intact checkpoint of `step`."""
    missing = min(unfinished_folders(output, record.export or {}, spec).values(), default="it is to be exported again")
    state = "damaged" if any(checkpoint.step == step for checkpoint in list_checkpoints(output)) else "gone"
    problem = f"{missing}, and the {'last' if step == record.last_step else 'best'} checkpoint is {state}"
    fix = f"to train again, change output.uri or delete this output with {removal_command(spec.output.uri)}"
    message = f"the output is finished, but {problem}; restore one of them or, {fix}"
    return JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")


def _changed_model(record: RunRecord, prepared: PreparationResult) -> str | None:
    uri = record.spec["model"]["uri"]
    if record.adapter_hash != (prepared.adapter.hash if prepared.adapter else None):
        return f"{uri}, with other weights"
    if record.model_files is None:
        return None if prepared.model_hash == record.model_hash else str(uri)
    name = first_difference(record.model_files, prepared.model_files or {})
    return f"{uri}, whose {name} differs" if name else None


def _results_in(output: UPath) -> list[str]:
    folders = [f"{name}/" for name in _RESULT_FOLDERS if list_names(output / name)]
    return folders or (["metrics.jsonl"] if read_if_present(output / "metrics.jsonl") else [])


def _changed_setting(record: RunRecord, spec: FineTuneJobSpec) -> str | None:
    """Describes the first setting that affects the result and in which the stored run differs from this job."""
    if (spec.lora is not None) != ("lora" in record.spec):
        return "LoRA" if "lora" in record.spec else "full fine-tuning"
    fields = [field for field in spec_fields(type(spec)) if Affects.RESULT in field.affects]
    sections = {field.path[0] for field in fields}
    stored_sections = {name: section for name, section in record.spec.items() if name in sections}
    other_sections = {name: section for name, section in spec.to_wire().items() if name not in sections}
    try:
        # Validation gives their defaults to the fields that did not exist yet when the run was stored.
        stored_spec = spec.model_validate(other_sections | stored_sections)
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        return f"a value of {name} that this version of the trainer does not know"
    stored, wanted = resolved_spec(stored_spec), resolved_spec(spec)
    for grader in (*stored.get("graders", ()), *wanted.get("graders", ())):
        del grader["timeoutSeconds"]  # A run that failed on a time limit must be able to resume with a longer one.
        if "model" in grader:
            grader["model"] = "..."  # A model may move, and `check_same_inputs` compares its content.
    context_length = record.facts.model.context_length
    if stored_spec.training.window(context_length) == spec.training.window(context_length):
        # A stored run may give its default maxLength explicitly. Any real change in truncation shows in the data hash.
        fields = [field for field in fields if field.name != "training.maxLength"]
    for field in fields:
        old, new = field.value_in(stored), field.value_in(wanted)
        if old != new:
            return f"{field.name} {_shown(old)}, not {_shown(new)}"
    return None


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def _advice_to_continue(output: UPath, record: RunRecord, spec: FineTuneJobSpec) -> str:
    uri = spec.output.uri.rstrip("/")
    if record.export:  # A job of no steps has an empty export, and no weights.
        return f". To continue from its weights in another output, set model.uri to {uri}"
    if checkpoints := committed_checkpoints(output):
        return f". To continue from its weights in another output, set model.uri to {uri}/{checkpoints[0].path}"
    return ""


def another_run(spec: FineTuneJobSpec, record: RunRecord, difference: str, advice: str = "") -> HoldsAnotherRun:
    problem = f"the output belongs to a run of {record.name!r} {difference}"
    fix = f"{NEW_OUTPUT_ADVICE}, or delete this one with {removal_command(spec.output.uri)}"
    return HoldsAnotherRun(Reason.OUTPUT_CONFLICT, f"{problem}; {fix}{advice}", "spec.output.uri")
