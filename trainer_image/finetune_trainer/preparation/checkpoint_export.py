"""Makes from a checkpoint what model/ would be at that step, in one process and a tensor at a time."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.progress import StepProgress
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.locations import POD_PROTOCOL
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_files import BASE_HASHES, MODEL_FIELD, WEIGHT_INDEX, WEIGHTS
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import identify
from finetune_trainer.model.adapter_reader import PEFT_PREFIX
from finetune_trainer.model.architecture import Architecture, find_architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.lora_targets import target_layers
from finetune_trainer.model.parameters import replace_parameters
from finetune_trainer.model.plain_checkpoint import dequantizing, plain_slices, plain_tensors
from finetune_trainer.model.ties import has_own_head, untie_head
from finetune_trainer.model.transforms.lora import ADAPTER, lora_config
from finetune_trainer.model.vocabulary import with_mean_rows
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.output.checkpoints.catalog import read_manifest
from finetune_trainer.output.checkpoints.recipe import ExportRecipe, read_recipe
from finetune_trainer.output.checkpoints.shards import StoredTensors
from finetune_trainer.output.checkpoints.state import as_stored
from finetune_trainer.output.export.adapter import write_adapter
from finetune_trainer.output.export.card import model_card
from finetune_trainer.output.export.companions import Companions, read_companion_files, write_companion_files
from finetune_trainer.output.export.folder import CARD, ExportFiles
from finetune_trainer.output.export.layout import Origin, plan_layout
from finetune_trainer.output.export.token_rows import ROWS_SUFFIX
from finetune_trainer.output.export.towers import with_merged_towers
from finetune_trainer.output.export.weights import tuned_index, write_weights
from finetune_trainer.output.files import matches_digest
from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics, progress_fields
from finetune_trainer.output.origins import BaseNotFound, StoredCheckpoint, find_checkpoint, listed_steps
from finetune_trainer.output.own_copies import OwnCopies
from finetune_trainer.output.record import RunRecord
from finetune_trainer.output.tensors import named_tensors, trainable_parameters
from finetune_trainer.output.export.description import recipe_of, usage_of
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.start import fetch_start, scratch_assignment, with_model

logger = logging.getLogger(__name__)


def export_step(
    uri: str, step: int | None, folder: Path, claims: dict[str, str], *, base_uri: str | None, trust_code: bool
) -> int:
    """For the command line. `uri` is an output or one of its checkpoints. Returns the step that was exported."""
    origin = find_checkpoint(ModelSpec(uri=uri, trust_remote_code=trust_code), claims, step)
    if origin.record.facts.model.remote_code and not trust_code:
        raise JobError(Reason.FORBIDDEN, "the run used the model's own code; pass --trust-remote-code to run it here")
    logger.info("Exporting step %d of %s", origin.checkpoint.step, origin.record.name)
    with tempfile.TemporaryDirectory(prefix="work-", dir=folder.parent) as scratch:
        origin = replace(origin, moved_base_uri=base_uri)
        try:
            export_checkpoint(origin, scratch_assignment(origin.spec, Path(scratch), claims), folder)
        except BaseNotFound as error:
            raise JobError(error.reason, f"{error.message}, or pass its address as --base") from error
    return origin.checkpoint.step


def export_checkpoint(origin: StoredCheckpoint, assignment: Assignment, folder: Path) -> None:
    """Writes nothing to the checkpoint's output. What has to be fetched goes to the .work folder of `assignment`."""
    _check_files(origin)
    fetched = _fetch_base(origin, assignment)
    # An address that reaches the output through a pod may mean nothing outside this command.
    is_through_pod = origin.output.protocol == POD_PROTOCOL and not origin.moved_base_uri
    record = origin.record if is_through_pod else origin.record.model_copy(update={"base_uri": origin.base.uri})
    base = ModelFolder(UPath(fetched.local(weights=True)), fetched.trust_code)
    task = find_objective(record.spec["training"]["objective"]).task
    architecture = find_architecture(Path(base.path.path), task, trust_remote_code=base.trust_code)
    # Loading, unlike building, finds out how the files' tensors are converted. On this device it keeps no values.
    model = dequantizing(architecture.class_to_build, Path(base.path.path), None).from_pretrained(
        base.path.path,
        config=architecture.config,
        attn_implementation="eager",
        dtype=torch.float32,
        device_map="meta",
        use_kernels=False,
        local_files_only=True,
    )
    recipe = read_recipe(origin.path) or _recipe_of_old_run(origin, assignment, base, model)
    files, weights = ExportFiles(UPath(folder)), _StoredWeights(origin)
    _tie_as_trained(model, weights)
    if recipe.vocabulary_size:
        model.resize_token_embeddings(recipe.vocabulary_size, mean_resizing=False)
    is_adapter = recipe.lora is not None
    earlier = _earlier_adapter(origin, assignment, base) if recipe.changes_towers else None
    if is_adapter:
        _write_adapter(files, model, architecture, base, recipe, weights, record, earlier)
        hashes = record.model_files or identify(base, earlier={})
        files.write(BASE_HASHES, ExpectedBase(record.model_commit, hashes).to_bytes())
    else:
        _write_whole_model(files, model, base, recipe, weights, earlier)
    companions = read_companion_files(base, remote_code=record.facts.model.remote_code)
    write_companion_files(files, recipe.applied_to(companions), is_adapter=is_adapter)

    history = parse_metrics((origin.path / METRICS_NAME).read_bytes())
    progress = StepProgress(step=len(history), total_steps=record.total_steps, exported_step=len(history))
    progress = progress.model_copy(update=progress_fields(record.held_out_before, history[-1].held_out))
    usage = usage_of(architecture, recipe, is_adapter=is_adapter)
    files.write(CARD, model_card(record, history, usage, progress))


