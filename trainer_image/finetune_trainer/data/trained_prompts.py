"""The hashes of the prompts that a run trains, which its output keeps so that no later stage holds them out."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.data.sources.model_files import MODEL_FIELD

PROMPTS_FILE = "prompts.npz"
FORMAT_VERSION = 1
Hashes = NDArray[np.uint64]
NO_PROMPTS: Hashes = np.empty(0, np.uint64)
_INSIDE_AN_OUTPUT = re.compile(r"(?<!/)/(model|merged|checkpoints/step-[^/]+)/*\Z")


class TrainedPrompts(NamedTuple):
    own: Hashes
    inherited: Hashes
    """The hashes of the prompts that earlier stages trained."""

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, formatVersion=FORMAT_VERSION, own=self.own, inherited=self.inherited)
        return content.getvalue()


def read_trained_prompts(output: UPath) -> TrainedPrompts | None:
    """Reads the prompt hashes from an output. Returns None if it has no such file."""
    try:
        with np.load(io.BytesIO((output / PROMPTS_FILE).read_bytes())) as stored:
            if stored["formatVersion"] != FORMAT_VERSION:
                raise ValueError("a newer version wrote it")
            return TrainedPrompts(stored["own"].astype(np.uint64), stored["inherited"].astype(np.uint64))
    except FileNotFoundError:
        return None
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        fix = "restore it, or delete it to train without that list of prompts"
        message = f"{output / PROMPTS_FILE} cannot be read ({error!s:.80}); {fix}"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD) from error


def trained_by_parent(model: ModelSpec, claims: Mapping[str, str]) -> Hashes | None:
    """Returns the prompts trained by the run whose output contains the model, and by that run's own parents.

    Returns None if that run kept no list of its prompts.
    """
    if parse_uri(model.uri).scheme in ("hf", "oci", "job"):
        return NO_PROMPTS
    with named_storage_errors(MODEL_FIELD), suppress(PermissionError):  # A job may have access to the model only.
        for uri in dict.fromkeys((model.uri, _INSIDE_AN_OUTPUT.sub("/", model.uri))):
            output = resolve_mounted(uri, claims, {})
            if (output / "run.json").is_file():
                prompts = read_trained_prompts(output)
                return np.union1d(*prompts) if prompts else None
    return NO_PROMPTS
