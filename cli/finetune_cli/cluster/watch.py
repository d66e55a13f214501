"""`finetune watch`: follows a job until it ends."""

import sys
import time
from typing import TYPE_CHECKING

from finetune_api.errors import JobError
from finetune_api.reasons import BAD_INPUT, Reason
from finetune_cli.cluster.client import POLL_SECONDS, ClusterClient, ClusterError, Object, has_ended
from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import RunFailed, emit, print_fields

if TYPE_CHECKING:
    from finetune_cli.cluster.display import Display


@connected
def watch(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Show progress, loss and Events until the job ends. The exit code is that of the job's result.

    Ctrl-C stops watching and leaves the job running.
    """
    cluster = connection.open()
    follow(cluster, cluster.get_job(name), output)


def follow(cluster: ClusterClient, job: Object, output: Format) -> None:
    from finetune_cli.cluster.display import Display

    with Display(sys.stdout if output == Format.TEXT else sys.stderr) as display:
        job = _until_final(cluster, job, display)
    status = job["status"]
    if output != Format.TEXT:
        emit(job, output)
    elif status["phase"] == "Succeeded":
        print_fields({"Model": status.get("modelUri")})
    if status["phase"] == "Failed":
        raise _failure(status)


def _failure(status: Object) -> Exception:
    reason, message, field = status.get("reason"), status.get("message", ""), status.get("field")
    if reason not in list(Reason):  # A newer operator may know more reasons than this program.
        return RunFailed(": ".join(filter(None, (reason, field, message))))
    error = JobError(Reason(reason), message, field)
    return error if error.reason in BAD_INPUT else RunFailed(error)


def _until_final(cluster: ClusterClient, job: Object, display: "Display") -> Object:
    name, uid = job["metadata"]["name"], job["metadata"]["uid"]
    events = _EventFeed(cluster, uid)
    reachable = True
    while True:
        try:
            job = cluster.get_job(name)
            if job["metadata"]["uid"] != uid:
                raise ClusterError("replaced", 404)
            if not reachable:
                display.note("the API server answers again")
            events.show_new(display)
            reachable = True
        except ClusterError as error:
            if error.status == 404:
                raise RunFailed(JobError(Reason.DISRUPTED, f"{name} was deleted; its output is kept")) from error
            if not error.transient:
                raise
            if reachable:
                display.note(f"{error}; trying again", warning=True)
            reachable = False
        display.show(job)
        if has_ended(job):
            return job
        time.sleep(POLL_SECONDS)


class _EventFeed:
    """Shows each Event of a job once."""

    def __init__(self, cluster: ClusterClient, uid: str) -> None:
        self._cluster = cluster
        self._uid = uid
        self._seen: set[str] = set()
        self._allowed = True

    def show_new(self, display: "Display") -> None:
        if not self._allowed:
            return
        try:
            events = list(self._cluster.list_events(self._uid))
        except ClusterError as error:
            if error.status != 403:
                raise
            self._allowed = False
            display.note("you may not list Events, so none are shown", warning=True)
            return
        for event in sorted(events, key=lambda event: event.get("eventTime") or event["metadata"]["creationTimestamp"]):
            if event["metadata"]["uid"] not in self._seen:
                self._seen.add(event["metadata"]["uid"])
                text = f"Event {event.get('reason')}: {event.get('message')}"
                display.note(text, warning=event.get("type") == "Warning")
