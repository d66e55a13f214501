"""The earlier work whose weights a run starts from."""

from finetune_api.base import ApiModel
from finetune_api.paths import ConfinedPath

PARENTS_FOLDER = "parents"
BASE_FOLDER = "base"
"""The top-level folder of an output that holds what its result needs and what may exist nowhere else.

The trainer writes only cache entries there (see `base/storage/entries.py`), whose names match `ENTRY_NAME`.
"""
ENTRY_NAME = "[0-9a-f]{32}"


class Parent(ApiModel):
    uri: str
    name: str | None = None
    """That of the job that made it. None for an adapter from elsewhere."""
    step: int | None = None
    commit: str | None = None
    """Of an adapter on the hub."""
    kept: ConfinedPath | None = None
    """The entry of base/ that holds a copy, from which the run resumes if the parent is gone."""
    quantization: str | None = None
    """That of the base on which it was trained."""
