"""Refuses a job whose trackers are not installed, which would otherwise show only once it had its GPUs."""

from importlib.util import find_spec

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.output import MonitoringSpec


def check_trackers(spec: MonitoringSpec, *, in_pod: bool) -> None:
    """Raises JobError if a tracker's package is missing.

    Each tracker is named after its Python package. The package is not imported, because that takes seconds.
    """
    if missing := [name for name in spec.trackers if find_spec(name) is None]:
        fix = "run pip install 'finetune-operator[trainer,trackers]'"
        if in_pod:
            fix = "use the trainer images of the operator's version, which hold all trackers, and rebuild any pod.image"
        message = f"the tracker {missing[0]} is not installed; {fix}, or remove it from the list"
        raise JobError(Reason.INVALID_SPEC, message, "spec.monitoring.trackers")
