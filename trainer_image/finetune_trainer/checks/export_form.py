"""The checks of an export that do not depend on what was trained, so that they can also run before step 1."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from upath import UPath

from finetune_trainer.base.comparison import CheckFailed, stock_code, under_test
from finetune_trainer.checks.exported_weights import (
    Checksums,
    empty_stock_base,
    exported_adapter_checksums,
    require_same,
)
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_json, read_tensors
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.tokenizer import load_tokenizer
from finetune_trainer.model.adapter_reader import PEFT_PREFIX
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.heads.padding import special_tokens
from finetune_trainer.model.stock import load_empty_stock
from finetune_trainer.output.export.exporter import BaseSnapshot
from finetune_trainer.output.export.token_rows import ROWS_SUFFIX

log = logging.getLogger(__name__)

_ADAPTER_TENSOR = re.compile(rf"base_model\.model\..+(\.lora_([AB]\.weight|embedding_[AB])|{re.escape(ROWS_SUFFIX)})")


@dataclass(frozen=True)
class FormCheck:
    """The check of an export's files, tensor names and shapes. It runs on rank 0, and raises CheckFailed."""

    architecture: Architecture
    trusts_code: bool
    prepared: Prepared
    base: BaseSnapshot

    def rehearse_adapter(self, directory: Path, trained: Checksums) -> None:
        """Checks the export of the adapter as it is before training, which `directory` holds."""
        self.compare_with_base(UPath(directory), is_adapter=True)
        self.compare_special_tokens(directory)
        try:
            loaded = exported_adapter_checksums(self.architecture, directory, self.prepared.vocabulary_size)
        except CheckFailed as failure:
            self._raise_if_base_loads(failure, lambda _: empty_stock_base(self.architecture))
        else:
            require_same(loaded, trained)

    def rehearse_whole_model(self, directory: Path, trained: Mapping[str, Tensor]) -> None:
        """Checks a whole-model export whose weight files hold only headers, against the `trained` parameters."""
        self.compare_with_base(UPath(directory), is_adapter=False)
        self.compare_special_tokens(directory)
        try:
            loaded = self._load_without_values(directory)
        except CheckFailed as failure:
            self._raise_if_base_loads(failure, self._load_without_values)
        else:
            _require_same_form(loaded, trained)

    def base_passes(self, load: Callable[[Path], object]) -> bool:
        """Returns whether `load` works on the base model, in which case a failure is the export's fault.

        Under stock transformers, some models need a package or a device that the trainer does not.
        """
        if self.prepared.base.changed_file():
            return True  # The base has changed and cannot be tried, so the failure counts against the export.
        try:
            load(self.prepared.model_dir)
        except CheckFailed:
            return False
        return True

    def compare_with_base(self, folder: UPath, *, is_adapter: bool) -> None:
        written = ModelFolder(folder, trust_code=False)
        expected = {name for name in self.base.companions.of_base if "/" not in name}
        if is_adapter:
            expected.remove(CONFIG)
        if missing := expected - set(written.files):
            raise CheckFailed(f"it lacks the base's {min(missing)}")
        if is_adapter:
            _check_adapter_names(folder)
        else:
            self._compare_tensors(written)
        trained = self.architecture.classifier
        if trained and not _has_settings(ClassifierConfig.read(folder), trained):
            raise CheckFailed("it does not state the labels, the problem type and the pad token that were trained")

    def compare_special_tokens(self, directory: Path) -> None:
        self._compare_padding(directory)
        if not self.base.companions.special_tokens:
            return
        with under_test():
            tokenizer = load_tokenizer(directory, trust_code=self.trusts_code)
        for token, index in self.base.companions.special_tokens.items():
            if index not in tokenizer.encode(token, add_special_tokens=False):
                raise CheckFailed(f"its tokenizer does not give {token!r} the id {index} that was trained")

    def _compare_padding(self, directory: Path) -> None:
        """A classifier finds the end of a padded sequence by the id of its pad token."""
        if not (self.architecture.classifier and self.prepared.tokenizer_dir):
            return
        with under_test():
            tokenizer = load_tokenizer(directory, trust_code=self.trusts_code)
        pad = self.architecture.classifier.pad_token_id
        if pad in special_tokens(tokenizer) and tokenizer.pad_token_id != pad:
            raise CheckFailed(f"its tokenizer pads with token {tokenizer.pad_token_id}, and its model expects {pad}")
        if tokenizer.padding_side != "right":
            raise CheckFailed("its tokenizer pads on the left, which shifts the positions of the tokens")

    def _raise_if_base_loads(self, failure: CheckFailed, load_base: Callable[[Path], object]) -> None:
        if self.base_passes(load_base):
            raise CheckFailed(f"stock transformers loads the base but not the export: {failure}") from failure
        log.info("Loading the export was not tested before training, as the base fails on the meta device: %s", failure)

    def _load_without_values(self, directory: Path) -> dict[str, Tensor]:
        """Returns the meta parameters that stock transformers would fill from a whole model's files."""
        with stock_code():
            model, missing = load_empty_stock(self.architecture, directory, trust_code=self.trusts_code)
        parameters = model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if name not in missing}

    def _compare_tensors(self, written: ModelFolder) -> None:
        for name, tensor in self.base.tensors.items():
            if name not in written.tensors:
                raise CheckFailed(f"it lacks the base's tensor {name}")
            shape = written.tensors[name].shape
            is_resized = shape[:1] == [self.prepared.vocabulary_size] and shape[1:] == tensor.shape[1:]
            if shape != tensor.shape and not is_resized:
                raise CheckFailed(f"its {name} has the shape {shape}, and the base's has {tensor.shape}")


def _has_settings(exported: ClassifierConfig | None, trained: ClassifierConfig) -> bool:
    return exported is not None and trained.settings().items() <= exported.settings().items()


def _require_same_form(loaded: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    """Raises CheckFailed if a trained parameter would load in another shape, or wrongly tied to another one."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in trained.items():
        if name not in loaded or loaded[name].shape != parameter.shape:
            raise CheckFailed(f"its {name} would not load in the shape {list(parameter.shape)} that is trained")
        first = first_names.setdefault(loaded[name], name)
        if trained[first] is not parameter:
            raise CheckFailed(f"its {name} would load tied to {first}, though the two are trained separately")


def _check_adapter_names(folder: UPath) -> None:
    whole = tuple(f"{PEFT_PREFIX}{path}." for path in read_json(folder / ADAPTER_CONFIG).get("modules_to_save") or ())
    for name in read_tensors(folder / ADAPTER_WEIGHTS):
        if not (_ADAPTER_TENSOR.fullmatch(name) or name.startswith(whole)):
            raise CheckFailed(f"{name} is neither a LoRA tensor nor a tensor of trained embedding rows")
