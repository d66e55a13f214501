"""Decides which layers a job adapts, trains in full or freezes, and reads the adapter that it starts from.

The prepare pod runs this too, so that an invalid job is refused before it gets a GPU.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from finetune_api.named_models import errors_about
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.frozen_weights import check_can_learn_tokens, resolved_freeze
from finetune_trainer.model.heads.head import Head
from finetune_trainer.model.lora_targets import (
    NAMES_FIELD,
    check_mergeable,
    resolved_lora,
    with_pattern_resolved,
    without_shared,
    without_unloadable,
)
from finetune_trainer.model.name_patterns import PATTERN_FIELD
from finetune_trainer.model.stock_names import StockNames
from finetune_trainer.model.whole_modules import resolved_modules

_FIRST_RULES_WITHOUT_SHARED_LAYERS = 4


class Adaptation(NamedTuple):
    lora: LoraSpec | None
    earlier: EarlierAdapter | None
    frozen: Sequence[str] = ()
    """The names of the parameters that training.freeze matches."""
    empty_model: Any = None
    """The model on the meta device, if it had to be built."""


def find_adaptation(
    spec: FineTuneJobSpec,
    head: Head,
    directory: Path,
    *,
    has_adapter: bool,
    token_rules: int,
    has_images: bool = False,
    adds_tokens: bool = False,
    inherited_modules: Sequence[str] = (),
) -> Adaptation:
    """Returns the resolved LoRA settings and frozen weights, and the adapter that the job starts from if it has one.

    `directory` holds the model's config and that adapter. A run keeps the `token_rules` that it began with, so that a
    resume adapts the same layers as its checkpoints. `inherited_modules` stands in for an adapter that is not read.
    """
    lora, on_every_layer = spec.lora, token_rules == 1
    chooses_layers = lora and (lora.target_modules or lora.experts or not on_every_layer)
    if not (has_adapter or chooses_layers or spec.selects_weights):
        return Adaptation(lora, None)
    architecture = find_architecture(directory, head, trust_remote_code=spec.model.trust_remote_code)
    with torch.device("meta"):
        model = architecture.build("eager")
    earlier = EarlierAdapter.read(directory, architecture) if has_adapter else None
    stock = cache(partial(StockNames, architecture, has_images=has_images))
    if lora is None:
        frozen = resolved_freeze(spec, model, stock(), earlier) if spec.training.freeze else ()
        if frozen and (adds_tokens or spec.model.special_tokens):
            check_can_learn_tokens(model, frozen)
        return Adaptation(None, earlier, frozen, model)
    inherited = earlier.whole_modules if earlier else inherited_modules
    if lora.train_modules or inherited:
        whole = resolved_modules(lora.train_modules or (), inherited, model, stock())
        lora = lora.model_copy(update={"train_modules": whole or None})
    with errors_about(PATTERN_FIELD if lora.target_pattern else NAMES_FIELD, instead_of=NAMES_FIELD):
        if lora.target_pattern:
            lora = with_pattern_resolved(lora, model, stock())
        if not earlier:
            lora = without_unloadable(lora, model)
            if token_rules >= _FIRST_RULES_WITHOUT_SHARED_LAYERS:
                lora = without_shared(lora, model)
        lora = resolved_lora(lora, model, earlier)
    if spec.output.merged:
        check_mergeable(lora, model)
    return Adaptation(lora, earlier, empty_model=model)
