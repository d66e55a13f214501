"""The exceptions that carry a message for the user."""

import shlex

from finetune_api.passwords import without_passwords
from finetune_api.reasons import Reason


class JobError(Exception):
    """An error for the user. `message` gives the cause and the fix, and `field` is the manifest path to change."""

    def __init__(self, reason: Reason, message: str, field: str | None = None) -> None:
        message = without_passwords(message)  # It may quote a library's error, and is shown in the job's status.
        super().__init__(reason, message, field)
        self.reason = reason
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class NotMounted(JobError):
    """A URI names a PersistentVolumeClaim that is not mounted here. A caller that can mount it may try again."""

    def __init__(self, uri: str, claim: str) -> None:
        super().__init__(Reason.CLAIM_NOT_FOUND, f"{uri} is not mounted here; pass --mount {claim}=FOLDER")
        self.args = uri, claim
        self.claim = claim


class HoldsAnotherRun(JobError):
    """The output holds a different run. This is the only OutputConflict that --new-output resolves.

    An output that is in use or damaged raises a plain JobError.
    """


NEW_OUTPUT_ADVICE = "pass --new-output to `finetune run` or `kubectl finetune submit` to train into a new one"


def removal_command(output_uri: str) -> str:
    return f"`kubectl finetune rm {shlex.quote(output_uri.rstrip('/'))}`"


class RateLimited(JobError):
    """The hub or a bucket is rate-limiting requests. The operator retries after `seconds`, and counts no restart."""

    USUAL_SECONDS = 300
    """The shortest wait, chosen because the hub's rate limits reset every five minutes."""

    def __init__(self, message: str, field: str, requested_seconds: float = 0) -> None:
        super().__init__(Reason.STORAGE_UNAVAILABLE, message, field)
        self.args = message, field, requested_seconds
        self.seconds = max(self.USUAL_SECONDS, round(requested_seconds))


class ClusterError(Exception):
    """A call to the cluster failed.

    `status` is the HTTP status, 0 for a server that does not answer, or None for a bad kubeconfig.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def transient(self) -> bool:
        return self.status is not None and (self.status in (0, 429) or self.status >= 500)
