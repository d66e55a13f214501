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
from finetune_trainer.output.attempts import Attempt
from finetune_trainer.output.files import write_durably
from finetune_trainer.output.record import RunRecord
from finetune_trainer.storage.locations import is_local

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0
CLOSE_SECONDS = 15.0
_BACKLOG = 10_000
_PROJECT = "finetune"
_TENSORBOARD_FOLDER = "tensorboard"

Entry = tuple[int, dict[str, float]]


class Trackers:
    def __init__(self, attempt: Attempt, record: RunRecord) -> None:
        self._output = attempt.output
        self._record = record
        self._scratch: Path | None = None
        names: list[TrackerName] = list(dict.fromkeys(record.spec["monitoring"]["trackers"]))
        if "tensorboard" in names and not is_local(self._output):
            self._scratch = Path(tempfile.mkdtemp(prefix="finetune-tensorboard-"))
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
        if self._scratch:
            for events in self._scratch.glob(f"{_TENSORBOARD_FOLDER}/*"):
                write_durably(self._output / _TENSORBOARD_FOLDER / events.name, events.read_bytes())
            shutil.rmtree(self._scratch)

    def _start(self, name: TrackerName) -> GeneralTracker:
        record = self._record
        if name == "tensorboard":
            # purge_step hides the steps that an earlier attempt logged after its last checkpoint.
            resumed = record.starts[-1].from_step
            folder = str(self._scratch or self._output.path)
            tracker = TensorBoardTracker(_TENSORBOARD_FOLDER, folder, purge_step=resumed + 1 if resumed else 0)
        elif name == "mlflow":
            tracker = MLflowTracker(_PROJECT, run_name=record.name)
        else:
            tracker = WandBTracker(os.environ.get("WANDB_PROJECT", _PROJECT), name=record.name, group=record.name)
        tracker.start()
        if name != "tensorboard":  # There it would appear as a second, empty run.
            lora = {f"lora.{key}": value for key, value in record.spec.get("lora", {}).items()}
            tracker.store_init_configuration({"model": record.spec["model"]["uri"], **record.spec["training"], **lora})
        return tracker


class _Feed(threading.Thread):
    """Delivers to one tracker. While that is down, entries wait in a bounded backlog."""

    def __init__(self, name: TrackerName, start: Callable[[TrackerName], GeneralTracker]) -> None:
        super().__init__(name=f"tracker-{name}", daemon=True)
        self._tracker_name = name
        self._start_tracker = start
        self._entries: queue.Queue[Entry] = queue.Queue(_BACKLOG)
        self._tracker: GeneralTracker | None = None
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
                log.warning("the %s tracker is off: install %s in the trainer image", self._tracker_name, error.name)
            except Exception as error:  # Each tracker's library has exceptions of its own.
                log.warning("the %s tracker is down, and training goes on: %s", self._tracker_name, str(error)[:300])
                if not self.ending.wait(RETRY_SECONDS):
                    continue
            return

    def _deliver(self) -> None:
        if self._tracker is None:
            self._tracker = self._start_tracker(self._tracker_name)
        while self._undelivered or not (self.ending.is_set() and self._entries.empty()):
            try:
                step, values = self._undelivered = self._undelivered or self._entries.get(timeout=0.2)
            except queue.Empty:
                continue
            self._tracker.log(values, step=step)
            self._undelivered = None
        self._tracker.finish()
