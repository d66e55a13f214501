"""Settings of the garbage collector for processes that may import torch and transformers."""

import atexit
import gc

_YOUNG_COLLECTIONS_PER_FULL_ONE = 1000


def reduce_full_collections() -> None:
    """Makes full collections rare, and skips the ones that Python runs when it exits.

    Those imports create a million objects that live until the process ends. Scanning them again and again takes a
    fifth of a short process's time. Young objects are collected as often as before, so short-lived cycles are freed.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _YOUNG_COLLECTIONS_PER_FULL_ONE)
    atexit.register(gc.freeze)
