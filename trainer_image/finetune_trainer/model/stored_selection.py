"""Estimates which weights a job trains from the names in the model's files, for a model with remote code.

Such a model is built only by the trainer, because its code may need packages from a GPU image. Its files nearly always
name the weights as the model does. Where they do not, a pattern matches nothing here, and the estimate errs towards
more memory.
"""

import math
from collections import Counter
from collections.abc import Collection

from finetune_api.facts import ModelFacts, TrainedFacts
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.sources.model_blocks import Shapes
from finetune_trainer.data.sources.model_facts import EMBEDDING, HEAD, is_token_table, with_own_head
from finetune_trainer.data.sources.model_files import block_of
from finetune_trainer.model.name_patterns import FREEZE_FIELD, PATTERN_FIELD, full_matches

_TIED_HEAD = "lm_head.weight"


def facts_by_stored_names(
    facts: ModelFacts, spec: FineTuneJobSpec, shapes: Shapes, inherited_modules: Collection[str]
) -> ModelFacts:
    """`inherited_modules` are the modules that the adapter in model.uri trains in full."""
    tables = [name for name in shapes if is_token_table(name)]
    if facts.tied_embeddings and len(tables) == 1:
        shapes, tables = {**shapes, _TIED_HEAD: shapes[tables[0]]}, [*tables, _TIED_HEAD]
    if spec.lora is None:
        frozen = {name for names in full_matches(spec.training.freeze or (), shapes, FREEZE_FIELD) for name in names}
        if not frozen:
            return facts
        if facts.tied_embeddings:  # The two names stand for one weight, which is counted at most once.
            frozen.update(tables if frozen.intersection(tables) else tables[1:])
        return _with_trained(facts, shapes, shapes.keys() - frozen)
    if pattern := spec.lora.target_pattern:
        layers = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}
        (matched,) = full_matches([pattern], layers, PATTERN_FIELD)
        if matched:
            facts = facts.model_copy(update={"lora_width": sum(sum(layers[path]) for path in matched)})
    modules = [*(spec.lora.train_modules or ()), *inherited_modules]
    whole = {name for name in shapes if any(f".{module}." in f".{name}" for module in modules)}
    if whole.intersection(tables):
        facts = with_own_head(facts)
    return _with_trained(facts, shapes, whole) if whole else facts


def _with_trained(facts: ModelFacts, shapes: Shapes, names: Collection[str]) -> ModelFacts:
    by_block: Counter[str] = Counter()
    for name in names:
        by_block[block_of(name)] += math.prod(shapes[name])
    tables = list(filter(is_token_table, names))
    trained = TrainedFacts(
        parameters=by_block.total(),
        block_parameters=max((size for block, size in by_block.items() if block), default=0),
        embedding=any(facts.tied_embeddings or EMBEDDING.search(name) for name in tables),
        head=any(facts.tied_embeddings or HEAD.search(name) for name in tables),
        backward_layers=facts.layers,
    )
    return facts.model_copy(update={"trained": trained})
