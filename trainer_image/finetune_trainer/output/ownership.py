"""Who may write to an output. A live owner keeps others out; a dead one does not."""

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

import psutil
from pydantic import ValidationError
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.output.attempts import OutputAttempt, superseded
from finetune_trainer.output.files import make_folder, read_if_present, remove_folder

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 120.0
_ANY_LOCAL_RUN = "local"

AttemptState = Literal["running", "stopping", "ended"]
Stored = TypeVar("Stored", bound=ApiModel)


class OutputClaim(ApiModel):
    format_version: Literal[1] = 1
    token: str
    name: str
    owner: str
    attempt: int
    machine: str
    pid: int
    process_started: float

    def process_lives(self) -> bool | None:
        """None when the process is on another machine or in another container."""
        if self.machine != _this_machine():
            return None
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.process_started) < 2
        except psutil.NoSuchProcess:
            return False


class Heartbeat(ApiModel):
    state: AttemptState
    unix_time: float


def read_claim(attempt: OutputAttempt) -> OutputClaim | None:
    return _read(attempt.claim_path, OutputClaim)


def await_turn(output: UPath, assignment: Assignment) -> OutputAttempt | None:
    """Return the latest attempt once this one may replace it. Refuses while another job is running there."""
    latest = OutputAttempt.latest(output)
    if latest is None:
        return None
    claim = read_claim(latest)
    if claim is None or claim.owner != assignment.owner or claim.owner == _ANY_LOCAL_RUN:
        _await_departure(latest, claim)
    return latest


def claim_output(output: UPath, assignment: Assignment) -> OutputAttempt:
    claim = OutputClaim(
        token=uuid.uuid4().hex,
        name=assignment.name,
        owner=assignment.owner,
        attempt=assignment.attempt,
        machine=_this_machine(),
        pid=os.getpid(),
        process_started=psutil.Process().create_time(),
    )
    while True:
        latest = await_turn(output, assignment)
        earlier = read_claim(latest) if latest else None
        if earlier and earlier.owner == claim.owner and earlier.attempt > claim.attempt:
            raise superseded()
        attempt = OutputAttempt(output, latest.number + 1 if latest else 1)
        make_folder(attempt.claim_path.parent)
        try:
            output.fs.pipe_file(attempt.claim_path.path, claim.model_dump_json().encode(), mode="create")
        except OSError:  # S3 servers have several errors for a name that is taken.
            if not attempt.claim_path.exists():
                raise
            if read_claim(attempt) != claim:  # Equal if the request was retried after it had worked.
                continue
        attempt.fence_predecessors()
        return attempt


@contextmanager
def holding(
    attempt: OutputAttempt, is_stopping: Callable[[], bool], on_superseded: Callable[[], None]
) -> Iterator[None]:
    """Show that the attempt is alive for as long as the block runs, and release the output after it."""
    ended = threading.Event()

    def beat(state: AttemptState) -> None:
        try:
            attempt.heartbeat_path.write_text(Heartbeat(state=state, unix_time=time.time()).model_dump_json())
            if state == "ended":
                remove_folder(attempt.staging)
            elif not attempt.is_current():
                on_superseded()
        except Exception as error:  # Storage that stays away fails the next checkpoint, with a proper reason.
            log.warning("could not write the heartbeat: %s", error)

    def keep_beating() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            beat("stopping" if is_stopping() else "running")

    beat("stopping" if is_stopping() else "running")
    thread = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(LEASE_SECONDS)
        beat("ended")


def _await_departure(attempt: OutputAttempt, claim: OutputClaim | None) -> None:
    previous, changes, changed_at = _read(attempt.heartbeat_path, Heartbeat), 0, time.monotonic()
    while True:
        lives = claim.process_lives() if claim else None
        beat = _read(attempt.heartbeat_path, Heartbeat) or previous
        if lives is False or (beat and beat.state == "ended"):
            return
        if beat != previous:
            previous, changes, changed_at = beat, changes + 1, time.monotonic()
        # Two beats, so that a job deleted a moment ago has had the time to say that it is stopping.
        if (lives or changes >= 2) and not (beat and beat.state == "stopping"):
            who = f"the job {claim.name!r}" if claim else "another job"
            message = f"{who} is still training into this output; stop it, or choose another output"
            raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
        long_silent = beat is not None and changes == 0 and time.time() - beat.unix_time > _CLOCK_SKEW_SECONDS
        if not lives and (long_silent or time.monotonic() - changed_at > LEASE_SECONDS):
            return
        time.sleep(HEARTBEAT_SECONDS / 10)


def _read(path: UPath, model: type[Stored]) -> Stored | None:
    try:
        return model.model_validate_json(read_if_present(path) or b"")
    except ValidationError:  # Absent, being written, or torn by a kill: the heartbeat decides.
        return None


def _this_machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if boot.exists() and namespace.exists():
        return f"{socket.gethostname()} {boot.read_text().strip()} {namespace.readlink()}"
    return socket.gethostname()
