"""PEFT imports bitsandbytes, where it is installed, whenever it adapts any layer.

That takes seconds and loads a GPU library, on which a job without an NF4 base should not depend.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from peft.tuners.lora import model

from finetune_trainer.model.overrides import Override


def stop_peft_importing_bitsandbytes() -> None:
    """Stops PEFT from importing bitsandbytes for the life of the process, since it adapts layers in many places."""
    model.is_bnb_available, model.is_bnb_4bit_available = _OVERRIDES


@contextmanager
def adapting_without_bitsandbytes() -> Iterator[None]:
    """Fails unless PEFT consults both overrides during the block."""
    stop_peft_importing_bitsandbytes()
    with _OVERRIDES[0].must_run(), _OVERRIDES[1].must_run():
        yield


def _is_imported() -> bool:
    """Returns whether bitsandbytes is imported. If it is not, the model cannot contain any of its layers."""
    return "bitsandbytes" in sys.modules


_OVERRIDES = [Override(model, name, _is_imported) for name in ("is_bnb_available", "is_bnb_4bit_available")]
