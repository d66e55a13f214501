"""The code that runs in prepare and trainer pods."""

__version__ = "0.2.0"
"""Stated here too, because the trainer also runs from a source tree that is not installed."""
