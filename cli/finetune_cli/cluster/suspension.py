"""`finetune suspend` and `finetune resume`."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.client import ClusterClient, has_ended
from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import print_change


@connected
def suspend(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Save a checkpoint and free the job's GPUs."""
    _set_suspended(connection.open(), name, output, suspended=True)


@connected
def resume(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Resume from the last checkpoint. The job is planned again, so it may get other GPUs."""
    _set_suspended(connection.open(), name, output, suspended=False)


def _set_suspended(cluster: ClusterClient, name: str, output: Format, *, suspended: bool) -> None:
    job = cluster.get_job(name)
    if has_ended(job):
        phase = job["status"]["phase"].lower()
        message = f"{name} has {phase}, which is final; `submit --replace` resumes from its output"
        raise JobError(Reason.INVALID_SPEC, message)
    if job["spec"].get("suspend", False) == suspended:
        print_change(job, "unchanged", output)
        return
    job = cluster.patch_job(name, {"spec": {"suspend": suspended}}, "application/merge-patch+json")
    print_change(job, "suspended" if suspended else "resumed", output)
