"""What a model's address names: a whole model, an adapter, or a run's checkpoint. An output stands for its model/."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import is_complete
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import WORK_FOLDER, resolve_mounted
from finetune_trainer.data.images.processor_files import adapter_processor_files
from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import read_model_facts, with_adapter
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD, TEMPLATE_FOLDER, IsAdapter, is_adapter
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model
from finetune_trainer.data.sources.parent import PARENTS_FOLDER, Parent
from finetune_trainer.output.checkpoints.catalog import Checkpoint, read_manifest, whole_checkpoints
from finetune_trainer.output.checkpoints.recipe import read_recipe
from finetune_trainer.output.export.settings import tuned_config
from finetune_trainer.output.export.tokenizer_files import TEMPLATE, Files
from finetune_trainer.output.files import read_if_present
from finetune_trainer.output.foreign_files import refuse_links_out
from finetune_trainer.output.record import RECORD_NAME, RunRecord, read_record

T = TypeVar("T")


@dataclass(frozen=True)
class WholeModel:
    """An address on the hub counts as one until it is opened."""

    spec: ModelSpec
    parent: Parent | None = None


@dataclass(frozen=True)
class StoredAdapter:
    spec: ModelSpec
    folder: AdapterFolder
    parent: Parent

    @property
    def base(self) -> ModelSpec:
        return self.folder.base(self.spec)


@dataclass(frozen=True)
class StoredCheckpoint:
    spec: ModelSpec
    output_uri: str
    output: UPath
    record: RunRecord
    checkpoint: Checkpoint
    moved_base_uri: str | None = None

    @property
    def base_uri(self) -> str:
        return self.moved_base_uri or self.record.base_uri or str(self.record.spec["model"]["uri"])

    @property
    def path(self) -> UPath:
        return self.output / self.checkpoint.path

    @property
    def parent(self) -> Parent:
        return _made_by(self.record, self.spec.uri, self.checkpoint.step)

    @property
    def base(self) -> ModelSpec:
        """The run's own copy of its base is taken where it still has one."""
        record, uri = self.record, self.base_uri
        changes = {"uri": uri, "revision": record.model_commit or "main"}
        download = f"models/{uri.removeprefix('hf://').strip('/').replace('/', '--')}/{record.model_commit}"
        if record.model_commit and is_complete(self.output / WORK_FOLDER / download):
            changes["cache_uri"] = f"{self.output_uri}/{WORK_FOLDER}"
        if record.parent and record.parent.kept and record.parent.uri == uri:
            kept = f"{WORK_FOLDER}/{PARENTS_FOLDER}/{record.parent.kept}"
            if is_complete(self.output / kept):
                changes["uri"] = f"{self.output_uri}/{kept}"
        return self.spec.model_copy(update=changes)


Origin = WholeModel | StoredAdapter | StoredCheckpoint


def find_origin(spec: ModelSpec, claims: Mapping[str, str]) -> Origin:
    scheme = parse_uri(spec.uri).scheme
    if scheme == "job":
        message = f"{spec.uri} names a job in a cluster; on this machine, name that job's output folder"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    if scheme == "hf":
        return WholeModel(spec)
    uri = spec.uri.rstrip("/")
    with named_storage_errors(MODEL_FIELD):
        if checkpoint := Checkpoint.named(uri.rpartition("/")[2]):
            return _checkpoint_at(spec, claims, checkpoint)
        model = stored_model(spec, claims)
        if _exporter_of(model, uri):
            refuse_links_out(model.path.parent)
        if is_adapter(model.files):
            return StoredAdapter(spec, AdapterFolder(model.path), _exporter_of(model, uri) or Parent(uri=uri))
        if CONFIG in model.files or RECORD_NAME not in model.files:
            return WholeModel(spec, _exporter_of(model, uri))
        refuse_links_out(model.path)
        if not (model.path / "model").is_dir():
            raise _unfinished(model.path, uri)
    return find_origin(spec.model_copy(update={"uri": f"{uri}/model"}), claims)


def find_checkpoint(spec: ModelSpec, claims: Mapping[str, str], step: int | None) -> StoredCheckpoint:
    """That of `step`, or else the one that the address names, or else the output's newest."""
    uri = spec.uri.rstrip("/")
    if named := Checkpoint.named(uri.rpartition("/")[2]):
        uri, step = uri.removesuffix(f"/{named.path}"), step or named.step
    with named_storage_errors(MODEL_FIELD):
        output = resolve_mounted(uri, claims, {})
        refuse_links_out(output)
        record = read_record(output)
        if record is None:
            raise JobError(Reason.MODEL_NOT_FOUND, f"{uri} holds no {RECORD_NAME}; name the folder of a job's output")
        checkpoint = next((found for found in whole_checkpoints(output) if step in (None, found.step)), None)
        if checkpoint is None:
            which = f"step {step} of {uri}" if step else uri
            raise JobError(Reason.MODEL_NOT_FOUND, f"{which} cannot be exported; {listed_steps(output)}")
    return StoredCheckpoint(
        spec.model_copy(update={"uri": f"{uri}/{checkpoint.path}"}), uri, output, record, checkpoint
    )


