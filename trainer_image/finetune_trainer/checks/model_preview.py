"""Checks a job's settings against its model without fetching any weights, for `finetune check` and `finetune plan`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from upath import UPath

from finetune_api.facts import ModelFacts
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.images.pixel_limit import with_pixel_limit
from finetune_trainer.data.prepared import TOKEN_RULES
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.data.sources.model_classifier import CLASS_SUFFIX, ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import read_shapes
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD, read_json
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.stored_selection import facts_by_stored_names
from finetune_trainer.objectives.objective import find_head
from finetune_trainer.output.origins import OpenedBase, facts_without_weights, open_base, write_files


@dataclass(frozen=True)
class ModelPreview:
    spec: FineTuneJobSpec
    model: ModelFolder
    """A local folder with the config, tokenizer and processor that the job starts with."""
    base: OpenedBase[ModelFolder]
    claims: Mapping[str, str]

    @classmethod
    def write(cls, spec: FineTuneJobSpec, claims: Mapping[str, str], folder: Path) -> Self:
        base = open_base(spec.model, claims, lambda whole: peek_model(whole, claims))
        folder.mkdir()
        files = base.model.processor_files() | base.tuned_files(base.model)
        write_files(with_pixel_limit(files, spec.model.max_image_pixels), folder)
        model = ModelFolder(UPath(folder), base.model.trust_code)
        if base.adapter_rank and (head := ClassifierConfig.of_adapter(model.path, base.adapter_outputs)):
            # The folder stands for the model as a whole, so its config.json gets the labels of the adapter's head.
            config = read_json(model.path / CONFIG) | head.settings() | {"architectures": [CLASS_SUFFIX]}
            (folder / CONFIG).write_text(json.dumps(config))
        return cls(spec, model, base, claims)

    def check(
        self, *, has_images: bool, adds_tokens: bool = False, facts: ModelFacts | None = None
    ) -> ModelFacts | None:
        """Refuses what the prepare pod would, and returns `facts` with the trained weights counted, if it is given.

        A model with remote code is not built, because that code may need packages from a GPU image.
        """
        spec, lora, directory = self.spec, self.spec.lora, Path(self.model.path.path)
        inherited = self.base.adapter_modules if lora else ()
        names_layers = spec.selects_weights or inherited or (lora and (lora.target_modules or lora.experts))
        if self.model.trust_code and ModelConfig(self.model.path).any_set("auto_map"):
            return self._by_stored_names(facts, inherited) if spec.selects_weights or inherited else facts
        if not (names_layers or spec.model.config_overrides):
            return facts
        # These import torch, which takes seconds.
        from finetune_trainer.model.adaptation import find_adaptation
        from finetune_trainer.model.config_check import check_config_overrides
        from finetune_trainer.model.trained_facts import facts_as_trained

        head = find_head(spec.training.objective)
        check_config_overrides(directory, head, spec.model)
        if not names_layers:
            return facts
        adaptation = find_adaptation(
            spec,
            head,
            directory,
            has_adapter=False,
            token_rules=TOKEN_RULES,
            has_images=has_images,
            adds_tokens=adds_tokens,
            inherited_modules=inherited,
        )
        return facts and facts_as_trained(facts, spec, adaptation, trains_rows=bool(spec.model.special_tokens))

    def _by_stored_names(self, facts: ModelFacts | None, inherited_modules: Sequence[str]) -> ModelFacts:
        model, claims = self.spec.model, self.claims
        shapes = open_base(model, claims, partial(read_shapes, claims=claims), 0).model
        facts = facts or facts_without_weights(model, claims)
        return facts_by_stored_names(facts, self.spec, shapes, inherited_modules)


def facts_for_job(
    spec: FineTuneJobSpec, claims: Mapping[str, str], facts: ModelFacts, *, has_images: bool
) -> ModelFacts:
    with tempfile.TemporaryDirectory(prefix="finetune-check-") as scratch, named_storage_errors(MODEL_FIELD):
        preview = ModelPreview.write(spec, claims, Path(scratch, "model"))
        return preview.check(has_images=has_images, facts=facts) or facts
