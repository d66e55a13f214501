"""The values that a sequence-classification head starts from.

The head is small, so every rank computes all of it, and the result cannot depend on the layout.
"""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from upath import UPath

from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.adapter_reader import base_mismatch
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.modules import head_slots, output_slots
from finetune_trainer.model.parameters import Slot
from finetune_trainer.model.plain_checkpoint import plain_slices
from finetune_trainer.model.stored_names import StoredNames
from finetune_trainer.model.weight_changes import Replacement

_INITIALIZER_RANGE = 0.02


class StartingHead(NamedTuple):
    values: dict[Slot, Tensor]
    """Each weight of the head, unsharded and in fp32."""
    notes: list[str]


def starting_head(
    model: Any, classifier: ClassifierConfig, directory: Path, adapter: EarlierAdapter | None, seed: int
) -> StartingHead:
    """Takes each weight from the adapter or the base's files, and draws those that neither has from the seed.

    The rows of the last layer are kept by their label's name, so a row never stands for another label than it did.
    """
    slots, outputs = head_slots(model), output_slots(model)
    of_base = ClassifierConfig.read(UPath(directory))
    trained = _stored_weights(model, directory, slots)
    if of_base is None:  # A token classifier has a layer of the same name, whose rows mean something else.
        trained = {name: value for name, value in trained.items() if name not in outputs}
    elif missing := slots.keys() - trained.keys():
        raise unsupported(f"its config says that it is a classifier, but its files lack {min(missing)}")
    earlier = of_base
    for name, changes in adapter.head_changes.items() if adapter else ():
        for change in changes:
            if isinstance(change, Replacement):
                trained[name] = change.value.float()
                if adapter and name in outputs:
                    earlier = adapter.classifier or ClassifierConfig.unnamed(len(change.value))
            elif name in trained and change.fits(trained[name].shape):
                trained[name] = change.applied_to(trained[name])
            else:
                raise base_mismatch(f"it changes {name}, which its base does not have in that shape")

    rows, values = classifier.rows_in(earlier), {}
    if rows and (missing := slots.keys() - trained.keys()):  # PEFT does not save BERT's pooler unless it is told to.
        raise unsupported(f"the adapter's head was trained with a {min(missing)} that neither it nor its base has")
    for name, slot in slots.items():
        value = _drawn(name, getattr(*slot).shape, model.config.get_text_config(), seed)
        if name in trained and (name not in outputs or rows):
            shape = (len(earlier.names), *value.shape[1:]) if earlier and name in outputs else value.shape
            if trained[name].shape != shape:
                raise unsupported(f"its {name} has the shape {list(trained[name].shape)}, and not {list(shape)}")
            if name in outputs:
                value[list(rows)] = trained[name][list(rows.values())]
            else:
                value = trained[name]
        values[slot] = value
    return StartingHead(values, _notes(classifier, earlier))


def _stored_weights(model: Any, directory: Path, wanted: Collection[str]) -> dict[str, Tensor]:
    names = StoredNames(model, dict(model.named_parameters()))
    stored = plain_slices(ModelFolder(UPath(directory), trust_code=False), torch.float32)
    loaded = ((names.loaded_name(name).name, tensor) for name, tensor in stored.items())
    return {name: tensor[...].to(torch.float32, copy=True) for name, tensor in loaded if name in wanted}


def _drawn(name: str, shape: torch.Size, config: Any, seed: int) -> Tensor:
    """Initializes a weight as transformers does. Each has its own random stream, so none depends on another."""
    if len(shape) < 2:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    random = np.random.RandomState([seed, zlib.crc32(name.encode())])
    deviation = getattr(config, "initializer_range", None) or _INITIALIZER_RANGE
    return torch.from_numpy(random.normal(0, deviation, shape)).float()


def _notes(classifier: ClassifierConfig, earlier: ClassifierConfig | None) -> list[str]:
    kept = len(classifier.rows_in(earlier))
    if earlier is None or kept == len(classifier.names) == len(earlier.names):
        return []
    counts = f"{kept:,} of its {len(earlier.names):,} outputs are kept, and {len(classifier.names) - kept:,} are new"
    return [f"The model's head was trained for other labels: {counts}."]