class _StoredWeights:
    def __init__(self, origin: StoredCheckpoint) -> None:
        self._tensors = StoredTensors(origin.path)
        self._path = origin.checkpoint.path

    def __contains__(self, name: str) -> bool:
        return as_stored(f"weight/{name}", self._tensors.names) in self._tensors.names

    def read(self, name: str) -> Tensor:
        if name not in self:
            message = f"{self._path} lacks {name}; export it with the version of the trainer that wrote it"
            raise JobError(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD)
        return self._tensors.read(as_stored(f"weight/{name}", self._tensors.names))


def _tie_as_trained(model: Any, weights: _StoredWeights) -> None:
    """Without values, transformers cannot see whether the files' two tables are equal. The checkpoint shows it."""
    model.tie_weights()
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = [path for path, layer in model.named_modules() if layer in tables]
    apart = (f"{path}.weight" in weights or f"{PEFT_PREFIX}{path}{ROWS_SUFFIX}.{ADAPTER}" in weights for path in paths)
    if len(paths) == 2 and all(apart) and not has_own_head(model):
        untie_head(model)


def _earlier_adapter(origin: StoredCheckpoint, assignment: Assignment, base: ModelFolder) -> EarlierAdapter:
    """The run's own copy of the adapter that it started from, or else the original."""
    record = origin.record
    assert record.parent is not None
    if kept := OwnCopies(origin.output).named(record.parent.kept):
        folder = origin.output / kept
    else:
        changes = {"uri": record.parent.uri, "revision": record.parent.commit or "main"}
        start = fetch_start(with_model(assignment, origin.spec.model_copy(update=changes)))
        if start.model.tuned is None or start.adapter_hash != record.adapter_hash:
            problem = f"{record.parent.uri} is not the adapter that {record.name!r} started from"
            raise JobError(Reason.MODEL_NOT_FOUND, f"{problem}; restore it, as it changed a tower", MODEL_FIELD)
        folder = start.model.tuned
    directory, task = local_copy(folder), find_objective(record.spec["training"]["objective"]).task
    return EarlierAdapter.read(directory, find_architecture(directory, task, trust_remote_code=base.trust_code))


