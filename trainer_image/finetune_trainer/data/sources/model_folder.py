"""A model as a folder of files, on a volume or on S3."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.known_files import is_known, known_files, refuse_stray_links
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD, TEMPLATE_FOLDER, StoredTensor
from finetune_trainer.data.sources.quantized_files import check_tensors, find_scheme

logger = logging.getLogger(__name__)

_LISTED_NAMES = 50
_SAMPLES = 64
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class ModelFolder:
    path: UPath
    trust_code: bool
    commit: str | None = None
    hub_hashes: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file for which the hub has just given one."""
    adapter_path: UPath | None = None
    """The folder of an adapter on this model. Its config and tokenizer override the model's."""

    @cached_property
    def files(self) -> list[str]:
        return listed_files(self.path)

    @property
    def tokenizing_files(self) -> tuple[UPath, list[str]]:
        """The folder and the names of the files that decide how rows become tokens."""
        if self.adapter_path is None:
            return self.path, self.small_files
        return self.adapter_path, model_files.settings_files(listed_files(self.adapter_path), code=self.trust_code)

    @property
    def small_files(self) -> list[str]:
        return model_files.small_files(self.files, code=self.trust_code)

    def processor_files(self) -> dict[str, bytes]:
        """Returns the files that decide how images become pixel tensors. An adapter's files override the model's."""
        names = (
            set(listed_files(self.adapter_path)).intersection(model_files.PROCESSOR_FILES) if self.adapter_path else ()
        )
        return self.own_processor_files() | {
            name: ((self.adapter_path or self.path) / name).read_bytes() for name in names
        }

    def own_processor_files(self) -> dict[str, bytes]:
        names = [CONFIG, *(name for name in model_files.PROCESSOR_FILES if name in self.files)]
        return {name: (self.path / name).read_bytes() for name in names}

    @property
    def weight_files(self) -> list[str]:
        return model_files.weight_files(self.files, self.path.joinpath)

    @property
    def needed_files(self) -> list[str]:
        return sorted({*self.small_files, model_files.weights_entry(self.files), *self.weight_files})

    @cached_property
    def companion_files(self) -> list[str]:
        """The files besides the weights that an export copies."""
        return known_files(self.path, self.possible_companions)

    @cached_property
    def possible_companions(self) -> list[str]:
        files = {name: self.path / name for name in self.files}
        return model_files.possible_companions(
            {name: file.stat().st_size for name, file in files.items() if file.is_file()}
        )

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        headers = (model_files.read_tensors(self.path / name) for name in self.weight_files)
        return {name: tensor for header in headers for name, tensor in header.items()}

    def check_weights(self) -> None:
        """Refuses truncated or unreadable weight files, which would otherwise fail only after GPUs are allocated."""
        # The last tensor of each file comes last here, and so gives that file's expected size.
        ends = {tensor.file: tensor.end for tensor in sorted(self.tensors.values(), key=lambda tensor: tensor.end)}
        for file, end in ends.items():
            if (size := file.stat().st_size) < end:
                raise model_files.damaged(file.name, f"has {size:,} of its {end:,} bytes")
        check_tensors(find_scheme(ModelConfig(self.path)), self.tensors)

    def sampled_hash(self) -> str:
        """Returns a hash of the config and of evenly spaced samples of each weight file.

        A run.json without `modelFiles` identifies its model only by this hash, so the method must never change.
        """
        digest = hashlib.sha256((self.path / CONFIG).read_bytes())
        for file in (self.path / name for name in self.weight_files):
            size = file.stat().st_size
            starts = list(range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)))
            ends = [min(size, start + _SAMPLE_BYTES) for start in starts]
            digest.update(str(size).encode())
            for sample in file.fs.cat_ranges([file.path] * len(starts), starts, ends, on_error="raise"):
                digest.update(sample)
        return digest.hexdigest()

    def local(self, *, weights: bool) -> Path:
        if weights:
            return local_copy(self.path, {*self.needed_files, *self.companion_files})
        return local_copy(*self.tokenizing_files)


def listed_files(folder: UPath) -> list[str]:
    names = [file.name for file in folder.iterdir()]
    if TEMPLATE_FOLDER in names:
        names += [f"{TEMPLATE_FOLDER}/{file.name}" for file in (folder / TEMPLATE_FOLDER).iterdir()]
    refuse_stray_links(folder, [name for name in names if is_known(name) or name in model_files.ADAPTER_SETTINGS])
    return names


def log_left_out(names: Collection[str], uri: str) -> None:
    if names:
        listed = ", ".join(sorted(names)[:_LISTED_NAMES])
        more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
        logger.info(
            "These files of %s are not copied into the export, because their type is unknown: %s%s", uri, listed, more
        )


def stored_model(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFolder:
    path = resolve_mounted(spec.uri, claims, {})
    with named_storage_errors(MODEL_FIELD):
        if not path.is_dir():
            advice = "name the folder that holds config.json, or hf://owner/name for a model on the hub"
            raise JobError(Reason.MODEL_NOT_FOUND, f"{spec.uri} is not a folder; {advice}", MODEL_FIELD)
    return ModelFolder(path, spec.trust_remote_code)
