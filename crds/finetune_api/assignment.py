"""The input of a prepare or trainer process, which it gets as JSON in one environment variable."""

import os
from pathlib import PurePosixPath
from typing import Self

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.manifest_errors import field_path
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec

ASSIGNMENT_VARIABLE = "FINETUNE_ASSIGNMENT"
NETWORK_VARIABLE = "FINETUNE_NETWORK"
"""Holds the plan's `network`. An older image ignores a variable, where it would refuse a field."""
RECOMPUTE_VARIABLE = "FINETUNE_RECOMPUTED_PERCENT"
"""Holds the plan's `recomputedPercent`. An older image ignores it and recomputes all blocks, in less memory."""
DISK_VARIABLE = "FINETUNE_DISK_BYTES"
"""Holds the prepare pod's request for disk, if the operator would replace the pod to give it more."""
TERMINATION_LOG = "/dev/termination-log"
CLAIMS_FOLDER = PurePosixPath("/mnt/finetune/claims")
IMAGE_ID_FILE = PurePosixPath("/mnt/finetune/pod/image-id")
"""Holds the digest of the image in rank 0's pod. It is empty until the operator has seen the pod running."""
STOP_FILE = PurePosixPath("/mnt/finetune/pod/stop")
"""Is empty in rank 0's pod until spec.stop is set."""


class Assignment(ApiModel):
    name: str
    """The job's name."""
    spec: FineTuneJobSpec
    """The job's spec. Its `pod` section is emptied, because it may hold secrets."""
    owner: str = "local"
    """The job's UID."""
    attempt: int = Field(default=1, ge=1)
    """The number of this attempt, which rises each time that the job restarts."""
    claims: dict[str, str] = {}
    """The folder in which each claim is mounted."""
    config_maps: dict[str, str] = {}
    """The folder in which each ConfigMap is mounted."""
    plan: Plan | None = None
    """Absent for the prepare pod, which runs before the job is planned."""
    train_on_cpu: bool = False
    """Runs a GPU plan on CPU, to test placement on clusters without GPUs."""
    master_address: str = "127.0.0.1"
    master_port: int = 29500
    progress_port: int | None = None
    grace_seconds: int = 120
    """The time from SIGTERM to SIGKILL."""
    outcome_path: str = TERMINATION_LOG

    def with_output(self, uri: str) -> Self:
        return self.model_copy(update={"spec": self.spec.with_output(uri)})

    def to_variable(self) -> str:
        """The JSON for a pod's environment.

        Fields at their defaults are left out, so that an older image accepts every job that uses nothing new. Dollar
        signs are escaped, because Kubernetes expands $(NAME) in the values of variables.
        """
        return self.model_dump_json(exclude_defaults=True).replace("$", "\\u0024")

    @classmethod
    def from_environment(cls) -> Self:
        """Raises ValidationError for an unknown field or value. Ignoring one would silently train something else."""
        assignment = cls.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
        if assignment.plan and (percent := os.environ.get(RECOMPUTE_VARIABLE)):
            plan = Plan.model_validate(assignment.plan.to_wire() | {"recomputedPercent": percent})
            return assignment.model_copy(update={"plan": plan})
        return assignment


def image_too_old(location: tuple[int | str, ...], *, unknown_value: bool) -> JobError:
    """The error for an assignment that the trainer image cannot read, from the place that pydantic refused in it."""
    fix = "use trainer images of the operator's version (the chart's images values), and rebuild any pod.image on them"
    if location[:1] == ("spec",):
        name = field = field_path(location[1:])
        fix = f"leave that field out, or {fix}"
    else:
        name, field = ".".join(map(str, location)) or ASSIGNMENT_VARIABLE, "spec.pod.image"
    unknown = f"the value of {name}" if unknown_value else name
    message = f"the trainer image is older than the operator and does not know {unknown}; {fix}"
    return JobError(Reason.INVALID_SPEC, message, field)
