"""Reads a PEFT adapter's folder: the base that it names, and the other files that it holds. It needs no torch."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.images import IMAGE, is_image
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.image import ModelImage
from finetune_trainer.data.sources.known_files import is_known
from finetune_trainer.data.sources.model import hub_repository
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import is_token_table
from finetune_trainer.data.sources.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_HASHES,
    CLASSIFIER_CONFIG,
    CONFIG,
    CONFIG_PATCH,
    MODEL_FIELD,
)
from finetune_trainer.data.sources.model_folder import ModelFolder, listed_files

ADAPTER_PICKLE = "adapter_model.bin"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)")
_ADDRESS = re.compile(r"(pvc|s3)://.+")
_OUTPUT_WEIGHT = re.compile(r"base_model\.model\.(score|classifier(\.out_proj)?)\.weight")


@dataclass(frozen=True)
class AdapterFolder:
    path: UPath
    commit: str | None = None

    @classmethod
    def download(cls, spec: ModelSpec, folder: Path) -> "AdapterFolder":
        """An adapter in an image goes into the user's cache and not into `folder`."""
        if is_image(spec.uri):
            image = ModelImage(spec.uri, spec.revision)
            return cls(image.peek(), image.digest)
        repository = hub_repository(spec)
        assert repository is not None
        snapshot = repository.snapshot(spec.revision)
        snapshot.download(_needed_files(snapshot.files), folder)
        return cls(UPath(folder), snapshot.commit)

    @cached_property
    def needed_files(self) -> list[str]:
        return _needed_files(listed_files(self.path))

    @cached_property
    def config(self) -> dict[str, Any]:
        return model_files.read_json(self.path / ADAPTER_CONFIG)

    @property
    def weights_file(self) -> str:
        return _weights_file(self.needed_files)

    @property
    def rank(self) -> int | None:
        return self.config.get("r")

    @property
    def has_experts(self) -> bool:
        return bool(self.config.get("target_parameters"))

    @property
    def whole_modules(self) -> list[str]:
        """Its `modules_to_save`, unless they keep their ties, which lora.trainModules does not."""
        names = [] if self.config.get("ensure_weight_tying") else self.config.get("modules_to_save") or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise model_files.damaged(ADAPTER_CONFIG, "has modules_to_save that are not a list of names")
        return names

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def expected_base(self) -> ExpectedBase | None:
        """Returns None for an adapter without base_hashes.json, such as one that another tool made."""
        file = self.path / BASE_HASHES
        return ExpectedBase.read(file) if file.exists() else None

    def base(self, spec: ModelSpec) -> ModelSpec:
        """Returns `spec` with the address of the model that the adapter was trained on."""
        name = self.base_name
        if _ADDRESS.fullmatch(name) or (name and Path(name).is_dir()):
            return spec.model_copy(update={"uri": name, "revision": "main"})
        if _HUB_NAME.fullmatch(name) or re.fullmatch(IMAGE, name):
            uri = name if is_image(name) else f"hf://{name}"
            return spec.model_copy(update={"uri": uri, "revision": self.config.get("revision") or "main"})
        problem = f"the adapter's base, {name!r:.200}, is not here" if name else "the adapter names no base"
        fix = f"set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's hub id, address or path"
        raise JobError(Reason.MODEL_NOT_FOUND, f"{problem}; {fix}", MODEL_FIELD)

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the adapter's tokenizer files, and those with its generation, processor, head and config settings."""
        names = set(self.needed_files) - {ADAPTER_CONFIG, BASE_HASHES, self.weights_file}
        return {name: (self.path / name).read_bytes() for name in sorted(names)}

    def unknown_files(self) -> list[str]:
        """Returns the files that no export copies, although a user might expect it to."""
        names = set(ModelFolder(self.path, trust_code=False).possible_companions).difference(self.needed_files)
        return [name for name in names if not is_known(name)]

    def vocabulary_size(self) -> int:
        """Returns the vocabulary size that the adapter was trained with, or 0 if none of its tensors shows it."""
        sizes = [0]
        for name, shape in self._shapes.items():
            layer, _, factor = _PEFT_WRAPPERS.sub("", name).partition(".lora_")
            if factor in ("", "B.weight", "embedding_A") and is_token_table(f"{layer}.weight" if factor else layer):
                sizes.append(shape[1 if factor == "embedding_A" else 0])
        return max(sizes)

    def resized_vocabulary(self, base: ModelFolder) -> int | None:
        """Returns the vocabulary size that the adapter was trained with, or None if that is the base's own size."""
        base_size = ModelConfig(base.path).vocabulary_size
        own_sizes = {base_size, *(tensor.shape[0] for name, tensor in base.tensors.items() if is_token_table(name))}
        indices = self.config.get("trainable_token_indices") or []
        lists = indices.values() if isinstance(indices, dict) else [indices]
        # The indices of trained embedding rows give only a lower bound on the size.
        size = self.vocabulary_size() or max([base_size or 0, *(index + 1 for own in lists for index in own)])
        return size if base_size and size not in own_sizes else None

    def head_outputs(self) -> int | None:
        """Returns the number of outputs of the sequence head that the adapter holds, or None if it holds none."""
        # Reading a pickle needs torch, which a client that evaluates a language model's adapter may lack.
        if self.weights_file == ADAPTER_PICKLE and self.config.get("task_type") == "CAUSAL_LM":
            return None
        return next((shape[0] for name, shape in self._shapes.items() if _OUTPUT_WEIGHT.fullmatch(name)), None)

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        if self.weights_file == ADAPTER_WEIGHTS:
            return {name: t.shape for name, t in model_files.read_tensors(self.path / ADAPTER_WEIGHTS).items()}
        from finetune_trainer.data.sources.pickles import pickled_shapes  # Only pickles need torch.

        return pickled_shapes([local_copy(self.path, [ADAPTER_PICKLE]) / ADAPTER_PICKLE])


def _needed_files(files: list[str]) -> list[str]:
    settings = set(model_files.settings_files(files, code=False)) - {CONFIG}
    optional = {*model_files.ALL_PROCESSOR_FILES, BASE_HASHES, CLASSIFIER_CONFIG, CONFIG_PATCH}.intersection(files)
    return sorted({ADAPTER_CONFIG, _weights_file(files), *settings, *optional})


def _weights_file(files: list[str]) -> str:
    for name in (ADAPTER_WEIGHTS, ADAPTER_PICKLE):
        if name in files:
            return name
    raise JobError(Reason.MODEL_NOT_FOUND, f"the adapter has no {ADAPTER_WEIGHTS}; copy it again", MODEL_FIELD)
