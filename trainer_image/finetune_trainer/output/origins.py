"""Resolves a model's address to a whole model, an adapter or a checkpoint. An output folder resolves to its model/."""

import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts, NamedModelFacts, RewardModelFacts
from finetune_api.images import is_image
from finetune_api.named_models import TEACHER_FIELD, errors_about, named_models
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import is_complete
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import WORK_FOLDER, resolve_mounted
from finetune_trainer.data.images.processor_files import adapter_processor_files
from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.config_overrides import Settings, stored_patch
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.image import image_entry
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import read_model_facts, with_adapter
from finetune_trainer.data.sources.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIG_PATCH,
    MODEL_FIELD,
    TEMPLATE_FOLDER,
    IsAdapter,
    is_adapter,
    parse_json_object,
)
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model
from finetune_trainer.data.sources.parent import Parent
from finetune_trainer.output.checkpoints.catalog import Checkpoint, committed_checkpoints, read_manifest
from finetune_trainer.output.checkpoints.recipe import read_recipe
from finetune_trainer.output.export.settings import patched_config, tuned_config
from finetune_trainer.output.export.tokenizer_files import TEMPLATE, Files
from finetune_trainer.output.files import read_if_present
from finetune_trainer.output.foreign_files import refuse_links_out
from finetune_trainer.output.own_copies import OwnCopies
from finetune_trainer.output.record import RECORD_NAME, RunRecord, read_record

T = TypeVar("T")
_QUICKLY_HASHED_BYTES = 2**30


@dataclass(frozen=True)
class WholeModel:
    """A complete model. An address on the hub or in a registry is assumed to be one until it is opened."""

    spec: ModelSpec
    parent: Parent | None = None


@dataclass(frozen=True)
class StoredAdapter:
    spec: ModelSpec
    folder: AdapterFolder
    parent: Parent
    base: ModelSpec
    expected_base: ExpectedBase | None
    """The hashes of the base that the adapter was trained on, or None if nothing records them."""

    def wrong_base(self, difference: str) -> JobError:
        problem = f"{self.base.uri} is not the model that {self.parent.uri} was trained on, as its {difference} shows"
        fix = f"restore that model, or set base_model_name_or_path in {ADAPTER_CONFIG} to where it is now"
        return JobError(Reason.MODEL_NOT_FOUND, f"{problem}; {fix}", MODEL_FIELD)


class BaseNotFound(JobError):
    """A checkpoint's base is gone, or has been replaced by a different model."""


