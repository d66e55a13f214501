"""A lease on the output folder. Its holder sends heartbeats, and another job may take over once they stop."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.output.attempts import OutputAttempt, superseded
from finetune_trainer.output.checkpoints.catalog import list_checkpoints
from finetune_trainer.output.files import make_folder, read_if_present, remove_folder
from finetune_trainer.output.foreign_files import back_up_foreign_files, refuse_links_out

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 120.0
_ANY_LOCAL_RUN = "local"

AttemptState = Literal["running", "stopping", "ended"]
ModelT = TypeVar("ModelT", bound=ApiModel)


class LeaseHolder(ApiModel):
    format_version: Literal[1] = 1
    token: str
    name: str
    owner: str
    attempt: int
    machine: str
    pid: int
    process_started: float

    def is_process_alive(self) -> bool | None:
        """Returns None if the process is on another machine or in another container."""
        if self.machine != _this_machine():
            return None
        import psutil  # `finetune rm` needs this module without the trainer extra.

        try:
            process = psutil.Process(self.pid)
            same_process = abs(process.create_time() - self.process_started) < 2  # Process ids are reused.
            return same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class OutputHeartbeat(ApiModel):
    state: AttemptState
    unix_time: float


def read_holder(attempt: OutputAttempt) -> LeaseHolder | None:
    return _read(attempt.holder_path, LeaseHolder)


def wait_for_output(output: UPath, assignment: Assignment) -> OutputAttempt | None:
    """Return the latest attempt once this one may replace it. Refuses while another job is running there."""
    latest = OutputAttempt.latest(output)
    if latest is None:
        return None
    holder = read_holder(latest)
    # A job replaces its own earlier attempt at once. Local runs all share one owner, so they never count as one job.
    same_job = holder is not None and holder.owner == assignment.owner and holder.owner != _ANY_LOCAL_RUN
    if not same_job and not _is_released(latest, holder):
        message = f"{_described(holder)} is still training into this output; stop it, or choose another output"
        raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    return latest


def running_job(output: UPath) -> str | None:
    """Describes the job that holds the output, if any. It may wait for a heartbeat, or for a job that is stopping."""
    latest = OutputAttempt.latest(output)
    if latest is None:
        return None
    holder = read_holder(latest)
    return None if _is_released(latest, holder) else _described(holder)


def acquire_output(output: UPath, assignment: Assignment) -> OutputAttempt:
    """Takes the next attempt number by creating its holder file, which only one of several racing jobs can do."""
    import psutil

    refuse_links_out(output)
    holder = LeaseHolder(
        token=uuid.uuid4().hex,
        name=assignment.name,
        owner=assignment.owner,
        attempt=assignment.attempt,
        machine=_this_machine(),
        pid=os.getpid(),
        process_started=psutil.Process().create_time(),
    )
    while True:
        latest = wait_for_output(output, assignment)
        earlier = read_holder(latest) if latest else None
        if earlier and earlier.owner == holder.owner and earlier.attempt > holder.attempt:
            raise superseded()
        attempt = OutputAttempt(output, max(latest.number if latest else 0, _highest_stored_attempt(output)) + 1)
        make_folder(attempt.holder_path.parent)
        try:
            output.fs.pipe_file(attempt.holder_path.path, holder.model_dump_json().encode(), mode="create")
        except OSError:  # S3 servers have several errors for a name that is taken.
            if not attempt.holder_path.exists():
                raise
            if read_holder(attempt) != holder:  # The file is our own if a successful request was retried.
                continue
        attempt.fence_predecessors()
        back_up_foreign_files(attempt, writes_samples=bool(assignment.spec.training.answers_per_prompt))
        return attempt


def _highest_stored_attempt(output: UPath) -> int:
    """Returns the highest attempt number among the checkpoints, since a copied output may have lost .attempts."""
    return max((checkpoint.attempt for checkpoint in list_checkpoints(output)), default=0)


@contextmanager
def heartbeating(
    attempt: OutputAttempt, is_stopping: Callable[[], bool], on_superseded: Callable[[], None]
) -> Iterator[None]:
    """Sends the attempt's heartbeats while the block runs, and releases the output after it."""
    ended = threading.Event()

    def send(state: AttemptState) -> None:
        try:
            attempt.heartbeat_path.write_text(OutputHeartbeat(state=state, unix_time=time.time()).model_dump_json())
            if state == "ended":
                remove_folder(attempt.staging)
            elif not attempt.is_current():
                on_superseded()
        except Exception as error:  # If storage stays down, the next checkpoint fails the job with a proper reason.
            log.warning("could not write the heartbeat: %s", error)

    def send_until_ended() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            send("stopping" if is_stopping() else "running")

    send("stopping" if is_stopping() else "running")
    thread = threading.Thread(target=send_until_ended, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(LEASE_SECONDS)
        send("ended")


def _described(holder: LeaseHolder | None) -> str:
    return f"the job {holder.name!r}" if holder else "another job"


def _is_released(attempt: OutputAttempt, holder: LeaseHolder | None) -> bool:
    """Tells whether the attempt has ended or is dead. If it is stopping, this waits for it."""
    previous = _read(attempt.heartbeat_path, OutputHeartbeat)
    new_heartbeats = 0
    changed_at = time.monotonic()
    while True:
        heartbeat = _read(attempt.heartbeat_path, OutputHeartbeat) or previous
        state = heartbeat.state if heartbeat else None
        alive = holder.is_process_alive() if holder and state != "ended" else None
        if alive is False or state == "ended":
            return True
        if heartbeat != previous:
            previous = heartbeat
            new_heartbeats += 1
            changed_at = time.monotonic()
        # Waiting for two heartbeats gives a job that was just deleted the time to say that it is stopping.
        if (alive or new_heartbeats >= 2) and state != "stopping":
            return False
        lease_expired = time.monotonic() - changed_at > LEASE_SECONDS
        # A heartbeat that is older than any clock skew could explain needs no wait for the lease.
        long_dead = heartbeat and new_heartbeats == 0 and time.time() - heartbeat.unix_time > _CLOCK_SKEW_SECONDS
        if not alive and (lease_expired or long_dead):
            return True
        time.sleep(HEARTBEAT_SECONDS / 10)


def _read(path: UPath, model: type[ModelT]) -> ModelT | None:
    try:
        return model.model_validate_json(read_if_present(path) or b"")
    except ValidationError:  # The file is absent, still being written, or was cut short by a kill.
        return None


def _this_machine() -> str:
    """Identifies this machine's PID namespace, inside which a process id can be checked."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if boot.exists() and namespace.exists():
        return f"{socket.gethostname()} {boot.read_text().strip()} {namespace.readlink()}"
    return socket.gethostname()
