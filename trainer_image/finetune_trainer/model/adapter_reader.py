"""Reads each tensor of a PEFT adapter as a change to one of the base's weights.

PEFT's own loader needs the whole model on one rank, and only warns about tensors that it cannot place.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from finetune_api.errors import JobError
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, unsupported
from finetune_trainer.model.experts import expert_stacks
from finetune_trainer.model.heads.modules import LANGUAGE_HEAD, head_modules
from finetune_trainer.model.stored_names import LoadedName, StoredNames, stacks_experts
from finetune_trainer.model.towers import without_wrapper
from finetune_trainer.model.weight_changes import (
    Change,
    ExpertLowRank,
    LowRank,
    Magnitudes,
    PerExpertLowRank,
    Replacement,
    TokenRows,
)

PEFT_PREFIX = "base_model.model."
MERGE_WITH_PEFT = "merge it with PEFT, and set model.uri to the merged model"
_FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
_ROWS = re.compile(r"(.+?)(\.token_adapter)?\.trainable_tokens_delta")
_MAGNITUDES = re.compile(r"(.+)\.lora_magnitude_vector(\.weight)?")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_FROZEN_ORIGINAL = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")
_EXPERT_NUMBER = re.compile(r".*\.(\d+)\.")


class AdapterReader:
    def __init__(self, config: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> None:
        """`model` must include its towers, and may be on the meta device."""
        self._config = config
        self._tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}
        self._model = model
        self._tables = (model.get_input_embeddings(), model.get_output_embeddings())
        self._stacks = expert_stacks(model)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._stored_names = StoredNames(model, self._parameters)
        self._without_wrapper = {without_wrapper(name): name for name in self._parameters}
        if head_modules(model):  # A sequence head takes the place of the language head that the adapter may change.
            self._tensors = {name: own for name, own in self._tensors.items() if not LANGUAGE_HEAD.match(name)}

    def changes(self) -> Iterator[tuple[str, Change]]:
        """Yields each weight's name and change, in the order in which the changes apply.

        Whole tensors come first, because the other changes are relative to them.
        """
        yield from self._replacements()
        for name, tensor in self._tensors.items():
            if rows := _ROWS.fullmatch(name):
                token_rows = TokenRows(self._token_ids(rows[1]), tensor, are_differences=False)
                yield self._own_name(f"{rows[1]}.weight"), token_rows
        yield from self._low_rank_updates()
        for name, tensor in self._tensors.items():
            if magnitudes := _MAGNITUDES.fullmatch(name):
                own = self._own_name(f"{magnitudes[1]}.weight")
                yield own, Magnitudes(tensor.flatten(), self._is_transposed(own))

    def _replacements(self) -> Iterator[tuple[str, Replacement]]:
        """Yields the whole tensors that the adapter stores, with the trained ones last.

        After a resize, PEFT stores a module of `modules_to_save` three times: two trained copies and the original.
        """
        saved = tuple(self._config.get("modules_to_save") or ())
        frozen, trained = {}, {}
        for name, tensor in self._tensors.items():
            if any(pattern.fullmatch(name) for pattern in (_FACTOR, _ROWS, _MAGNITUDES)):
                continue
            own = self._own_name(_FROZEN_ORIGINAL.sub("", _TRAINED_COPY.sub("", name)))
            is_saved = any(name[:dot].endswith(saved) for dot, letter in enumerate(name) if letter == ".")
            if is_saved and ".original_module." not in name:
                trained[own] = Replacement(tensor, is_own_copy=True)
            else:
                frozen[own] = Replacement(tensor, is_own_copy=False)
        yield from frozen.items()
        yield from trained.items()

    def _low_rank_updates(self) -> Iterator[tuple[str, Change]]:
        on_stacks: dict[str, ExpertLowRank] = {}
        on_experts: dict[tuple[str, int], dict[tuple[int, int], LowRank]] = defaultdict(dict)
        for module, kind in sorted({match.groups() for match in map(_FACTOR.fullmatch, self._tensors) if match}):
            down, up = (self._factor(f"{module}.{re.sub('[AB]', letter, kind)}") for letter in "AB")
            if "B" in kind:
                continue
            loaded = self._loaded_name(f"{module}.weight")
            if stack := self._adapted_stack(module):
                on_stacks[stack] = self._stack_update(stack, down, up)
            elif loaded.name in self._stacks and loaded.converter and _joins_outputs(loaded.converter):
                # transformers 4 had a linear layer for each expert, under the name that it still has in the files.
                sources, number = loaded.converter.source_patterns, _EXPERT_NUMBER.match(module)
                assert number is not None
                update = LowRank(down, up, self._scaling(module, len(down)), transposed=False)
                on_experts[loaded.name, len(sources)][int(number[1]), sources.index(loaded.pattern)] = update
            else:
                yield self._layer_update(module, down, up)
        for (stack, parts), updates in on_experts.items():
            yield stack, PerExpertLowRank(updates, parts)
        # PEFT 0.18 assumed that every stack is [experts, inputs, outputs]. A square stack fits either way, so one stack
        # that does not fit decides for all of them.
        if not all(update.fits(self._parameters[stack].shape) for stack, update in on_stacks.items()):
            on_stacks = {stack: replace(update, transposed=True) for stack, update in on_stacks.items()}
        yield from on_stacks.items()

    def _stack_update(self, stack: str, down: Tensor, up: Tensor) -> ExpertLowRank:
        count = len(self._parameters[stack])
        scaling = self._scaling(stack, max(1, len(down) // count))
        return ExpertLowRank(down, up, scaling, count, getattr(self._stacks[stack][0], "is_transposed", False))

    def _layer_update(self, module: str, down: Tensor, up: Tensor) -> tuple[str, Change]:
        name = self._own_name(f"{module}.weight")
        path = f"{module}.weight" if self._is_target_parameter(f"{module}.weight") else module
        change = LowRank(down, up, self._scaling(path, len(down)), self._is_transposed(name))
        if self._layer_of(name) in self._tables and change.fits(self._parameters[name].shape):
            return name, change.as_token_rows() or change
        return name, change

    def _layer_of(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _is_transposed(self, name: str) -> bool:
        return isinstance(self._layer_of(name), nn.Embedding | Conv1D)

    def _scaling(self, path: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        alpha = patterns.get(get_pattern_key(patterns, path), self._config.get("lora_alpha", LoraConfig.lora_alpha))
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _is_target_parameter(self, name: str) -> bool:
        targets = (target.removeprefix("thinker.") for target in self._config.get("target_parameters") or ())
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def _adapted_stack(self, module: str) -> str | None:
        """Returns the name of the expert stack that a LoRA module adapts, or None.

        PEFT wraps the experts once per adapted stack, so only the nesting depth identifies the stack.
        """
        path, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        names = dict.fromkeys(name for _, name in self._stacks.values())
        stacks = (self._loaded_name(f"{path}.{name}").name for name in names)
        adapted = [stack for stack in stacks if stack in self._stacks and self._is_target_parameter(stack)]
        return adapted[-1 - depth] if depth < len(adapted) else None

    def _factor(self, name: str) -> Tensor:
        """Returns a LoRA factor as an fp32 matrix. A convolution's factor is flattened to two dimensions."""
        if name not in self._tensors or self._tensors[name].ndim < 2:
            raise unsupported(f"the adapter has no matrix {name:.200}; {MERGE_WITH_PEFT}")
        return self._tensors[name].flatten(1).float()

    def _token_ids(self, module: str) -> list[int]:
        indices = self._config.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            # A tied head has no entry of its own.
            own = (ids for name, ids in indices.items() if f".{module}".endswith(f".{name}"))
            indices = next(own, next(iter(indices.values())))
        return list(indices)

    def _loaded_name(self, name: str) -> LoadedName:
        name = name.removeprefix("thinker.")
        if name in self._parameters:
            return LoadedName(name)
        loaded = self._stored_names.loaded_name(name)
        if loaded.name in self._parameters:
            return loaded
        return loaded._replace(name=self._without_wrapper.get(loaded.name, loaded.name))

    def _own_name(self, name: str) -> str:
        loaded = self._loaded_name(name)
        if loaded.name not in self._parameters:
            raise base_mismatch(f"it changes {name:.200}, which its base does not have")
        if loaded.converter:
            problem = f"the adapter changes {name:.200}, which transformers now holds in another form"
            raise unsupported(f"{problem}; merge it with the library versions that made it, and train from the result")
        return loaded.name


def _joins_outputs(converter: Any) -> bool:
    return stacks_experts(converter) and all(operation.dim == 1 for operation in converter.operations[1:])


def base_mismatch(problem: str) -> JobError:
    return unsupported(f"the adapter does not fit: {problem}; check base_model_name_or_path in its {ADAPTER_CONFIG}")
