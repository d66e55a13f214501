"""`finetune suspend` and `finetune resume`."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.api import Api, has_ended
from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import print_change


@connected
def suspend(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Save a checkpoint and free the job's GPUs."""
    _set_suspended(connection.open(), name, output, suspended=True)


@connected
def resume(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Go on from the last checkpoint, on whatever GPUs suit now."""
    _set_suspended(connection.open(), name, output, suspended=False)


def _set_suspended(api: Api, name: str, output: Format, *, suspended: bool) -> None:
    job = api.get(api.job_path(name))
    if has_ended(job):
        phase = job["status"]["phase"].lower()
        message = f"{name} has {phase}, which is final; `submit --replace` goes on from what its output holds"
        raise JobError(Reason.INVALID_SPEC, message)
    if job["spec"].get("suspend", False) == suspended:
        print_change(job, "unchanged", output)
        return
    job = api.send("PATCH", api.job_path(name), {"spec": {"suspend": suspended}}, "application/merge-patch+json")
    print_change(job, "suspended" if suspended else "resumed", output)
