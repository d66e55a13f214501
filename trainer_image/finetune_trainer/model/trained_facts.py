"""Counts the weights that a job trains, for the planner."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from finetune_api.facts import ModelFacts, TrainedFacts
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Quantization
from finetune_trainer.data.sources.model_facts import with_own_head
from finetune_trainer.data.sources.model_files import block_of
from finetune_trainer.model.adaptation import Adaptation
from finetune_trainer.model.frozen_weights import with_tied_names
from finetune_trainer.model.lora_targets import chosen_layers, chosen_stacks
from finetune_trainer.model.quantized_targets import quantized_targets
from finetune_trainer.model.ties import has_own_head, untie_head
from finetune_trainer.model.whole_modules import untie_trained_tables, weight_names

_FEED_FORWARD = re.compile(r"\.(\w*mlp|feed_forward|ffn|\w*moe|\w*experts?)\.")


def facts_as_trained(
    facts: ModelFacts, spec: FineTuneJobSpec, adaptation: Adaptation, *, trains_rows: bool
) -> ModelFacts:
    """Returns the facts of the model as the job holds it. `trains_rows` says that LoRA trains embedding rows too."""
    lora, earlier, frozen, model = adaptation
    if earlier and earlier.unties_head:
        facts = with_own_head(facts)
    if model is None:
        return facts
    if not facts.tied_embeddings and model.get_output_embeddings() is not None and not has_own_head(model):
        untie_head(model)  # The files hold a head of their own, whatever the config says.
    if lora is None:
        trained = dict(model.named_parameters(remove_duplicate=False)).keys() - with_tied_names(model, frozen)
        return facts.model_copy(update={"trained": _count(model, trained, (), facts.layers)}) if frozen else facts
    layers = chosen_layers(model, lora)
    if lora.train_modules or (spec.lora and (spec.lora.target_modules or spec.lora.target_pattern)):
        width = sum(sum(layer.get_parameter("weight").shape) for layer in layers.values())
        facts = facts.model_copy(update={"lora_width": width})
    if not (lora.train_modules or spec.selects_weights):
        return facts
    if untie_trained_tables(model, lora.train_modules):
        facts = with_own_head(facts)
    whole = weight_names(model, lora.train_modules)
    counts = _count(model, whole, [*layers, *chosen_stacks(model, lora)], facts.layers)
    if trains_rows or (earlier and earlier.token_ids(facts.vocabulary_size)):
        counts = counts.model_copy(update={"backward_layers": facts.layers})
    in_nf4, in_int8 = _quantized_unless_whole(model, "nf4", whole), _quantized_unless_whole(model, "int8", whole)
    sizes = {
        "nf4_parameters": facts.nf4_parameters and max(0, facts.nf4_parameters - in_nf4),
        "int8_only_parameters": max(0, (facts.int8_only_parameters or 0) - (in_int8 - in_nf4)) or None,
    }
    return facts.model_copy(update={"trained": counts, **sizes})


def _quantized_unless_whole(model: Any, quantization: Quantization, whole: Collection[str]) -> int:
    """Returns the number of parameters that stay unquantized only because they are trained in full."""
    otherwise, quantized = (set(quantized_targets(model, quantization, kept).slots) for kept in ((), whole))
    return sum(getattr(*slot).numel() for slot in otherwise - quantized)


def _count(model: Any, whole: Collection[str], adapted: Collection[str], layers: int) -> TrainedFacts:
    trained = {name: weight for name, weight in model.named_parameters() if name in whole}
    by_block: Counter[str] = Counter()
    for name, weight in trained.items():
        by_block[block_of(name)] += weight.numel()
    embedding, head = (
        any(getattr(table, "weight", None) is weight for weight in trained.values())
        for table in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    return TrainedFacts(
        parameters=by_block.total(),
        block_parameters=max((size for block, size in by_block.items() if block), default=0),
        embedding=embedding,
        head=head,
        feed_forward=_trains_feed_forward(model, {*trained, *adapted}),
        backward_layers=max(0, layers - _blocks_before(model, {*trained, *adapted})),
    )


def _trains_feed_forward(model: Any, trained: Collection[str]) -> bool:
    """Also returns True for a model whose feed-forward layers have no usual name, which errs towards more memory."""
    has_usual_names = any(_FEED_FORWARD.search(name) for name, _ in model.named_parameters())
    return not has_usual_names or any(map(_FEED_FORWARD.search, trained))


def _blocks_before(model: Any, trained: Collection[str]) -> int:
    """Returns the number of blocks that run before the first trained weight, and so need no backward pass."""
    in_backbone = set(model.base_model.parameters())
    for name, weight in model.named_parameters():
        # A matrix beside the blocks feeds them, wherever the model declares it. A vector there may be the last norm's.
        if name in trained and not block_of(name) and weight in in_backbone and weight.ndim > 1:
            return 0
    blocks, before = set(map(block_of, trained)) - {""}, set[str]()
    for name, _ in model.named_parameters():
        if name in trained or block_of(name) in blocks:
            break
        before.add(block_of(name))
    return len(before - {""})
