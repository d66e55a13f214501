"""`finetune logs`: the log of rank 0, or of the rank that failed."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, TextIO

import typer

from finetune_api import labels
from finetune_api.printable import printable
from finetune_cli.cluster.client import POLL_SECONDS, ClusterClient, ClusterError, Object, has_ended
from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.output import print_note


@connected
def logs(
    connection: Connection,
    name: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Follow the log across restarts, until the job ends or is suspended.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Show the pod of this rank.")] = None,
    tail: Annotated[int, typer.Option(help="Show only this many recent lines; -1 shows all.")] = -1,
) -> None:
    """Print the log of rank 0's pod, of the pod that failed, or of the prepare pod."""
    cluster = connection.open()
    shown: set[str] = set()
    announced_state = None
    while True:
        job = cluster.get_job(name)
        pod = _choose_pod(cluster, job, rank)
        if pod and pod not in shown:
            _print_pod(cluster, pod, follow=follow, tail=-1 if shown else tail)
            shown.add(pod)
            if follow:
                continue
        if not follow or has_ended(job) or _is_suspended(job):
            break
        if not shown and (state := _state(job)) != announced_state:
            print_note(f"Waiting for a pod. The job is {state}")
            announced_state = state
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


def _print_pod(cluster: ClusterClient, pod: str, *, follow: bool, tail: int) -> None:
    print_note(f"Log of pod {pod}")
    try:
        print_log(cluster.pod_log(pod, follow=follow, tail=tail if tail >= 0 else None), sys.stdout)
    except ClusterError as error:
        if not (follow and error.status == 404):
            raise
        print_note(f"The pod {pod} is gone")


def _choose_pod(cluster: ClusterClient, job: Object, rank: int | None) -> str | None:
    """The pod whose log to show, among the pods of the latest attempt that have started."""
    status = job.get("status", {})
    if not (attempt := status.get("attempt")):
        return None
    wanted = {labels.JOB_UID: job["metadata"]["uid"], labels.STAGE: attempt["stage"], labels.ATTEMPT: attempt["number"]}
    selector = ",".join(f"{key}={value}" for key, value in wanted.items())
    pods = cluster.items(cluster.core.list_namespaced_pod, cluster.namespace, label_selector=selector)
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
    ranks = plan["nodes"] * plan["processesPerNode"]
    if rank >= ranks:
        raise typer.BadParameter(f"the last rank is {ranks - 1}", param_hint="--rank")
    return int(rank // plan["processesPerNode"])


def print_log(chunks: Iterable[bytes], stream: TextIO) -> None:
    """Pods log JSON lines. A terminal gets them as readable text, and a pipe gets them byte for byte."""
    if stream.isatty():
        for line in _lines(chunks):
            print(printable(_readable(line.decode(errors="replace"))), file=stream, flush=True)
        return
    for chunk in chunks:
        stream.buffer.write(chunk)
        stream.buffer.flush()


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    if rest:
        yield rest


def _readable(line: str) -> str:
    try:
        entry = json.loads(line)
        moment = datetime.fromisoformat(entry["timestamp"]).astimezone()
        rank = f"rank {entry['rank']}: " if entry.get("rank") else ""
        level = "" if entry["level"] == "INFO" else f"{entry['level']}: ".lower()
        traceback = f"\n{entry['exc_info']}" if "exc_info" in entry else ""
        return f"{moment:%H:%M:%S} {rank}{level}{entry['message']}{traceback}"
    except (ValueError, KeyError, TypeError):
        return line  # Libraries print plain text.
