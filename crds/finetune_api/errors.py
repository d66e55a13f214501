"""The exception for every failure that has a Reason and a message for the user."""

from finetune_api.reasons import Reason


class JobError(Exception):
    """`message` gives the cause and the fix; `field` is the manifest path to change, such as `spec.model.uri`."""

    def __init__(self, reason: Reason, message: str, field: str | None = None) -> None:
        super().__init__(reason, message, field)
        self.reason = reason
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message
