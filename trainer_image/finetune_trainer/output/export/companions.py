"""Collects the files that an export holds besides the weights.

They are read when an attempt starts, because the base may change or be deleted during training.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from upath import UPath

from finetune_api.chat_templates import TEMPLATE_NAMES
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.images.pixel_limit import with_pixel_limit
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.shared_system import read_shared_system
from finetune_trainer.data.sources.config_overrides import Settings
from finetune_trainer.data.sources.known_files import known_files
from finetune_trainer.data.sources.model_files import ALL_PROCESSOR_FILES, CONFIG, PROCESSOR_FILES, settings_files
from finetune_trainer.data.sources.model_folder import ModelFolder, listed_files
from finetune_trainer.data.sources.model_parts import nested_sections
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.ties import TIE_SETTING
from finetune_trainer.output.export.classifier import with_classifier
from finetune_trainer.output.export.folder import ExportFiles
from finetune_trainer.output.export.image_budget import with_image_token_budget
from finetune_trainer.output.export.settings import (
    GENERATION_CONFIG,
    patched_config,
    tuned_config,
    with_stop_tokens,
    with_value,
)
from finetune_trainer.output.export.system_prompt import with_system_prompt
from finetune_trainer.output.export.tokenizer_files import (
    TEMPLATE,
    Files,
    with_adapters_template,
    with_edited_templates,
    with_special_tokens,
    with_template,
    with_tokenizer_class,
)


@dataclass(frozen=True)
class Companions:
    of_base: Files
    tuned: Files
    special_tokens: dict[str, int]
    """The tokens that the job has added, with the ids under which they were trained."""
    config_patch: Settings
    """The values that overrides have changed in the config. `tuned` has them too."""

    @classmethod
    def read(cls, base: ModelFolder, model: Any, spec: ModelSpec, prepared: Prepared, *, in_fp32: bool) -> Self:
        of_base = read_companion_files(base, remote_code=prepared.facts.model.remote_code)
        sizes = prepared.facts.model.vocabulary_size, prepared.vocabulary_size
        patch = prepared.config_patch(spec)
        config = tuned_config(
            patched_config(of_base[CONFIG], patch), in_fp32=in_fp32, base_size=sizes[0], resized_vocabulary=sizes[1]
        )
        tuned = of_base
        if prepared.adapter:
            tuned = with_adapters_template(_with_settings_of(UPath(prepared.config_dir), tuned), of_base)
        tuned = _with_trained_processor(tuned | {CONFIG: config}, spec, prepared)
        tuned = with_image_token_budget(tuned, of_base)
        if model.can_generate():
            tuned = with_stop_tokens(tuned, model.generation_config.to_diff_dict(), prepared.stop_token_ids)
        if prepared.tokenizer_dir and (prepared.tokenizer_dir / TEMPLATE).exists():
            template = (prepared.tokenizer_dir / TEMPLATE).read_bytes().decode()
            tuned = with_template(tuned, template, is_only_template=spec.chat_template is not None)
        if system := read_shared_system(prepared.tokenizer_dir):
            tuned = _with_system(tuned, system, prepared.load_tokenizer(spec))
        special_tokens = {}
        may_add_tokens = prepared.tokenizer_dir and (spec.special_tokens or spec.chat_template in TEMPLATE_NAMES)
        if may_add_tokens and (tokenizer := prepared.load_tokenizer(spec)).requested_ids:
            tuned = with_special_tokens(tuned, tokenizer.stock.added_tokens_decoder, tokenizer.requested_ids)
            special_tokens = dict(zip(tokenizer.requested, tokenizer.requested_ids, strict=True))
        return cls(of_base, tuned, special_tokens, patch)

    def for_classifier(self, architecture: Architecture, spec: FineTuneJobSpec, prepared: Prepared) -> Self:
        tokenizer = prepared.load_tokenizer(spec.model).stock if prepared.tokenizer_dir else None
        tuned = with_classifier(self.tuned, architecture, tokenizer)
        if spec.lora and tokenizer is not None:
            tuned = with_tokenizer_class(tuned, type(tokenizer).__name__)
        return replace(self, tuned=tuned)

    def with_untied_head(self) -> Self:
        """Turns off weight tying in the config. Otherwise a server would use the embedding as the head."""
        config = self.tuned[CONFIG]
        for path in nested_sections(json.loads(config)):
            config = with_value(config, (*path, TIE_SETTING), False)
        return replace(self, tuned=self.tuned | {CONFIG: config})

    @property
    def changed(self) -> dict[str, bytes | None]:
        names = sorted({*self.of_base, *self.tuned})
        return {name: self.tuned.get(name) for name in names if self.tuned.get(name) != self.of_base.get(name)}

    @property
    def changes_stop_tokens(self) -> bool:
        return self.tuned.get(GENERATION_CONFIG) != self.of_base.get(GENERATION_CONFIG)

    @property
    def changes_tokenizer(self) -> bool:
        """A changed chat template counts as a changed tokenizer."""
        names = self.tuned.keys() - {CONFIG, GENERATION_CONFIG, *ALL_PROCESSOR_FILES}
        return any(self.tuned[name] != self.of_base.get(name) for name in names)

    @property
    def changes_processor(self) -> bool:
        return any(self.tuned.get(name) != self.of_base.get(name) for name in PROCESSOR_FILES)


def read_companion_files(base: ModelFolder, *, remote_code: bool) -> Files:
    names = set(base.possible_companions)
    if remote_code:
        code = (file.relative_to(base.path) for file in base.path.glob("*/**/*.py"))
        names.update(file.as_posix() for file in code if not any(part.startswith(".") for part in file.parts))
    return {name: (base.path / name).read_bytes() for name in known_files(base.path, names)}


def write_companion_files(folder: ExportFiles, files: Files, *, is_adapter: bool) -> None:
    for name, content in files.items():
        if not (is_adapter and name == CONFIG):  # With it, libraries would take the folder for a whole model.
            folder.write(name, content)


def _with_settings_of(folder: UPath, files: Files) -> Files:
    """Replaces the tokenizer, the processor and the generation settings in `files` with those in `folder`."""
    replaced = settings_files(files, code=False)
    kept = {name: content for name, content in files.items() if name not in replaced}
    listed = listed_files(folder)
    names = [*settings_files(listed, code=False), *(name for name in ALL_PROCESSOR_FILES if name in listed)]
    return kept | {name: (folder / name).read_bytes() for name in names}


def _with_trained_processor(files: Files, spec: ModelSpec, prepared: Prepared) -> Files:
    if not prepared.train.images:
        return with_pixel_limit(files, spec.max_image_pixels)
    stored = (prepared.train.images.processor_dir / name for name in PROCESSOR_FILES)
    kept = {name: content for name, content in files.items() if name not in PROCESSOR_FILES}
    return kept | {file.name: file.read_bytes() for file in stored if file.exists()}


def _with_system(files: Files, system: str, tokenizer: Tokenizer) -> Files:
    def edit(name: str, template: str) -> str:
        if name not in ("default", "tool_use"):  # transformers selects only these two itself, so no other was trained.
            return template
        return with_system_prompt(template, system, tokenizer.stock, for_tools=name == "tool_use")

    return with_edited_templates(files, edit)
