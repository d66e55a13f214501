"""The adapter that a job starts from, as changes to the weights of the model that the trainer builds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from upath import UPath

from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, damaged, unsupported
from finetune_trainer.data.sources.pickles import load_pickle
from finetune_trainer.model.adapter_reader import MERGE_WITH_PEFT, AdapterReader, base_mismatch
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.heads.modules import head_slots
from finetune_trainer.model.stored_names import StoredNames
from finetune_trainer.model.ties import token_table_names
from finetune_trainer.model.towers import tower_paths
from finetune_trainer.model.weight_changes import Change, LowRank, Replacement, TokenRows

Changes = dict[str, list[Change]]
"""The changes to each parameter by its name, in the order in which they apply."""

_UNDERSTOOD_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "fan_in_fan_out", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "eva_config"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "inference_mode", "peft_version"),
}
"""The adapter settings that are supported.

Any other that is not at its default, such as lora_bias, could change what the tensors mean.
"""
_PLAIN_INITIALISATIONS = (True, "gaussian", "orthogonal", "eva")
"""The LoRA initializations that leave the base unchanged. Others, such as PiSSA, modify it."""


@dataclass(frozen=True)
class EarlierAdapter:
    changes: Changes
    """The changes to the language model. A change to a tied weight is listed under each of its names."""
    rows: dict[str, int]
    """The first dimension of each changed parameter in the adapter's base. An embedding may have grown since."""
    unties_head: bool = False
    """Whether it changes the head and the embedding differently, though the base's config ties them."""
    tower_changes: Changes = field(default_factory=dict)
    empty_base: Any = None
    """The base model on the meta device, including its towers."""
    head_changes: Changes = field(default_factory=dict)
    """The changes to a sequence head. Its last layer may be for other labels than the job's."""
    classifier: ClassifierConfig | None = None
    """The settings of the sequence head that the adapter was trained with."""
    whole_modules: Sequence[str] = ()
    """The names of the modules that it trains in full, each apart from any weight that it is tied to."""

    @classmethod
    def read(cls, folder: Path, architecture: Architecture) -> "EarlierAdapter":
        """Reads the adapter in `folder`, and raises JobError if any part of it cannot be applied."""
        adapter = AdapterFolder(UPath(folder))
        _check_settings(adapter.config)
        model = architecture.empty_with_towers()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        towers = tuple(f"{path}." for path in tower_paths(model) if architecture.multimodal)
        changes: Changes = defaultdict(list)
        tower_changes: Changes = defaultdict(list)
        head_changes: Changes = defaultdict(list)
        in_head = head_slots(model)
        for name, change in AdapterReader(adapter.config, _load(folder / adapter.weights_file), model).changes():
            if name in in_head:
                head_changes[name].append(change)
                continue
            if not change.fits(parameters[name].shape):
                raise base_mismatch(f"its {name} has another shape than the base's")
            if not name.startswith(towers):
                changes[name].append(change)
            # Training on text alone leaves the adapters of a tower at zero.
            elif not isinstance(change, LowRank) or change.up.any():
                tower_changes[name].append(change)
        if not (changes or tower_changes or head_changes):
            raise unsupported("the adapter holds no tensors that change its base")
        unties_head = _apply_ties(changes, model, keeps_ties=bool(adapter.config.get("ensure_weight_tying")))
        rows = {name: len(parameters[name]) for name in changes if parameters[name].ndim}
        classifier = ClassifierConfig.read(adapter.path) if in_head else None
        whole = adapter.whole_modules
        return cls(dict(changes), rows, unties_head, dict(tower_changes), model, dict(head_changes), classifier, whole)

    def token_ids(self, base_size: int) -> set[int]:
        """Returns the ids of the tokens whose embedding rows the adapter trained, or added beyond `base_size`."""
        ids: set[int] = set()
        for name in token_table_names(self.empty_base):
            for change in self.changes.get(name, ()):
                if isinstance(change, TokenRows):
                    ids.update(change.ids)
                elif isinstance(change, Replacement):
                    ids.update(range(base_size, len(change.value)))
        return ids

    def applied_to(self, name: str, weight: Tensor) -> Tensor:
        """Returns the weight with the adapter's changes applied in fp32, or the weight itself if there are none."""
        changes = self.changes.get(name) or self.tower_changes.get(name)
        if not changes:
            return weight
        if name in self.rows and self.rows[name] < len(weight):
            known, added = weight.float().tensor_split([self.rows[name]])
            return torch.cat([self.applied_to(name, known), added])
        weight = weight.float()
        for change in changes:
            weight = change.applied_to(weight)
        return weight

    def tower_tensors(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Maps the stored name of each tower tensor that the adapter changes to its name in the model."""
        if not self.tower_changes:
            return {}
        names = StoredNames(self.empty_base, self.empty_base.state_dict())
        loaded = {name: names.loaded_name(name.removeprefix("thinker.")) for name in stored_names}
        found = {name: own.name for name, own in loaded.items() if own.name in self.tower_changes and not own.converter}
        if missing := self.tower_changes.keys() - found.values():
            problem = f"the adapter changes {min(missing)}, which the base's files hold in another form"
            raise unsupported(f"{problem}; {MERGE_WITH_PEFT}")
        return found


def _check_settings(config: dict[str, Any]) -> None:
    defaults = LoraConfig().to_dict()
    if config.get("init_lora_weights") in _PLAIN_INITIALISATIONS:
        defaults["init_lora_weights"] = config["init_lora_weights"]
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and value != defaults.get(key) and key not in _UNDERSTOOD_SETTINGS:
            problem = f"the adapter is not plain LoRA: its {ADAPTER_CONFIG} has {key:.80} {value!r:.80}"
            raise unsupported(f"{problem}; {MERGE_WITH_PEFT}")
    for alpha in (config.get("lora_alpha", LoraConfig.lora_alpha), *(config.get("alpha_pattern") or {}).values()):
        if not isinstance(alpha, int | float):
            raise damaged(ADAPTER_CONFIG, f"has the alpha {alpha!r:.80}, which is not a number")


def _load(file: Path) -> dict[str, Tensor]:
    if file.name != ADAPTER_WEIGHTS:
        return load_pickle(file)
    try:
        return load_file(file)
    except SafetensorError as error:
        raise damaged(file.name, "is truncated or damaged") from error


def _apply_ties(changes: Changes, model: Any, *, keeps_ties: bool) -> bool:
    """Updates `changes` so that each name of a tied weight lists the changes that PEFT applies under that name.

    Returns whether the head has to be untied.
    """
    names_by_parameter = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter[parameter].append(name)
    head = getattr(model.get_output_embeddings(), "weight", None)
    unties_head = False
    for parameter, names in names_by_parameter.items():
        stated = [change for name in names for change in changes.get(name, ())]
        if not stated:
            continue
        for name in names:
            changes[name] = _with_shared(changes[name], stated, keeps_ties=keeps_ties)
        if all(_are_equal(changes[names[0]], changes[name]) for name in names[1:]):
            continue
        if parameter is not head or len(names) > 2:
            problem = f"the adapter changes {' and '.join(names[:2])} differently, though its base ties them"
            raise unsupported(f"{problem}; merge it with PEFT into an untied model, and set model.uri to that")
        unties_head = True
    for name in [name for name, own in changes.items() if not own]:
        del changes[name]
    return unties_head


def _with_shared(own: list[Change], of_all_names: list[Change], *, keeps_ties: bool) -> list[Change]:
    """Returns the changes that apply under one name of a tied weight.

    PEFT loads a whole tensor into the weight that all names share, unless it is a module's own copy. Trained embedding
    rows also follow ties, but a low-rank update applies only to the layer that has it.
    """
    whole = [change for change in own if isinstance(change, Replacement)] or [
        change for change in of_all_names if isinstance(change, Replacement) and (keeps_ties or not change.is_own_copy)
    ]
    rows = [change for change in (*own, *of_all_names) if isinstance(change, TokenRows) and not change.are_differences]
    others = [change for change in own if not any(change is shared for shared in (*whole, *rows))]
    return [*whole[-1:], *rows[:1], *others]


def _are_equal(first: list[Change], second: list[Change]) -> bool:
    def values(changes: list[Change]) -> list[Tensor]:
        plain = (change.untransposed() if isinstance(change, LowRank) else change for change in changes)
        return [torch.as_tensor(getattr(change, own.name)) for change in plain for own in fields(change) if own.compare]

    ours, theirs = values(first), values(second)
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
