"""TensorBoard, MLflow and Weights & Biases, through accelerate. A slow or dead tracker never holds up training."""

import logging
import os
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from accelerate import PartialState
from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker

from finetune_api.passwords import without_passwords
from finetune_api.progress import for_display
from finetune_api.spec.output import TrackerName
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import write_durably
from finetune_trainer.output.record import RunRecord

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0
CLOSE_SECONDS = 15.0
_MAX_QUEUED_STEPS = 10_000
_PROJECT = "finetune"
_TENSORBOARD_FOLDER = "tensorboard"
_LACKS_STEPS = "is too slow or down, so it is missing steps that are in metrics.jsonl"
_SETTINGS_TO_CHECK = {
    "tensorboard": "the output",
    "mlflow": "MLFLOW_TRACKING_URI",
    "wandb": "WANDB_API_KEY and WANDB_BASE_URL",
}

_LoggedStep = tuple[int, dict[str, float]]


class Trackers:
    def __init__(self, attempt: OutputAttempt, record: RunRecord) -> None:
        self._output = attempt.output
        self._record = record
        self._scratch: Path | None = None
        self._started: dict[TrackerName, GeneralTracker] = {}
        names: list[TrackerName] = list(dict.fromkeys(record.spec["monitoring"]["trackers"]))
        if names and not is_local(self._output):
            self._scratch = Path(tempfile.mkdtemp(prefix="finetune-trackers-"))
        if names:
            PartialState()  # accelerate's trackers need this singleton, which adopts the existing process group.
        self._threads = [_TrackerThread(name, self._start) for name in names]

    def log(self, step: int, values: dict[str, float]) -> None:
        for thread in self._threads:
            thread.enqueue((step, for_display(values)))

    def problems(self) -> list[str]:
        """Returns sentences for the job's status. They never quote a library's error, which may contain a password."""
        problems = {thread.tracker: thread.outage or thread.data_gap for thread in self._threads}
        return [f"The {name} tracker {problem}." for name, problem in problems.items() if problem]

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.closing.set()
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                thread.data_gap = _LACKS_STEPS
                log.warning("the %s tracker %s", thread.tracker, _LACKS_STEPS)
        if self._scratch:
            self._upload(self._scratch)

    def _upload(self, scratch: Path) -> None:
        """Copies the trackers' files to an output on S3, since trackers can write only to local folders."""
        try:
            for file in scratch.rglob("*"):
                if file.is_file() and not file.is_symlink():
                    write_durably(self._output / file.relative_to(scratch).as_posix(), file.read_bytes())
        except Exception as error:  # botocore's errors are not OSErrors. Their text may quote the access key.
            log.warning("the trackers' files could not be copied to the output (%s)", type(error).__name__)
            for thread in self._threads:
                if (scratch / thread.tracker).exists():  # Each tracker that writes files has a folder of its name.
                    thread.data_gap = "lacks its files, which could not be copied to the output"
        shutil.rmtree(scratch, ignore_errors=True)  # A tracker that missed the deadline may still be writing.

    def _start(self, name: TrackerName) -> GeneralTracker:
        """Starts a tracker. On a retry after a failure it reuses the started run, because MLflow allows only one."""
        if name not in self._started:
            tracker = self._create(name)
            tracker.start()
            self._started[name] = tracker
        if name != "tensorboard":  # TensorBoard would show the settings as a second, empty run.
            spec = self._record.spec
            lora = {f"lora.{key}": value for key, value in spec.get("lora", {}).items()}
            self._started[name].store_init_configuration({"model": spec["model"]["uri"], **spec["training"], **lora})
        return self._started[name]

    def _create(self, name: TrackerName) -> GeneralTracker:
        record, folder = self._record, str(self._scratch or self._output.path)
        if name == "tensorboard":
            # purge_step hides the steps that an earlier attempt logged after its last checkpoint.
            resumed = record.starts[-1].from_step
            return TensorBoardTracker(_TENSORBOARD_FOLDER, folder, purge_step=resumed + 1 if resumed else 0)
        if name == "mlflow":
            return MLflowTracker(_PROJECT, run_name=record.name)
        # An offline run exists only as files, which by default would be deleted with the pod.
        keep_in_output = os.environ.get("WANDB_MODE") == "offline" and "WANDB_DIR" not in os.environ
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        return WandBTracker(project, name=record.name, group=record.name, dir=folder if keep_in_output else None)


class _TrackerThread(threading.Thread):
    """Sends steps to one tracker. While the tracker is down, steps are queued up to a limit and then dropped."""

    def __init__(self, name: TrackerName, start: Callable[[TrackerName], GeneralTracker]) -> None:
        super().__init__(name=f"tracker-{name}", daemon=True)
        self.tracker = name
        self._start_tracker = start
        self._entries: queue.Queue[_LoggedStep] = queue.Queue(_MAX_QUEUED_STEPS)
        self._client: GeneralTracker | None = None
        self._undelivered: _LoggedStep | None = None
        self.outage: str | None = None
        """The reason why the tracker currently accepts no steps."""
        self.data_gap: str | None = None
        """The reason why the tracker has permanently lost data."""
        self.closing = threading.Event()
        self.start()

    def enqueue(self, entry: _LoggedStep) -> None:
        if self._entries.full():
            self.data_gap = _LACKS_STEPS
        else:
            self._entries.put(entry)

    def run(self) -> None:
        while True:
            try:
                self._deliver()
                return
            except ImportError as error:
                self.outage = f"is off, because {error.name or 'its library':.100} cannot be imported"
                log.warning("the %s tracker %s: %s", self.tracker, self.outage, error)
                return
            except Exception as error:  # Each tracker's library has exceptions of its own.
                self.outage = f"is down ({type(error).__name__:.60}); check {_SETTINGS_TO_CHECK[self.tracker]}"
                cause = without_passwords(str(error))  # Redact before truncating, which could cut a URL in two.
                log.warning("the %s tracker %s. Training continues. %.300s", self.tracker, self.outage, cause)
                if self.closing.wait(RETRY_SECONDS):
                    return

    def _deliver(self) -> None:
        if self._client is None:
            self._client = self._start_tracker(self.tracker)
        while self._undelivered or not (self.closing.is_set() and self._entries.empty()):
            if self._undelivered is None:
                try:
                    self._undelivered = self._entries.get(timeout=0.2)
                except queue.Empty:
                    continue
            step, values = self._undelivered
            self._client.log(values, step=step)
            self._undelivered = self.outage = None
        self._client.finish()
        self.outage = None
