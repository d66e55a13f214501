"""Describes the earlier run or adapter whose weights a run starts from."""

from finetune_api.base import ApiModel
from finetune_api.paths import ConfinedPath
from finetune_api.spec.sources import Quantization

PARENTS_FOLDER = "parents"
BASE_FOLDER = "base"
"""The output's top-level folder for the weights that its result depends on and that may exist nowhere else.

The trainer writes only cache entries there (see `base/storage/entries.py`), whose names match `ENTRY_NAME`.
"""
ENTRY_NAME = "[0-9a-f]{32}"


class Parent(ApiModel):
    uri: str
    name: str | None = None
    """The name of the job that made it, or None for an adapter from elsewhere."""
    step: int | None = None
    commit: str | None = None
    """The commit, if the parent is an adapter on the hub."""
    kept: ConfinedPath | None = None
    """The entry of base/ that holds a copy, from which the run resumes if the parent is gone."""
    quantization: Quantization | None = None
    """The quantization of the base on which the parent was trained."""
