"""Loads a folder as its users would, with stock transformers and PEFT and none of the trainer's changes."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from upath import UPath

from finetune_api.spec.sources import Quantization
from finetune_trainer.data.sources.config_overrides import stored_patch
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.quantized_files import find_scheme
from finetune_trainer.model.architecture import Architecture, configure_classifier, find_architecture
from finetune_trainer.model.patches.peft_imports import stop_peft_importing_bitsandbytes
from finetune_trainer.model.plain_checkpoint import dequantizing, kept_unquantized, plain_tensors
from finetune_trainer.model.quantized_targets import round_weights


def load_stock(
    architecture: Architecture,
    directory: Path,
    *,
    adapter: Path | None,
    vocabulary_size: int | None,
    device: torch.device,
    dtype: torch.dtype | str,
    trust_code: bool,
    quantization: Quantization | None,
    trained_in: torch.dtype | None = None,
) -> Any:
    """Returns the text model in eval mode, with its vocabulary resized before any adapter is loaded.

    Quantized checkpoints are dequantized into plain layers. With `quantization`, the weights are then rounded to the
    values that a job with that setting trains on. Its precision is `trained_in`, or else `dtype`.
    """
    model_class, config = architecture.outer_class or architecture.model_class, None
    if patch := stored_patch(UPath(adapter) if adapter else None):
        architecture = find_architecture(
            directory,
            architecture.head,
            trust_remote_code=trust_code,
            classifier=architecture.classifier,
            config_patch=patch,
        )
        config = architecture.outer_config or architecture.config
    if find_scheme(ModelConfig(UPath(directory))):
        model_class = dequantizing(model_class, directory, dtype if isinstance(dtype, torch.dtype) else None)
        config = architecture.outer_config or architecture.config
    elif architecture.remote:
        model_class = getattr(transformers, architecture.head.auto_class)
    # An adapter brings its own sequence head, whose labels the base's config does not have.
    classifier = ClassifierConfig.read(UPath(adapter)) if adapter and architecture.classifier else None
    if classifier:
        config = copy.deepcopy(architecture.config)
        configure_classifier(config, classifier)
    with _without_load_report() if classifier else nullcontext():
        model = model_class.from_pretrained(
            directory,
            ignore_mismatched_sizes=classifier is not None,
            config=config,
            dtype=dtype,
            device_map=device,
            # The other implementations leave out parts of some models' attention, such as Gemma 2's soft cap.
            attn_implementation="eager",
            experts_implementation=None,  # The config's own choice may be a kernel from the hub.
            trust_remote_code=trust_code,
            use_kernels=False,  # Hub kernels would be downloaded.
            local_files_only=True,
        )
    language_model = model.thinker if architecture.outer_class else model
    if quantization:
        round_weights(language_model, quantization, trained_in or language_model.dtype, kept_unquantized(directory))
    if vocabulary_size and vocabulary_size != language_model.config.get_text_config().vocab_size:
        language_model.resize_token_embeddings(vocabulary_size)
    if adapter:
        stop_peft_importing_bitsandbytes()
        # PEFT warns about merging token rows into tied weights. Nothing is merged here.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            PeftModel.from_pretrained(model, str(adapter), torch_device=str(device))  # It adapts in place.
    return language_model.eval()


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Keeps transformers from warning that a head is untrained, when an adapter is about to replace it."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_empty_stock(architecture: Architecture, directory: Path, *, trust_code: bool) -> tuple[Any, set[str]]:
    """Loads the text model on the meta device, from only the names and shapes of the stored tensors.

    Returns it with the names of the weights that are missing or have the wrong shape.
    """
    own = find_architecture(directory, architecture.head, trust_remote_code=trust_code)
    return load_empty(own, ModelFolder(UPath(directory), trust_code=False))


def load_empty(architecture: Architecture, folder: ModelFolder) -> tuple[Any, set[str]]:
    """Works like `load_empty_stock`, with the config in `architecture`. Only a quantized folder must be local."""
    stored = plain_tensors(folder)
    model, report = architecture.class_to_build.from_pretrained(
        None,
        config=architecture.config,
        state_dict={name: torch.empty(tensor.shape, device="meta") for name, tensor in stored.items()},
        dtype=torch.float32,
        device_map="meta",
        attn_implementation="eager",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
