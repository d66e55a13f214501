"""Recognizes full disks and missing Secrets, which the kubelet reports only in the text of a message.

No other code depends on Kubernetes' wording. If it changes, an eviction counts as an ordinary disruption, and a missing
Secret gets a more general reason.
"""

from enum import Enum, auto

from finetune_operator.inputs.records import Notice


class FullDisk(Enum):
    OWN_LIMIT = auto()
    """The pod went over its limit on ephemeral storage, or over the size limit of an emptyDir."""
    NODE = auto()


def full_disk(eviction: Notice) -> FullDisk | None:
    """Returns which full disk caused the eviction, or None if it had another cause.

    The pod's status has one reason for all of the kubelet's evictions, and no field that names the resource.
    """
    if "low on resource" in eviction.message:
        return FullDisk.NODE if "low on resource: ephemeral-storage" in eviction.message else None
    return FullDisk.OWN_LIMIT if eviction.reason == "Evicted" and "exceed" in eviction.message else None


def lacks_secret_for_variable(waiting: Notice) -> bool:
    """Returns whether the container waits for a Secret, or for a key in one.

    The kubelet gives this the same reason as any other fault in a container's configuration.
    """
    return "secret" in waiting.message.lower()


def lacks_secret_for_volume(warning: Notice) -> bool:
    return 'secret "' in warning.message and "not found" in warning.message


def names_object(notice: Notice, name: str) -> bool:
    return f'"{name}"' in notice.message
