"""Fixtures shared with other folders."""

from support.data import job  # noqa: F401
