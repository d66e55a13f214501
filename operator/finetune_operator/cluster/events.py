"""Posts a job's Events, and reads the warnings that only Events carry."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

from finetune_api import API_VERSION, KIND
from finetune_operator.cluster.api import EVENTS, UNAVAILABLE, Api
from finetune_operator.decisions.observed import Observed, after
from finetune_operator.decisions.obstacles import is_creating
from finetune_operator.decisions.story import Event
from finetune_operator.decisions.supervise import expected_pods
from finetune_operator.records import JobRecord, Notice
from finetune_operator.untrusted import one_line

_COMPONENT = "finetune-operator"
_TELLING = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_FIRST_LOOK_SECONDS, _LONGEST_GAP_SECONDS = 5, 120

logger = logging.getLogger(__name__)


async def post_event(api: Api, job: JobRecord, event: Event) -> None:
    message, now = one_line(event.message)[:1024], datetime.now(UTC).isoformat(timespec="seconds")
    about = {"namespace": job.namespace, "job": job.name, "reason": event.reason}
    logger.log(logging.WARNING if event.warning else logging.INFO, "%s", message, extra=about)
    subject = {"apiVersion": API_VERSION, "kind": KIND, "namespace": job.namespace, "name": job.name, "uid": job.uid}
    body = {
        # Named by time, as client-go does, so that Events of the same second are listed in order.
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


@dataclass(frozen=True)
class Lookup:
    subject: str
    warning: Notice | None
    next_at: datetime


async def look_for_warning(api: Api, observed: Observed, last: Lookup | None) -> Lookup | None:
    """Asks ever less often, since the API server scans the namespace's Events for each answer."""
    attempt, subject = observed.job.status.attempt, _silent_subject(observed)
    if attempt is None or subject is None:
        return None
    if last is None or last.subject != subject:
        # After a restart of the operator the status may already name a warning, and must not lose it.
        if observed.job.status.reason is None:
            return Lookup(subject, None, after(observed.now, _FIRST_LOOK_SECONDS))
    elif observed.now < last.next_at:
        return last
    query = urlencode({"fieldSelector": f"involvedObject.uid={subject},type=Warning"})
    listed = await api.call("GET", f"{EVENTS.path(observed.job.namespace)}?{query}")
    telling = [event for event in listed["items"] if event.get("reason") in _TELLING]
    latest = max(telling, key=lambda event: event.get("lastTimestamp") or "", default=None)
    gap = min(max((observed.now - attempt.created_at).total_seconds() / 2, _FIRST_LOOK_SECONDS), _LONGEST_GAP_SECONDS)
    return Lookup(subject, Notice.read(latest), after(observed.now, gap))


def _silent_subject(observed: Observed) -> str | None:
    """The UID of a Job that lacks pods, or of a pod whose container is still being created."""
    status = observed.job.status
    attempt = status.attempt
    if attempt is None or attempt.ended_at or attempt.running_since:
        return None
    child, pods = observed.child_of(attempt), observed.pods_of(attempt)
    if child and not child.suspended and len(pods) < expected_pods(status):
        return child.uid
    return next((pod.uid for pod in pods if is_creating(pod)), None)
