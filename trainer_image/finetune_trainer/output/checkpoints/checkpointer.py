"""Saves checkpoints in the background, and resumes from the newest one that is intact."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from finetune_api.errors import JobError
from finetune_api.progress import CheckpointReport
from finetune_api.reasons import Reason
from finetune_api.spec.output import CheckpointSpec
from finetune_trainer.base.mesh import new_host_axis
from finetune_trainer.output.attempts import OutputAttempt, superseded
from finetune_trainer.output.checkpoints import catalog
from finetune_trainer.output.checkpoints.catalog import Checkpoint, CheckpointManifest
from finetune_trainer.output.checkpoints.recipe import RECIPE_NAME, ExportRecipe
from finetune_trainer.output.checkpoints.shards import StoredTensors, write_shards
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.files import matches_digest, write_durably
from finetune_trainer.output.metrics import METRICS_NAME, StepMetrics, parse_metrics

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank builds one and makes the same calls. The saves and `restore` are collective."""

    def __init__(
        self,
        attempt: OutputAttempt,
        spec: CheckpointSpec,
        state: TrainingState,
        scaler: torch.amp.GradScaler,
        on_commit: Callable[[CheckpointReport], None],
        recipe: ExportRecipe | None = None,
    ) -> None:
        """Only rank 0 has the `recipe`."""
        self._recipe = recipe
        self._attempt = attempt
        self._spec = spec
        self._state = state
        self._scaler = scaler
        self._on_commit = on_commit
        # The writer thread needs its own process group, because two threads' collectives on one would interleave.
        self._peers = new_host_axis()
        self._writer = ThreadPoolExecutor(1, "checkpoint", initializer=_select_device, initargs=(state.device,))
        self._writing: Future[object] | None = None
        self._reserved = False
        self._corrupt: set[Checkpoint] = set()
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._best_step: int | None = None

    def restore(self) -> list[StepMetrics]:
        """Load the newest intact checkpoint, and return the metrics of the steps that it holds."""
        output = self._attempt.output
        for checkpoint in self._peers.compute_on_rank_zero(lambda: catalog.list_checkpoints(output)):
            manifest = self._verified_manifest(checkpoint)
            if manifest is None:
                self._corrupt.add(checkpoint)
                continue
            self._load(checkpoint)
            self._resume_at(checkpoint, manifest)
            return parse_metrics((output / checkpoint.path / METRICS_NAME).read_bytes())
        return []

    def load_step(self, step: int) -> bool:
        """Loads an earlier step for the export. Returns False if that step has no intact checkpoint."""
        checkpoints = self._peers.compute_on_rank_zero(lambda: catalog.list_checkpoints(self._attempt.output))
        for checkpoint in checkpoints:
            if checkpoint.step == step and self._verified_manifest(checkpoint):
                self._load(checkpoint)
                return True
        return False

    def keep_as_best(self, step: int | None) -> None:
        """Protects `step` from pruning. It first waits for a running save, which must still keep the previous best."""
        if step != self._best_step:
            self.wait()
            self._best_step = step

    def is_due(self, step: int) -> bool:
        overdue = time.monotonic() - self._saved_at >= self._spec.every_minutes * 60
        return overdue or step % self._spec.every_steps == 0

    def reserve_memory(self, total_steps: int) -> None:
        """If a background save is likely to come, allocate its host buffers now, while training continues."""
        half_due = time.monotonic() - self._saved_at >= self._spec.every_minutes * 60 / 2
        if not self._reserved and (half_due or self._spec.every_steps < total_steps):
            self._reserved = True
            self._writing = self._writer.submit(self._state.allocate_host_buffers, self._state.tensors())

    def save_in_background(self, step: int, metrics: bytes) -> None:
        """Blocks for a copy to host memory, and for the previous save if that is still being written."""
        self.wait()
        self._saved_step = step
        self._saved_at = time.monotonic()
        self._writing = self._writer.submit(self._write, step, self._snapshot(), self._scaler.state_dict(), metrics)

    def save_now(self, step: int, metrics: bytes) -> None:
        """Saves synchronously, as the last save of an attempt. It returns once the checkpoint is committed."""
        self.wait()
        if step == self._saved_step:
            return
        self._saved_step = step
        # Tensors on the CPU are written where they are. Those on a GPU are copied fastest into the pinned buffers.
        tensors = self._state.tensors() if self._state.device.type == "cpu" else self._snapshot()
        self._write(step, tensors, self._scaler.state_dict(), metrics)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _snapshot(self) -> dict[str, Tensor]:
        tensors = self._state.tensors()
        # CUDA keeps the last error per thread. Pin on the writer thread, since a failure on this one would fail the
        # next kernel launch.
        self._writer.submit(self._state.allocate_host_buffers, tensors).result()
        self._reserved = True
        return self._state.snapshot(tensors)

    def _write(self, step: int, tensors: dict[str, Tensor], scaler: dict[str, float], metrics: bytes) -> None:
        if not self._peers.compute_on_rank_zero(self._attempt.is_current):
            raise superseded()
        checkpoint = Checkpoint(step=step, attempt=self._attempt.number)
        folder = self._attempt.output / checkpoint.path
        written = self._peers.gather_on_rank_zero(write_shards(folder, tensors, self._peers))
        if self._peers.is_rank_zero:
            files = {name: digest for of_rank in written for name, digest in of_rank.items()}
            files[METRICS_NAME] = write_durably(folder / METRICS_NAME, metrics)
            if self._recipe:
                files[RECIPE_NAME] = write_durably(folder / RECIPE_NAME, self._recipe.model_dump_json().encode())
            catalog.commit(self._attempt, checkpoint, CheckpointManifest(step=step, scaler=scaler, files=files))
            log.info("saved %s", checkpoint.path)
            self._on_commit(checkpoint.report())
            catalog.prune(self._attempt, self._spec.keep, self._corrupt, self._best_step)
        self._peers.barrier()

    def _verified_manifest(self, checkpoint: Checkpoint) -> CheckpointManifest | None:
        """Returns the manifest if every file matches its hash, and otherwise None.

        Zeroed or swapped shards would load without an error, so all files are hashed. The ranks divide the files among
        them.
        """
        output, peers = self._attempt.output, self._peers
        manifest = peers.compute_on_rank_zero(lambda: catalog.read_manifest(output, checkpoint))
        if manifest is None:
            problem = "it was never finished"
        else:
            own_files = sorted(manifest.files.items())[peers.rank :: peers.size]
            damaged = [
                name for name, digest in own_files if not matches_digest(output / checkpoint.path / name, digest)
            ]
            damaged = [name for of_rank in peers.all_gather(damaged) for name in of_rank]
            if not damaged:
                return manifest
            problem = f"{damaged[0]} is missing or corrupt"
        if peers.is_rank_zero:
            log.warning("skipping %s: %s", checkpoint.path, problem)
        return None

    def _load(self, checkpoint: Checkpoint) -> None:
        stored = StoredTensors(self._attempt.output / checkpoint.path)
        tensors = self._state.tensors_to_load(stored.names)
        difference = self._state.unmatched_names(stored.names, tensors.keys())
        difference = difference or {name for name, tensor in tensors.items() if tensor.shape != stored.shape(name)}
        if difference:
            message = (
                f"{checkpoint.path} does not fit this model, starting with {min(difference)}; "
                "use the trainer image that wrote it, or another output"
            )
            raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
        stored.load_into(tensors, self._peers)

    def _resume_at(self, checkpoint: Checkpoint, manifest: CheckpointManifest) -> None:
        if manifest.scaler:  # Empty unless it was written in fp16.
            self._scaler.load_state_dict(manifest.scaler)
        self._saved_step = checkpoint.step
        self._saved_at = time.monotonic()
        self._on_commit(checkpoint.report())
        if self._peers.is_rank_zero:
            log.info("resumed from %s", checkpoint.path)


def _select_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, where its first CUDA call would take memory for another context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
