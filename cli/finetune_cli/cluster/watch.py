"""`finetune watch`: follows jobs until they end."""

import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import BAD_INPUT, Reason
from finetune_cli.cluster.options import Connection, JobNames, Selector, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import RunFailed, emit_objects, print_client_notes, print_fields, print_table
from finetune_cli.results import result_fields

if TYPE_CHECKING:
    from finetune_cli.cluster.display import Display
    from finetune_client import Job
    from finetune_client.cluster import ClusterClient


@connected
def watch(
    connection: Connection, names: JobNames = None, selector: Selector = None, output: OutputFormat = Format.TEXT
) -> None:
    """Show progress, loss and Events until the jobs end. The exit code shows whether they succeeded.

    Ctrl-C stops watching and leaves the jobs running.
    """
    from finetune_client.addresses import selected_jobs

    if bool(names) == bool(selector):
        raise typer.BadParameter("either name a job, or pass --selector")
    client = connection.open()
    jobs = selected_jobs(client.cluster, selector) if selector else [client.get(name) for name in names or ()]
    follow(client.cluster, jobs, output, as_list=bool(selector) or len(jobs) > 1)


def follow(cluster: "ClusterClient", jobs: Sequence["Job"], output: Format, *, as_list: bool) -> None:
    jobs = _until_final(cluster, jobs, output)
    if output != Format.TEXT:
        emit_objects([job.body for job in jobs], output, as_list=as_list)
    elif as_list:
        print_table([(job.name, job.phase, job.status.message) for job in jobs])
    elif jobs[0].phase == "Succeeded":
        status = jobs[0].status
        print_fields(result_fields(jobs[0].spec, status.progress, status.facts, status.published or ()))
    if failed := [job for job in jobs if job.failure]:
        raise _failure(failed[0], named=as_list)


def follow_to_success(cluster: "ClusterClient", job: "Job", output: Format) -> "Job":
    """Shows the job's progress, and returns the job once it has succeeded."""
    (job,) = _until_final(cluster, [job], output)
    if job.phase == "Failed":
        raise _failure(job, named=False)
    return job


def _failure(job: "Job", *, named: bool) -> Exception:
    cause = job.failure
    assert cause, "only a job that has a failure ends the command"
    reason, field = cause.reason, cause.field
    message = f"{job.name}: {cause.message}" if named else cause.message
    if not isinstance(reason, Reason):  # A newer operator may know more reasons than this program.
        return RunFailed(": ".join(filter(None, (reason, field, message))))
    error = JobError(reason, message, field)
    return error if error.reason in BAD_INPUT else RunFailed(error)


def _until_final(cluster: "ClusterClient", jobs: Sequence["Job"], output: Format) -> Sequence["Job"]:
    from finetune_cli.cluster.display import Display
    from finetune_client import JobFailed, following

    events = _EventFeed(cluster, jobs)
    display = Display(sys.stdout if output == Format.TEXT else sys.stderr, with_names=len(jobs) > 1)
    latest = jobs

    def note(record: logging.LogRecord) -> None:
        display.note(record.getMessage(), warning=record.levelno >= logging.WARNING)

    with display, print_client_notes(note):
        try:
            for latest in following.follow(cluster, jobs):
                events.show_new(display)
                display.show(*(job.body for job in latest))
        except JobFailed as deleted:
            raise RunFailed(JobError(Reason.DISRUPTED, deleted.message)) from deleted
    return latest


class _EventFeed:
    """Shows each Event of the jobs once."""

    def __init__(self, cluster: "ClusterClient", jobs: Sequence["Job"]) -> None:
        self._cluster = cluster
        self._prefixes = {job.uid: f"{job.name}  " if len(jobs) > 1 else "" for job in jobs}
        self._seen: set[str] = set()
        self._allowed = True

    def show_new(self, display: "Display") -> None:
        if not self._allowed:
            return
        try:
            events = self._cluster.list_events(self._prefixes)
        except ClusterError as error:
            if error.transient:
                return  # The next poll shows them, and an outage is reported for the jobs themselves.
            if error.status != 403:
                raise
            self._allowed = False
            display.note("you may not list Events, so none are shown", warning=True)
            return
        for event in sorted(events, key=lambda event: event.get("eventTime") or event["metadata"]["creationTimestamp"]):
            if event["metadata"]["uid"] not in self._seen:
                self._seen.add(event["metadata"]["uid"])
                prefix = self._prefixes[event["involvedObject"]["uid"]]
                text = f"{prefix}Event {event.get('reason')}: {event.get('message')}"
                display.note(text, warning=event.get("type") == "Warning")
