"""How a pod ended, as written to its termination message."""

from typing import Literal

from finetune_api.base import ApiModel
from finetune_api.facts import Facts
from finetune_api.progress import Progress
from finetune_api.reasons import Reason

MAX_OUTCOME_BYTES = 3000
"""The kubelet keeps only the last 4,096 bytes of a termination message."""


class Failure(ApiModel):
    reason: Reason
    message: str
    field: str | None = None
    rank: int | None = None
    unix_time: float | None = None
    """Orders the failures of several pods, so that the first real one is reported."""


class Outcome(ApiModel):
    """`exported` is the only sign of success: it says that the export is committed."""

    result: Literal["prepared", "exported", "interrupted", "failed"]
    facts: Facts | None = None
    progress: Progress | None = None
    failure: Failure | None = None