@dataclass(frozen=True)
class StoredCheckpoint:
    spec: ModelSpec
    output_uri: str
    output: UPath
    record: RunRecord
    checkpoint: Checkpoint
    moved_base_uri: str | None = None

    @property
    def path(self) -> UPath:
        return self.output / self.checkpoint.path

    @property
    def parent(self) -> Parent:
        return _made_by(self.record, self.spec.uri, self.checkpoint.step)

    @property
    def expected_base(self) -> ExpectedBase:
        return self.record.expected_base

    @cached_property
    def base(self) -> ModelSpec:
        record = self.record.model_copy(update={"base_uri": self.moved_base_uri or self.record.base_uri})
        return base_of_run(record, self.spec, self.output_uri, self.output)

    def wrong_base(self, difference: str) -> JobError:
        problem = f"{self.base.uri} is not the model that {self.record.name!r} was trained on"
        message = f"{problem}, as its {difference} shows; restore that model"
        return BaseNotFound(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


Origin = WholeModel | StoredAdapter | StoredCheckpoint


def find_origin(spec: ModelSpec, claims: Mapping[str, str]) -> Origin:
    scheme = parse_uri(spec.uri).scheme
    if scheme == "job":
        message = f"{spec.uri} names a job in a cluster; on this machine, name that job's output folder"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    if scheme in ("hf", "oci"):
        return WholeModel(spec)
    uri = spec.uri.rstrip("/")
    with named_storage_errors(MODEL_FIELD):
        if checkpoint := Checkpoint.named(uri.rpartition("/")[2]):
            return _checkpoint_at(spec, claims, checkpoint)
        model = stored_model(spec, claims)
        if _exporter_of(model):
            refuse_links_out(model.path.parent)
        if is_adapter(model.files):
            return _adapter_at(spec, model)
        if CONFIG in model.files or RECORD_NAME not in model.files:
            record = _exporter_of(model)
            return WholeModel(spec, _made_by(record, uri, record.exported_step) if record else None)
        refuse_links_out(model.path)
        if not (model.path / "model").is_dir():
            _refuse_evaluation(read_record(model.path), uri)
            raise _unfinished(model.path, uri)
    return find_origin(spec.model_copy(update={"uri": f"{uri}/model"}), claims)


def find_checkpoint(spec: ModelSpec, claims: Mapping[str, str], step: int | None) -> StoredCheckpoint:
    """Returns the checkpoint of `step`, or else the one that the address names, or else the output's newest."""
    uri = spec.uri.rstrip("/")
    if named := Checkpoint.named(uri.rpartition("/")[2]):
        uri, step = uri.removesuffix(f"/{named.path}"), step or named.step
    with named_storage_errors(MODEL_FIELD):
        output = resolve_mounted(uri, claims, {})
        refuse_links_out(output)
        record = read_record(output)
        if record is None:
            raise JobError(Reason.MODEL_NOT_FOUND, f"{uri} holds no {RECORD_NAME}; name the folder of a job's output")
        _refuse_evaluation(record, uri)
        checkpoint = next((found for found in committed_checkpoints(output) if step in (None, found.step)), None)
        if checkpoint is None:
            which = f"step {step} of {uri}" if step else uri
            raise JobError(Reason.MODEL_NOT_FOUND, f"{which} cannot be exported; {listed_steps(output)}")
    return StoredCheckpoint(
        spec.model_copy(update={"uri": f"{uri}/{checkpoint.path}"}), uri, output, record, checkpoint
    )


def download_adapter(spec: ModelSpec, folder: Path) -> StoredAdapter:
    """Downloads an adapter from the hub into `folder`, or from a registry."""
    adapter = AdapterFolder.download(spec, folder)
    parent = Parent(uri=spec.uri, commit=adapter.commit)
    return StoredAdapter(spec, adapter, parent, adapter.base(spec), adapter.expected_base)


def base_of_run(record: RunRecord, spec: ModelSpec, output_uri: str, output: UPath) -> ModelSpec:
    """Returns `spec` with the address of the run's base, preferring the output's own copy if it has one."""
    uri = record.base_address
    changes = {"uri": uri, "revision": record.model_commit or "main"}
    download = f"models/{uri.removeprefix('hf://').strip('/').replace('/', '--')}/{record.model_commit}"
    if is_image(uri):
        download = image_entry(record.model_commit or "")
    if record.model_commit and is_complete(output / WORK_FOLDER / download):
        changes["cache_uri"] = f"{output_uri}/{WORK_FOLDER}"
    if own_copy := OwnCopies(output).of_base(uri, record.expected_base):
        changes["uri"] = f"{output_uri}/{own_copy}"
    return spec.model_copy(update=changes)


class OpenedBase(NamedTuple, Generic[T]):
    model: T
    """The result of opening the base model."""
    tuned_files: Callable[[ModelFolder], Files]
    """A function that returns the small files of the base's folder, with the adapter's or checkpoint's changes."""
    adapter_rank: int | None = None
    adapter_has_experts: bool = False
    adapter_outputs: int | None = None
    """The number of outputs of the sequence head that the adapter holds, if it holds one."""
    adapter_modules: Sequence[str] = ()
    """The names of the modules that the adapter trains in full."""
    config_patch: Settings | None = None
    """The values that the adapter or the checkpoint has changed in the base's config."""


def open_base(
    spec: ModelSpec, claims: Mapping[str, str], open_model: Callable[[ModelSpec], T], max_hashed_bytes: float = math.inf
) -> OpenedBase[T]:
    """Opens the base without loading its weights.

    A base of up to `max_hashed_bytes` may be read to check its hashes.
    """
    origin = find_origin(spec, claims)
    if isinstance(origin, StoredCheckpoint):
        recipe, under = read_recipe(origin.path), open_base(origin.base, claims, open_model, max_hashed_bytes)
        _check_base(origin, claims, max_hashed_bytes)
        if recipe is None:
            return under._replace(adapter_rank=origin.record.spec.get("lora", {}).get("rank"))
        rank, experts = (recipe.lora.rank, recipe.lora.experts) if recipe.lora else (None, False)
        return OpenedBase(
            under.model,
            lambda base: recipe.applied_to(under.tuned_files(base)),
            rank,
            experts,
            adapter_modules=(recipe.lora and recipe.lora.train_modules) or (),
            config_patch=recipe.config_patch,
        )
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        if isinstance(origin, WholeModel):
            try:
                return OpenedBase(open_model(origin.spec), small_files_of)
            except IsAdapter:
                origin = download_adapter(spec, Path(scratch))
        adapter = origin.folder
        adapter_files, size, outputs = adapter.tokenizer_files(), adapter.vocabulary_size(), adapter.head_outputs()
        base_origin = find_origin(origin.base, claims)
        if isinstance(base_origin, StoredCheckpoint):
            model = open_base(origin.base, claims, open_model, max_hashed_bytes).model
        else:
            model = open_model(base_origin.spec)  # This refuses a base that is an adapter too.
        _check_base(origin, claims, max_hashed_bytes)
        return OpenedBase(
            model,
            lambda base: files_with_adapter(base, adapter_files, size),
            adapter.rank,
            adapter.has_experts,
            outputs,
            adapter.whole_modules,
            stored_patch(adapter.path),
        )


def facts_without_weights(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFacts:
    base = open_base(spec, claims, partial(read_model_facts, claims=claims), _QUICKLY_HASHED_BYTES)
    if base.config_patch:  # It is known only once the base has been opened.
        base = open_base(spec, claims, partial(read_model_facts, claims=claims, inherited=base.config_patch), 0)
    return with_adapter(base.model, base.adapter_rank, base.adapter_has_experts)


def facts_of_named_models(spec: FineTuneJobSpec, claims: Mapping[str, str]) -> NamedModelFacts:
    facts = {}
    for field, model in named_models(spec).items():
        with errors_about(field):
            facts[field] = facts_without_weights(model, claims)
    trained, teacher = facts.pop(MODEL_FIELD), facts.pop(TEACHER_FIELD, None)
    return NamedModelFacts(model=trained, teacher=teacher, reward_models=RewardModelFacts.of(list(facts.values())))


def small_files_of(model: ModelFolder) -> Files:
    return {name: (model.path / name).read_bytes() for name in model.small_files}


def files_with_adapter(base: ModelFolder, adapter_files: Files, vocabulary_size: int) -> Files:
    """Returns the config, tokenizer and processor files that the adapter was trained with.

    `adapter_files` holds the adapter's own files.
    """
    files = small_files_of(base)
    if settings := adapter_files.get("tokenizer_config.json"):
        # The base's templates would win over one that the adapter keeps in another place.
        files = {name: content for name, content in files.items() if not name.startswith(f"{TEMPLATE_FOLDER}/")}
        template = json.loads(settings).get("chat_template")
        if isinstance(template, str) and TEMPLATE in files:
            files[TEMPLATE] = template.encode()
    base_size = ModelConfig(base.path).vocabulary_size or 0
    resized_vocabulary = vocabulary_size if vocabulary_size > base_size > 0 else None
    inherited = parse_json_object(adapter_files.get(CONFIG_PATCH, b"{}"), CONFIG_PATCH)
    config = patched_config(files[CONFIG], ModelConfig(base.path, inherited=inherited).patch)
    config = tuned_config(config, in_fp32=False, base_size=base_size, resized_vocabulary=resized_vocabulary)
    return files | adapter_files | adapter_processor_files(base.processor_files(), adapter_files) | {CONFIG: config}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def listed_steps(output: UPath) -> str:
    names = [checkpoint.path for checkpoint in committed_checkpoints(output)]
    return f"its checkpoints are {', '.join(names):.600}" if names else "it has no checkpoint"


def _checkpoint_at(spec: ModelSpec, claims: Mapping[str, str], checkpoint: Checkpoint) -> Origin:
    output_uri = spec.uri.rstrip("/").removesuffix(f"/{checkpoint.path}")
    output = stored_model(spec.model_copy(update={"uri": output_uri}), claims)
    if CONFIG in output.files and output_uri == spec.uri.rstrip("/"):
        return WholeModel(spec)  # It is a model folder that is only named like a checkpoint.
    refuse_links_out(output.path)
    record = read_record(output.path)
    if record is None:
        message = f"a checkpoint is read in its output's checkpoints folder, beside {RECORD_NAME}; copy that file too"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    if not read_manifest(output.path, checkpoint):
        message = f"{output_uri} has no complete {checkpoint.path}; {listed_steps(output.path)}"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    return StoredCheckpoint(spec, output_uri, output.path, record, checkpoint)


def _adapter_at(spec: ModelSpec, model: ModelFolder) -> StoredAdapter:
    uri, adapter, record = spec.uri.rstrip("/"), AdapterFolder(model.path), _exporter_of(model)
    parent = _made_by(record, uri, record.exported_step) if record else Parent(uri=uri)
    expected = adapter.expected_base
    if record and "lora" in record.spec:
        expected = expected.with_stamps_of(record.model_files or {}) if expected else record.expected_base
    own_copy = None
    with suppress(PermissionError):  # The job may have access to the adapter's folder only.
        if parse_uri(uri).path:  # The root of a claim or a bucket has no parent folder.
            own_copy = OwnCopies(model.path.parent).of_base(adapter.base_name, expected)
    if own_copy is None:
        return StoredAdapter(spec, adapter, parent, adapter.base(spec), expected)
    base = spec.model_copy(update={"uri": f"{uri.rpartition('/')[0]}/{own_copy}"})
    return StoredAdapter(spec, adapter, parent, base, expected)


def _check_base(origin: StoredAdapter | StoredCheckpoint, claims: Mapping[str, str], max_bytes: float) -> None:
    """Refuses a base that does not match the recorded hashes.

    A base that is itself a checkpoint is skipped, because it has no files to compare until it has been exported.
    """
    base, expected = find_origin(origin.base, claims), origin.expected_base
    if expected and isinstance(base, WholeModel):
        with named_storage_errors(MODEL_FIELD):
            difference = expected.difference_without_fetching(base.spec, claims, max_bytes)
        if difference:
            raise origin.wrong_base(difference)


def _exporter_of(model: ModelFolder) -> RunRecord | None:
    """Returns the record of the run that exported the folder, if the folder is still in that run's output."""
    if model.path.name not in ("model", "merged"):
        return None
    try:
        return RunRecord.model_validate_json(read_if_present(model.path.parent / RECORD_NAME) or b"")
    except (PermissionError, ValueError):
        return None  # The parent folder is not an output, or the job is not allowed to read it.


def _made_by(record: RunRecord, uri: str, step: int | None) -> Parent:
    return Parent(uri=uri, name=record.name, step=step, quantization=record.quantization)


def _refuse_evaluation(record: RunRecord | None, uri: str) -> None:
    if record and record.total_steps == 0:
        problem = f"{uri} holds only an evaluation, which has no model or checkpoint of its own"
        message = f"{problem}; the model that it evaluated is {record.spec['model']['uri']}"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


def _unfinished(output: UPath, uri: str) -> JobError:
    problem = f"the run in {uri} has exported no model"
    return JobError(
        Reason.MODEL_NOT_FOUND, f"{problem}; finish it, or name a checkpoint: {listed_steps(output)}", MODEL_FIELD
    )
