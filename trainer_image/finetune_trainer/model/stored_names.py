"""Maps the name of a stored tensor to the model tensor that transformers' loader makes from it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    rename_source_key,
)


class LoadedName(NamedTuple):
    name: str
    converter: Any = None
    """The rule that stacks, joins, splits or transposes the values. None if they are loaded as they are."""
    pattern: str | None = None
    """The source pattern of that rule that the stored name matches."""


class StoredNames:
    def __init__(self, model: Any, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` holds the model's tensors by name. A loaded model supplies the conversion rules that it used."""
        rules = getattr(model, "_weight_conversions", None)
        rules = get_model_conversion_mapping(model) if rules is None else rules
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._tensors = tensors

    def loaded_name(self, stored_name: str) -> LoadedName:
        own, pattern = rename_source_key(stored_name, self._renamings, self._converters, self._prefix, self._tensors)
        if own not in self._tensors and stored_name in self._tensors:
            own, pattern = rename_source_key(stored_name, [], [], self._prefix, self._tensors)
        return LoadedName(
            own, next((rule for rule in self._converters if pattern in rule.source_patterns), None), pattern
        )


def fused_parameters(model: Any) -> list[list[str]]:
    """Returns each group of parameters that transformers saves as one tensor, such as a query, a key and a value."""
    rules = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    joining = [rule.reverse_transform() for rule in rules if len(rule.target_patterns) > 1]
    groups = defaultdict(list)
    for name, _ in model.named_parameters():
        groups[apply_converters(name, joining)[0]].append(name)
    return [names for names in groups.values() if len(names) > 1]


def stacks_experts(converter: Any) -> bool:
    """Whether the rule stacks a tensor of each expert, and at most joins such stacks, as it does for gate and up."""
    first, *later = converter.operations
    stacks = type(first) is MergeModulelist and first.dim == 0
    return stacks and all(type(operation) is Concatenate and operation.dim != 0 for operation in later)
