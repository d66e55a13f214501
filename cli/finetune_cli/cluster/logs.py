"""`finetune logs`: the log of rank 0, or of the rank that failed."""

import sys
from typing import Annotated

import typer

from finetune_api.labels import CONTAINER, POD_INDEX
from finetune_cli.cluster.api import Api, ClusterError, Object
from finetune_cli.cluster.options import Context, JobName, Kubeconfig, Namespace
from finetune_cli.output import printable

_JOB_NAME = "batch.kubernetes.io/job-name"


def logs(
    name: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the pod ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Show the pod of this rank.")] = None,
    tail: Annotated[int, typer.Option(help="Show only this many recent lines; -1 shows all.")] = -1,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the log of rank 0, or of the rank that failed, or of preparation."""
    api = Api(kubeconfig, context, namespace)
    status = api.get(api.job_path(name)).get("status", {})
    pod = _choose_pod(api, status, rank)
    query = {"container": CONTAINER, "follow": str(follow).lower()} | ({"tailLines": str(tail)} if tail >= 0 else {})
    try:
        if pod is None:
            raise ClusterError("no pod", 404)
        print(f"Log of pod {printable(pod)}", file=sys.stderr)
        for chunk in api.stream(api.core_path("pods", pod, "log"), **query):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    except ClusterError as error:
        if error.status != 404:
            raise
        state = f"{status.get('phase', 'Pending')}: {status.get('message') or 'not seen by the operator yet'}"
        raise ClusterError(f"{name} has no pod to read from. It is {state}", 404) from error


def _choose_pod(api: Api, status: Object, rank: int | None) -> str | None:
    attempt, failed_pod = status.get("attempt"), status.get("failure", {}).get("pod")
    if rank is None and failed_pod and status.get("phase") in ("Failed", "Restarting"):
        return str(failed_pod)
    if not attempt:
        return None
    if attempt["stage"] == "prepare":
        return str(attempt["name"])
    plan = status.get("plan", {})
    index = (rank or 0) // plan.get("processesPerNode", 1)
    if index >= plan.get("nodes", 1):
        raise typer.BadParameter(
            f"the last rank is {plan['nodes'] * plan['processesPerNode'] - 1}", param_hint="--rank"
        )
    pods = api.items(api.core_path("pods"), labelSelector=f"{_JOB_NAME}={attempt['name']},{POD_INDEX}={index}")
    return next((pod["metadata"]["name"] for pod in pods), None)
