"""Turns a base's files into those of a `...ForSequenceClassification` model."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import CONFIG, StoredTensor
from finetune_trainer.data.sources.model_parts import is_unused, nested_sections
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.heads.modules import head_slots
from finetune_trainer.model.heads.padding import special_tokens
from finetune_trainer.model.stored_names import StoredNames
from finetune_trainer.output.export.settings import with_value
from finetune_trainer.output.export.tokenizer_files import Files, with_padding


def with_classifier(files: Files, architecture: Architecture, tokenizer: Any | None) -> Files:
    """States the class, the labels and the pad token in the config, and makes the tokenizer pad with that token."""
    classifier, config = architecture.classifier, files[CONFIG]
    assert classifier is not None
    sections = nested_sections(json.loads(config))
    settings = json.loads(classifier_file(classifier)) | {"architectures": [architecture.model_class.__name__]}
    settings |= {name: len(classifier.names) for name in ("num_labels", "_num_labels") if name in sections[()]}
    for name, value in settings.items():
        for path in sections if name == "pad_token_id" else [()]:
            config = with_value(config, (*path, name), value)
    files = files | {CONFIG: config}
    if tokenizer is None:
        return files
    pad = classifier.pad_token_id
    new_token = None if pad is None or pad == tokenizer.pad_token_id else special_tokens(tokenizer).get(pad)
    return with_padding(files, new_token, side=tokenizer.padding_side)


def classifier_file(classifier: ClassifierConfig) -> bytes:
    return (json.dumps(classifier.settings(), indent=2) + "\n").encode()


def backbone_tensors(
    stored: Mapping[str, StoredTensor], model: Any, tensors: Mapping[str, Tensor], *, multimodal: bool
) -> dict[str, StoredTensor]:
    """Returns the base's tensors without its head, since the export writes the trained head in its place.

    The names of a bare backbone, such as a sentence encoder's, get the classifier's prefix. transformers 4 would
    otherwise load only the backbone from the export, and leave the head random.
    """
    names, prefix, in_head = StoredNames(model, tensors), f"{model.base_model_prefix}.", head_slots(model)
    backbone = (prefix, *(f"{name}." for name, _ in model.base_model.named_children()))
    kept = {}
    for name, tensor in stored.items():
        own = names.loaded_name(name).name
        if own not in in_head and (own.startswith(backbone) or is_unused(name, multimodal=multimodal)):
            kept[name] = tensor
    is_bare = not multimodal and not any(name.startswith(prefix) for name in kept)
    return {prefix + name: tensor for name, tensor in kept.items()} if is_bare else kept


def index_of(stored: Mapping[str, StoredTensor]) -> bytes:
    size = sum(tensor.end - tensor.start for tensor in stored.values())
    files = {name: tensor.file.name for name, tensor in stored.items()}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2, sort_keys=True).encode()