def adapter_on_hub(spec: ModelSpec, folder: Path) -> StoredAdapter:
    """Downloads it into `folder`."""
    adapter = AdapterFolder.download(spec, folder)
    return StoredAdapter(spec, adapter, Parent(uri=spec.uri, commit=adapter.commit))


class OpenedBase(NamedTuple, Generic[T]):
    model: T
    """The whole model under an address."""
    tuned_files: Callable[[ModelFolder], Files]
    """Makes of that model's small files those that hold for the address."""
    adapter_rank: int | None = None
    adapter_has_experts: bool = False


def open_base(spec: ModelSpec, claims: Mapping[str, str], open_model: Callable[[ModelSpec], T]) -> OpenedBase[T]:
    """For commands that load no weights."""
    origin = find_origin(spec, claims)
    if isinstance(origin, StoredCheckpoint):
        recipe, under = read_recipe(origin.path), open_base(origin.base, claims, open_model)
        if recipe is None:
            return under._replace(adapter_rank=origin.record.spec.get("lora", {}).get("rank"))
        rank, experts = (recipe.lora.rank, recipe.lora.experts) if recipe.lora else (None, False)
        return OpenedBase(under.model, lambda base: recipe.applied_to(under.tuned_files(base)), rank, experts)
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        if isinstance(origin, WholeModel):
            try:
                return OpenedBase(open_model(origin.spec), small_files_of)
            except IsAdapter:
                origin = adapter_on_hub(spec, Path(scratch))
        adapter = origin.folder
        brought, size = adapter.tokenizer_files(), adapter.vocabulary_size()
        base_origin = find_origin(origin.base, claims)
        if isinstance(base_origin, StoredCheckpoint):
            model = open_base(origin.base, claims, open_model).model
        else:
            model = open_model(base_origin.spec)  # This refuses a base that is an adapter too.
        return OpenedBase(
            model, lambda base: files_with_adapter(base, brought, size), adapter.rank, adapter.has_experts
        )


def facts_without_weights(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFacts:
    base = open_base(spec, claims, lambda whole: read_model_facts(whole, claims))
    return with_adapter(base.model, base.adapter_rank, base.adapter_has_experts)


def small_files_of(model: ModelFolder) -> Files:
    return {name: (model.path / name).read_bytes() for name in model.small_files}


def files_with_adapter(base: ModelFolder, brought: Files, vocabulary_size: int) -> Files:
    """The config, tokenizer and processor that the adapter was trained with. `brought` are the adapter's own files."""
    files = small_files_of(base)
    if settings := brought.get("tokenizer_config.json"):
        # The base's templates would win over one that the adapter keeps in another place.
        files = {name: content for name, content in files.items() if not name.startswith(f"{TEMPLATE_FOLDER}/")}
        template = json.loads(settings).get("chat_template")
        if isinstance(template, str) and TEMPLATE in files:
            files[TEMPLATE] = template.encode()
    base_size = ModelConfig(base.path).vocabulary_size or 0
    grown_size = vocabulary_size if vocabulary_size > base_size > 0 else None
    config = tuned_config(files[CONFIG], in_fp32=False, base_size=base_size, grown_size=grown_size)
    return files | brought | adapter_processor_files(base.processor_files(), brought) | {CONFIG: config}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def listed_steps(output: UPath) -> str:
    names = [checkpoint.path for checkpoint in whole_checkpoints(output)]
    return f"its checkpoints are {', '.join(names):.600}" if names else "it has no checkpoint"


def _checkpoint_at(spec: ModelSpec, claims: Mapping[str, str], checkpoint: Checkpoint) -> Origin:
    output_uri = spec.uri.rstrip("/").removesuffix(f"/{checkpoint.path}")
    output = stored_model(spec.model_copy(update={"uri": output_uri}), claims)
    if CONFIG in output.files and output_uri == spec.uri.rstrip("/"):
        return WholeModel(spec)  # It only has the name of a checkpoint.
    refuse_links_out(output.path)
    record = read_record(output.path)
    if record is None:
        message = f"a checkpoint is read in its output's checkpoints folder, beside {RECORD_NAME}; copy that file too"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    if not read_manifest(output.path, checkpoint):
        message = f"{output_uri} has no whole {checkpoint.path}; {listed_steps(output.path)}"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    return StoredCheckpoint(spec, output_uri, output.path, record, checkpoint)


def _exporter_of(model: ModelFolder, uri: str) -> Parent | None:
    """The run that exported the folder, if it still lies in that run's output."""
    if model.path.name not in ("model", "merged"):
        return None
    try:
        record = RunRecord.model_validate_json(read_if_present(model.path.parent / RECORD_NAME) or b"")
    except (PermissionError, ValueError):
        return None  # It is someone else's folder of that name, or the job may read nothing beside it.
    return _made_by(record, uri, record.exported_step)


def _made_by(record: RunRecord, uri: str, step: int | None) -> Parent:
    return Parent(uri=uri, name=record.name, step=step, quantization=record.spec["model"].get("quantization"))


def _unfinished(output: UPath, uri: str) -> JobError:
    problem = f"the run in {uri} has exported no model"
    return JobError(
        Reason.MODEL_NOT_FOUND, f"{problem}; finish it, or name a checkpoint: {listed_steps(output)}", MODEL_FIELD
    )
