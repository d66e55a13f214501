"""The input of a prepare, trainer or publish process, which it gets as JSON in one environment variable."""

import json
import os
from pathlib import PurePosixPath
from typing import Self

from pydantic import AwareDatetime, Field, ValidationError

from finetune_api import __version__
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.progress import StepProgress
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec

ASSIGNMENT_VARIABLE = "FINETUNE_ASSIGNMENT"
CORES_VARIABLE = "FINETUNE_CORES"
"""This variable holds a trainer pod's CPU request in whole cores, from which the trainer takes its thread count."""
DISK_VARIABLE = "FINETUNE_DISK_BYTES"
"""This variable holds the prepare pod's disk request, if the operator would replace the pod to give it more.

Like a container limit, it applies to everything that the process writes, for any assignment.
"""
TERMINATION_LOG = "/dev/termination-log"
CLAIMS_FOLDER = PurePosixPath("/mnt/finetune/claims")
IMAGE_ID_FILE = PurePosixPath("/mnt/finetune/pod/image-id")
"""This file holds the digest of the image in rank 0's pod. It is empty until the operator has seen the pod running."""
STOP_FILE = PurePosixPath("/mnt/finetune/pod/stop")
"""This file in rank 0's pod is empty until spec.stop is set."""
_VERSION_KEY = "operatorVersion"


class Publication(ApiModel):
    """What a publish pod is asked to do."""

    uri: str
    job_ended: AwareDatetime | None = None
    final: StepProgress | None = None
    """With `job_ended`, this tells the job's own result from that of a later run in the same output."""


class Assignment(ApiModel):
    name: str
    """The job's name."""
    spec: FineTuneJobSpec
    """The job's spec. Its `pod` section is emptied, because it may hold secrets."""
    owner: str = "local"
    """The job's UID."""
    submitter: str | None = None
    """The job's status.submitter."""
    attempt: int = Field(default=1, ge=1)
    """The number of this attempt, which rises each time that the job restarts."""
    claims: dict[str, str] = {}
    """The folder in which each claim is mounted."""
    config_maps: dict[str, str] = {}
    """The folder in which each ConfigMap is mounted."""
    plan: Plan | None = None
    """Absent for the prepare pod, which runs before the job is planned."""
    publication: Publication | None = None
    """Present only for a publish pod."""
    overwritable: list[str] = []
    """The addresses of spec.output.publish that may be replaced even without spec.output.overwritePublished."""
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

    def may_overwrite(self, address: str) -> bool:
        return self.spec.output.overwrite_published or address in self.overwritable

    def to_variable(self) -> str:
        """Returns the JSON for a pod's environment, which also states the version of this program.

        Fields at their defaults are left out, to keep the pod's description readable. Dollar signs are escaped, because
        Kubernetes expands $(NAME) in the values of variables.
        """
        fields = {_VERSION_KEY: __version__} | self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).replace("$", "\\u0024")

    @classmethod
    def from_variable(cls, text: str) -> Self:
        """Parses the JSON of `to_variable`.

        Raises JobError if another version wrote it, because that version may interpret the spec differently.
        """
        fields = json.loads(text)
        sender = fields.pop(_VERSION_KEY, None)
        if sender != __version__:
            theirs = f"version {sender}" if sender else "an earlier version"
            raise _wrong_image(f"the trainer image has version {__version__}, but its pod was made by {theirs}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            name = ".".join(map(str, error.errors()[0]["loc"]))
            problem = f"the trainer image cannot read {name}, so it is a different build of version {__version__}"
            raise _wrong_image(problem) from error

    @classmethod
    def from_environment(cls) -> Self:
        return cls.from_variable(os.environ[ASSIGNMENT_VARIABLE])


def _wrong_image(problem: str) -> JobError:
    fix = (
        "the operator, its trainer images and the command line must have the same version, "
        "so change the chart's images values and rebuild any pod.image on them"
    )
    return JobError(Reason.INVALID_SPEC, f"{problem}; {fix}", "spec.pod.image")