def _write_whole_model(
    files: ExportFiles,
    model: Any,
    base: ModelFolder,
    recipe: ExportRecipe,
    weights: _StoredWeights,
    earlier: EarlierAdapter | None,
) -> None:
    # A checkpoint holds tied weights once, under their first name.
    first_names = {parameter: name for name, parameter in model.named_parameters() if parameter.is_floating_point()}
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if tensor in first_names}
    in_fp32 = recipe.precision == "fp32"
    stored = with_merged_towers(plain_tensors(base), earlier, in_fp32=in_fp32)
    layout = plan_layout(model, tensors, set(tensors), stored, in_fp32=in_fp32)
    write_weights(files, model, layout, stored, lambda name: weights.read(first_names[tensors[name]]))
    if WEIGHTS not in base.files:
        files.write(WEIGHT_INDEX, tuned_index((base.path / WEIGHT_INDEX).read_bytes(), layout, stored))


def _write_adapter(
    files: ExportFiles,
    model: Any,
    architecture: Architecture,
    base: ModelFolder,
    recipe: ExportRecipe,
    weights: _StoredWeights,
    record: RunRecord,
    earlier: EarlierAdapter | None,
) -> None:
    assert recipe.lora is not None
    paths = [
        path for path in target_layers(model, None) if f"base_model.model.{path}.lora_A.{ADAPTER}.weight" in weights
    ]
    lora = recipe.lora.model_copy(update={"target_modules": paths})
    if recipe.token_ids:
        _load_token_tables(model, base, DTYPES[recipe.precision])
    config = lora_config(model, lora, recipe.token_ids, causal=architecture.causal)
    adapted = get_peft_model(model, config, low_cpu_mem_usage=True)
    values = {parameter: weights.read(name) for name, parameter in trainable_parameters(adapted).items()}
    replace_parameters(adapted, lambda _, parameter: values.get(parameter, parameter))
    write_adapter(files, adapted, architecture, record.base_address.removeprefix("hf://"), record.model_commit, earlier)


def _load_token_tables(model: Any, base: ModelFolder, dtype: torch.dtype) -> None:
    """Trained rows are exported as differences from the base's, in the type in which the run held those."""
    tables = (*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters())
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if any(tensor is t for t in tables)}
    values: dict[Tensor, Tensor] = {}
    stored = plain_slices(base, dtype)
    for exported in plan_layout(model, tensors, (), plain_tensors(base), in_fp32=False).values():
        for name, (_, origin) in exported.items():
            if isinstance(origin, Origin):
                table = tensors[origin.parameters[0]]
                values[table] = with_mean_rows(stored[name][...].to(dtype), len(table))
    replace_parameters(model, lambda _, parameter: values.get(parameter, parameter))


def _check_files(origin: StoredCheckpoint) -> None:
    manifest = read_manifest(origin.output, origin.checkpoint)
    assert manifest is not None
    for name, digest in manifest.files.items():
        if not matches_digest(origin.path / name, digest):
            problem = f"{origin.checkpoint.path}/{name} is missing or corrupt"
            message = f"{problem}; copy it again, or name another step: {listed_steps(origin.output)}"
            raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


def _fetch_base(origin: StoredCheckpoint, assignment: Assignment) -> ModelFolder:
    record = origin.record
    try:
        base = fetch_start(with_model(assignment, origin.base)).model
    except JobError as error:
        if error.reason != Reason.MODEL_NOT_FOUND:
            raise
        message = f"{origin.base.uri}, the base of {record.name!r}, cannot be read ({error.message}); restore it"
        raise BaseNotFound(error.reason, message, MODEL_FIELD) from error
    if difference := origin.expected_base.compare(base)[0]:
        raise origin.wrong_base(difference)
    return base


def _recipe_of_old_run(
    origin: StoredCheckpoint, caller: Assignment, base: ModelFolder, model: nn.Module
) -> ExportRecipe:
    """Version 0.1.0 did not store the template and the tokens that it trained, so the data must show them again."""
    logger.info("Reading the run's data, to find the template and the tokens that it trained")
    record = origin.record
    model_spec = record.spec["model"] | {"uri": base.path.path, "trustRemoteCode": base.trust_code, "cacheUri": None}
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        spec = FineTuneJobSpec.model_validate(record.spec | {"model": model_spec, "output": {"uri": scratch}})
        assignment = caller.model_copy(update={"spec": spec})
        prepare(assignment, record)
        prepared, precision = open_prepared(assignment), record.plan["precision"]
        companions = Companions.read(base, model, spec.model, prepared, in_fp32=precision == "fp32")
    return recipe_of(spec, prepared, companions, precision)
