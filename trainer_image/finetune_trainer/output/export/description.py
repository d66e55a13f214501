"""Describes an export: the recipe that a checkpoint keeps for it, and how its card says to load it."""

from finetune_api.spec.hardware import Precision
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Quantization
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.quantized_targets import unquantized_layers
from finetune_trainer.model.whole_modules import weight_names
from finetune_trainer.output.checkpoints.recipe import ExportRecipe
from finetune_trainer.output.export.card import Usage
from finetune_trainer.output.export.companions import Companions
from finetune_trainer.output.export.serving import serving_note
from finetune_trainer.output.export.system_prompt import has_system_prompt


def recipe_of(
    spec: FineTuneJobSpec,
    prepared: Prepared,
    companions: Companions,
    precision: Precision,
    *,
    changes_towers: bool = False,
) -> ExportRecipe:
    return ExportRecipe(
        precision=precision,
        lora=spec.lora and spec.lora.model_copy(update={"target_modules": None}),
        token_ids=prepared.new_token_ids,
        vocabulary_size=prepared.vocabulary_size,
        changes_towers=changes_towers,
        serving_note=serving_note(spec, prepared, companions, changes_towers=changes_towers),
        changed_files=companions.changed,
        config_patch=companions.config_patch,
    )


def usage_of(
    architecture: Architecture, recipe: ExportRecipe, quantization: Quantization | None, *, is_adapter: bool
) -> Usage:
    class_name = architecture.head.auto_class
    if architecture.multimodal and not architecture.classifier:
        class_name = (architecture.outer_class or architecture.model_class).__name__
    adds_system_prompt = has_system_prompt(recipe.changed_files)
    if not is_adapter:
        return Usage(class_name, recipe.lora, adds_system_prompt=adds_system_prompt, classifier=architecture.classifier)
    prefix = "thinker." if architecture.outer_class else ""
    unquantized: tuple[str, ...] = ()
    if quantization and recipe.lora:
        model = architecture.empty_with_towers()
        unquantized = unquantized_layers(model, quantization, prefix, weight_names(model, recipe.lora.train_modules))
    return Usage(
        class_name,
        recipe.lora,
        is_adapter=True,
        resized_vocabulary=recipe.vocabulary_size,
        adds_system_prompt=adds_system_prompt,
        serving_note=recipe.serving_note,
        classifier=architecture.classifier,
        unquantized_layers=unquantized,
        patches_config=bool(recipe.config_patch),
    )
