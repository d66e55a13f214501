"""`finetune suspend` and `finetune resume`."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.api import Api
from finetune_cli.cluster.options import Context, JobName, Kubeconfig, Namespace
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import print_change


def suspend(
    name: JobName,
    output: OutputFormat = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save a checkpoint and free the job's GPUs."""
    _set_suspended(Api(kubeconfig, context, namespace), name, output, suspended=True)


def resume(
    name: JobName,
    output: OutputFormat = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Go on from the last checkpoint, on whatever GPUs suit now."""
    _set_suspended(Api(kubeconfig, context, namespace), name, output, suspended=False)


def _set_suspended(api: Api, name: str, output: Format, *, suspended: bool) -> None:
    job = api.get(api.job_path(name))
    phase = job.get("status", {}).get("phase")
    if phase in ("Succeeded", "Failed"):
        message = f"{name} has {phase.lower()}, which is final; a new job with the same output resumes from there"
        raise JobError(Reason.INVALID_SPEC, message)
    if job["spec"].get("suspend", False) == suspended:
        print_change(job, "unchanged", output)
        return
    job = api.send("PATCH", api.job_path(name), {"spec": {"suspend": suspended}}, "application/merge-patch+json")
    print_change(job, "suspended" if suspended else "resumed", output)
