"""Settings for the project's own processes, made before they import torch and transformers."""

import atexit
import gc
import logging
import os
import sys
from functools import cache
from importlib import import_module

_YOUNG_COLLECTIONS_PER_FULL_ONE = 1000


def prepare_process() -> None:
    _reduce_full_collections()
    hide_torchao()


def hide_torchao() -> None:
    """Makes torchao look absent until `import_torchao` is called.

    Only FP8 needs it, but transformers imports all of it wherever it is installed, and that initialises CUDA.
    """
    sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]


@cache
def import_torchao() -> None:
    """Imports torchao without its compiled libraries, which FP8 training does not use, and without its warnings."""
    if sys.modules.get("torchao") is None:
        sys.modules.pop("torchao", None)
    os.environ.setdefault("TORCHAO_FORCE_SKIP_LOADING_SO_FILES", "1")
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    import_module("torchao.float8")


def _reduce_full_collections() -> None:
    """Makes full collections rare, and skips the ones that Python runs when it exits.

    Those imports create a million objects that live until the process ends. Scanning them again and again takes a
    fifth of a short process's time. Young objects are collected as often as before, so short-lived cycles are freed.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _YOUNG_COLLECTIONS_PER_FULL_ONE)
    atexit.register(gc.freeze)
