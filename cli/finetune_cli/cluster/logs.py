"""`finetune logs`: the log of rank 0, or of the rank that failed."""

import sys
import time
from typing import Annotated

import typer

from finetune_api import labels
from finetune_cli.cluster.api import POLL_SECONDS, Api, ClusterError, Object, has_ended
from finetune_cli.cluster.log_lines import print_log
from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.output import print_note


@connected
def logs(
    connection: Connection,
    name: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on from pod to pod until the job ends or is suspended.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Show the pod of this rank.")] = None,
    tail: Annotated[int, typer.Option(help="Show only this many recent lines; -1 shows all.")] = -1,
) -> None:
    """Print the job's log. It is that of rank 0, of the rank that failed, or of preparation."""
    api = connection.open()
    shown: set[str] = set()
    told = None
    while True:
        job = api.get(api.job_path(name))
        pod = _choose_pod(api, job, rank)
        if pod and pod not in shown:
            _print_pod(api, pod, follow=follow, tail=-1 if shown else tail)
            shown.add(pod)
            if follow:
                continue
        if not follow or has_ended(job) or _is_suspended(job):
            break
        if not shown and (state := _state(job)) != told:
            print_note(f"Waiting for a pod. The job is {state}")
            told = state
        time.sleep(POLL_SECONDS)
    if not shown:
        of_rank = "" if rank is None else f" of rank {rank}"
        raise ClusterError(f"{name} has no pod{of_rank} to read from. It is {_state(job)}", 404)


def _is_suspended(job: Object) -> bool:
    """The spec counts too: just after `resume`, the status still says Suspended."""
    return bool(job["spec"].get("suspend")) and job.get("status", {}).get("phase") == "Suspended"


def _state(job: Object) -> str:
    status = job.get("status", {})
    return f"{status.get('phase', 'Pending')}: {status.get('message') or 'not seen by the operator yet'}"


def _print_pod(api: Api, pod: str, *, follow: bool, tail: int) -> None:
    query = {"container": labels.CONTAINER, "follow": str(follow).lower()}
    if tail >= 0:
        query["tailLines"] = str(tail)
    print_note(f"Log of pod {pod}")
    try:
        print_log(api.stream(api.core_path("pods", pod, "log"), **query), sys.stdout)
    except ClusterError as error:
        if not (follow and error.status == 404):
            raise
        print_note(f"The pod {pod} is gone")


def _choose_pod(api: Api, job: Object, rank: int | None) -> str | None:
    """Among the pods of the latest attempt that have a log."""
    status = job.get("status", {})
    if not (attempt := status.get("attempt")):
        return None
    wanted = {labels.JOB_UID: job["metadata"]["uid"], labels.STAGE: attempt["stage"], labels.ATTEMPT: attempt["number"]}
    pods = api.items(api.core_path("pods"), labelSelector=",".join(f"{key}={value}" for key, value in wanted.items()))
    by_index = {
        int(pod["metadata"].get("annotations", {}).get(labels.POD_INDEX, 0)): str(pod["metadata"]["name"])
        for pod in pods
        if _has_started(pod)
    }
    if rank is None:
        failed = attempt.get("cause", {}).get("pod")
        return str(failed) if failed in by_index.values() else by_index.get(0)
    return by_index.get(_index_of(rank, status.get("plan")))


def _has_started(pod: Object) -> bool:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return any(entry["name"] == labels.CONTAINER and "waiting" not in entry["state"] for entry in containers)


def _index_of(rank: int, plan: Object | None) -> int:
    if plan is None:
        return 0
    if rank >= (ranks := plan["nodes"] * plan["processesPerNode"]):
        raise typer.BadParameter(f"the last rank is {ranks - 1}", param_hint="--rank")
    return int(rank // plan["processesPerNode"])
