"""Fixtures shared with other folders."""

from support.data import job  # noqa: F401
from support.hub import hub  # noqa: F401
