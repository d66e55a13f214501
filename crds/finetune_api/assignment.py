"""What a prepare or trainer process is told to do."""

import os
from pathlib import PurePosixPath
from typing import Self

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec

ASSIGNMENT_VARIABLE = "FINETUNE_ASSIGNMENT"
IMAGE_ID_FILE = PurePosixPath("/mnt/finetune/pod/image-id")
"""In rank 0's pod, the digest of its image. It is empty until the operator has seen the pod run."""


class Assignment(ApiModel):
    name: str
    """The job's name."""
    spec: FineTuneJobSpec
    """With an empty `pod`, which may hold secrets."""
    owner: str = "local"
    """The job's UID."""
    attempt: int = Field(default=1, ge=1)
    """Rises with each start of the same owner."""
    claims: dict[str, str] = {}
    """The folder in which each claim is mounted."""
    config_maps: dict[str, str] = {}
    """The folder in which each ConfigMap is mounted."""
    plan: Plan | None = None
    """Absent for prepare."""
    train_on_cpu: bool = False
    """For tests of placement on clusters without GPUs: run a GPU plan on CPU."""
    master_address: str = "127.0.0.1"
    master_port: int = 29500
    progress_port: int | None = None
    grace_seconds: int = 120
    """The time from SIGTERM to SIGKILL."""
    outcome_path: str = "/dev/termination-log"

    def to_variable(self) -> str:
        """JSON without a dollar sign, because Kubernetes expands $(NAME) in the values of variables."""
        return self.model_dump_json(exclude_none=True).replace("$", "\\u0024")

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
