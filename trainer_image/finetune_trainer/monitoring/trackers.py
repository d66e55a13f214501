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

from finetune_api.spec.output import TrackerName
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import write_durably
from finetune_trainer.output.record import RunRecord

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0
CLOSE_SECONDS = 15.0
_BACKLOG = 10_000
_PROJECT = "finetune"
_TENSORBOARD_FOLDER = "tensorboard"
_HOW_TO_INSTALL = "For pods, build trainer_image/Dockerfile.trackers; for `finetune run`, add the trackers extra"
_SET_UP = {"tensorboard": "the output", "mlflow": "MLFLOW_TRACKING_URI", "wandb": "WANDB_API_KEY and WANDB_BASE_URL"}

Entry = tuple[int, dict[str, float]]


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
            PartialState()  # The trackers need it. It adopts the process group that exists.
        self._feeds = [_Feed(name, self._start) for name in names]

    def log(self, step: int, values: dict[str, float]) -> None:
        for feed in self._feeds:
            feed.offer((step, values))

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.ending.set()
        for feed in self._feeds:
            feed.join(max(0.0, deadline - time.monotonic()))
            if feed.is_alive():
                log.warning("the %s tracker is too slow or down, and lacks steps that metrics.jsonl has", feed.tracker)
        if self._scratch:
            for file in self._scratch.rglob("*"):
                if file.is_file() and not file.is_symlink():
                    write_durably(self._output / file.relative_to(self._scratch).as_posix(), file.read_bytes())
            shutil.rmtree(self._scratch, ignore_errors=True)  # A tracker that is late may still be writing.

    def _start(self, name: TrackerName) -> GeneralTracker:
        """Called again after a failure. A run that has begun is kept, since MLflow refuses a second beside it."""
        if name not in self._started:
            tracker = self._create(name)
            tracker.start()
            self._started[name] = tracker
        if name != "tensorboard":  # There it would appear as a second, empty run.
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
        # An offline run exists only as files, which by default would go with the pod.
        kept = os.environ.get("WANDB_MODE") == "offline" and "WANDB_DIR" not in os.environ
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        return WandBTracker(project, name=record.name, group=record.name, dir=folder if kept else None)


class _Feed(threading.Thread):
    """Delivers to one tracker. While that is down, entries wait in a bounded backlog."""

    def __init__(self, name: TrackerName, start: Callable[[TrackerName], GeneralTracker]) -> None:
        super().__init__(name=f"tracker-{name}", daemon=True)
        self.tracker = name
        self._start_tracker = start
        self._entries: queue.Queue[Entry] = queue.Queue(_BACKLOG)
        self._client: GeneralTracker | None = None
        self._undelivered: Entry | None = None
        self.ending = threading.Event()
        self.start()

    def offer(self, entry: Entry) -> None:
        if not self._entries.full():
            self._entries.put(entry)

    def run(self) -> None:
        while True:
            try:
                self._deliver()
            except ImportError as error:
                log.warning("the %s tracker is off: install %s. %s", self.tracker, error.name, _HOW_TO_INSTALL)
            except Exception as error:  # Each tracker's library has exceptions of its own.
                message = "the %s tracker is down, and training goes on; check %s. %s"
                log.warning(message, self.tracker, _SET_UP[self.tracker], str(error).strip()[:300])
                if not self.ending.wait(RETRY_SECONDS):
                    continue
            return

    def _deliver(self) -> None:
        if self._client is None:
            self._client = self._start_tracker(self.tracker)
        while self._undelivered or not (self.ending.is_set() and self._entries.empty()):
            try:
                step, values = self._undelivered = self._undelivered or self._entries.get(timeout=0.2)
            except queue.Empty:
                continue
            self._client.log(values, step=step)
            self._undelivered = None
        self._client.finish()
