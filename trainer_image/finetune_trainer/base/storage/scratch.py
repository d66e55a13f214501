"""Keeps a prepare pod from writing more to its node's disk than it has requested."""

import os
import tempfile
from pathlib import Path

from finetune_api.assignment import DISK_VARIABLE
from finetune_api.errors import JobError
from finetune_api.reasons import Reason


class MoreDiskNeeded(JobError):
    """The operator answers this with a new prepare pod that requests `size` bytes."""

    def __init__(self, size: int) -> None:
        message = (
            f"{size / 2**30:.1f} GiB must be staged on the node's disk for the upload to S3, more than the pod "
            "requested; request that much ephemeral-storage, or mount a volume at /tmp"
        )
        super().__init__(Reason.DISK_FULL, message, "spec.pod.resources")
        self.size = size


def check_disk_request(folder: Path | None, size: int) -> None:
    """Raises MoreDiskNeeded if writing `size` bytes to `folder` would exceed the pod's disk request."""
    requested = os.environ.get(DISK_VARIABLE)
    if requested and folder and folder.is_relative_to(tempfile.gettempdir()) and size > int(requested):
        raise MoreDiskNeeded(size)
