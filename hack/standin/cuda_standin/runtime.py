"""The counters and switches of the preloaded library, whose source is in ../runtime."""

import ctypes

_library = ctypes.CDLL("libcuda.so.1")

launches = ctypes.c_long.in_dll(_library, "standin_launches")
"""The kernels, copies and fills that this process has queued."""
waits = ctypes.c_long.in_dll(_library, "standin_waits")
"""How often this process has waited for the device."""
largest_copy = ctypes.c_long.in_dll(_library, "standin_largest_copy")
"""Copies and fills of more bytes than this are skipped."""


def mute_writes(muted: bool) -> None:
    """Skips this thread's copies to the device and its fills, or lets them happen again."""
    _library.standin_mute_writes(muted)
