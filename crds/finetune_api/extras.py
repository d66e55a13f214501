"""Tells the user of a command or of the client to install the trainer extra, if one of its modules is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

TRAINER_MODULES = (
    "accelerate",
    "backports",
    "botocore",
    "numpy",
    "peft",
    "prometheus_client",
    "psutil",
    "pyarrow",
    "pythonjsonlogger",
    "s3fs",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)


class MissingExtra(ModuleNotFoundError):
    """A module of finetune-operator[trainer] is not installed."""


@contextmanager
def naming_missing_extra(needed_by: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in TRAINER_MODULES:
            raise
        message = f"{needed_by} needs {module}, from the trainer extra: pip install 'finetune-operator[trainer]'"
        raise MissingExtra(message, name=error.name) from error
