"""Finds the weights that training.freeze keeps out of full fine-tuning."""

from collections.abc import Collection
from typing import Any

from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.sources.model_files import block_of
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.modules import head_slots
from finetune_trainer.model.name_patterns import FREEZE_FIELD, full_matches
from finetune_trainer.model.stock_names import StockNames
from finetune_trainer.model.stored_names import fused_parameters


def resolved_freeze(spec: FineTuneJobSpec, model: Any, stock: StockNames, earlier: EarlierAdapter | None) -> list[str]:
    """Returns the names of the parameters that the patterns match, apart from a tower's, which never train."""
    patterns, matched = spec.training.freeze or [], set[str]()
    for pattern, names in zip(patterns, full_matches(patterns, stock.parameters, FREEZE_FIELD), strict=True):
        if not names:
            example = stock.prefix + next(name for name, _ in model.named_parameters())
            raise _invalid(f"'{pattern:.200}' matches no parameter; it must match a whole name, such as {example}")
        matched.update(stock.parameters[name] for name in names)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False) if name in matched]
    frozen = with_tied_names(model, names)
    if all(name in frozen for name, weight in model.named_parameters() if weight.is_floating_point()):
        raise _invalid("it freezes every weight, so nothing would be trained; to only evaluate, set maxSteps to 0")
    if in_head := frozen.intersection(head_slots(model)):
        raise _invalid(f"{min(in_head)} is part of the sequence head, which is always trained; leave it out")
    for parts in fused_parameters(model):
        if frozen.intersection(parts) and not frozen.issuperset(parts):
            raise _invalid(f"the model's files hold {', '.join(parts):.400} as one tensor; freeze all of them or none")
    # Frozen weights are exported from the base's files, which lack the adapter's changes.
    if earlier and (changed := frozen.intersection(earlier.changes)):
        problem = f"the adapter in model.uri changes {min(changed)}, so it cannot stay as in the base"
        raise _invalid(f"{problem}; start from the merged model, which output.merged writes")
    return names


def check_can_learn_tokens(model: Any, frozen: Collection[str]) -> None:
    """Refuses to freeze a weight that has a row for each token, in a job that adds tokens."""
    size = model.config.get_text_config().vocab_size
    for name in frozen:
        if not block_of(name) and model.get_parameter(name).shape[:1] == (size,):
            raise _invalid(
                f"{name} must learn the tokens that model.specialTokens or the chat template adds; leave it out"
            )


def with_tied_names(model: nn.Module, names: Collection[str]) -> set[str]:
    """Returns `names` together with the other names of the same parameters."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    named = {parameters[name] for name in names if name in parameters}
    return {name for name, parameter in parameters.items() if parameter in named}


def _invalid(message: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, FREEZE_FIELD)
