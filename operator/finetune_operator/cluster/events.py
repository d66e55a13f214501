"""Posts and logs a job's Events."""

import logging
import time
from datetime import UTC, datetime

from finetune_api import API_VERSION, KIND
from finetune_operator.cluster.api import EVENTS, UNAVAILABLE, Api
from finetune_operator.decisions.events import Event
from finetune_operator.inputs.pod_reports import one_line
from finetune_operator.inputs.records import JobRecord

_COMPONENT = "finetune-operator"

logger = logging.getLogger(__name__)


async def post_event(api: Api, job: JobRecord, event: Event) -> None:
    message = one_line(event.message)[:1024]
    now = datetime.now(UTC).isoformat(timespec="seconds")
    about = job.log_fields | {"reason": event.reason}
    logger.log(logging.WARNING if event.warning else logging.INFO, "%s", message, extra=about)
    subject = {"apiVersion": API_VERSION, "kind": KIND, "namespace": job.namespace, "name": job.name, "uid": job.uid}
    body = {
        # The name includes the time, as in client-go, so that Events of the same second are listed in order.
        "metadata": {"namespace": job.namespace, "name": f"{job.name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": subject,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": message,
        "source": {"component": _COMPONENT},
        "reportingComponent": _COMPONENT,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await api.create(EVENTS, body)
    except UNAVAILABLE as error:
        logger.warning("Cannot post the Event: %r", error, extra=about)
