"""If the spec demands packing or context parallelism, checks them in the prepare pod, on a miniature of the model.

A model that cannot run them exactly is then refused before any GPU is allocated.
"""

import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD
from finetune_api.process import prepare_process
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.environment import OFFLINE
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.images.store import PROCESSOR_FOLDER
from finetune_trainer.data.sources.config_overrides import Settings, stored_patch
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.preparation.records import model_folder, read_preparation

_COLLECTIVE_TIMEOUT = timedelta(minutes=5)

logger = logging.getLogger(__name__)


def preflight_check(assignment: Assignment) -> None:
    """Raises the JobError that the trainer's start-up check would raise for these settings.

    A model with remote code is left to the trainer, since it may need a GPU image's packages.
    """
    spec = assignment.spec
    demands_context_parallel = spec.runtime.context_parallel not in ("auto", 1)
    if not demands_context_parallel and spec.runtime.packing != "always":
        return
    # Two ranks are enough to show whether context parallelism is exact, whatever degree the job will use.
    ranks = 2 if demands_context_parallel else 1
    preparation = read_preparation(assignment)
    if not preparation.facts.model.remote_code:
        logger.info("checking that the model is exact with these runtime settings")
        processor_dir = None
        if preparation.facts.data.images:
            with named_storage_errors("spec.output.uri"):
                examples = work_folder(assignment) / "examples" / preparation.examples
                processor_dir = local_copy(examples / PROCESSOR_FOLDER)
        model = model_folder(assignment, preparation)
        inherited = _patch_of(preparation.adapter.folder if preparation.adapter else None, assignment)
        with named_storage_errors(MODEL_FIELD):
            patch = ModelConfig(model.path, spec.model.config_overrides, inherited).patch
        _check(model, patch, spec, ranks, processor_dir)
    if teacher := preparation.other_models.get(TEACHER_FIELD):
        logger.info("checking that the teacher is exact with these runtime settings")
        try:
            _check(
                ModelFolder(resolve(teacher.folder, assignment), trust_code=False),
                _patch_of(teacher.adapter_folder, assignment),
                spec,
                ranks,
            )
        except JobError as error:
            field = TEACHER_FIELD if error.field == MODEL_FIELD else error.field
            raise JobError(error.reason, f"In the teacher: {error.message}", field) from error


def _patch_of(adapter_folder: str | None, assignment: Assignment) -> Settings:
    with named_storage_errors("spec.output.uri"):
        return stored_patch(resolve(adapter_folder, assignment) if adapter_folder else None)


def _check(
    model: ModelFolder, patch: Settings, spec: FineTuneJobSpec, ranks: int, processor_dir: Path | None = None
) -> None:
    try:
        directory = model.local(weights=False)
        with (
            tempfile.TemporaryDirectory(prefix="finetune-") as scratch,
            ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn"), prepare_process) as pool,
        ):
            futures = [
                pool.submit(_find_execution_mode, directory, patch, spec, processor_dir, Path(scratch), rank, ranks)
                for rank in range(ranks)
            ]
            for future in futures:
                future.result()
    except (OSError, RuntimeError) as error:
        logger.warning("the check could not run here, so it is left to the trainer: %r", error)


def _find_execution_mode(
    directory: Path,
    patch: Settings,
    spec: FineTuneJobSpec,
    processor_dir: Path | None,
    scratch: Path,
    rank: int,
    ranks: int,
) -> None:
    # This runs in a new process. The imports come after the variables, which the libraries read as they load.
    os.environ.update(OFFLINE, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch
    import torch.distributed as dist

    from finetune_trainer.base.mesh import Mesh
    from finetune_trainer.checks.execution_mode import find_execution_mode
    from finetune_trainer.model.architecture import find_architecture
    from finetune_trainer.objectives.objective import find_head

    dist.init_process_group("gloo", (scratch / "store").as_uri(), _COLLECTIVE_TIMEOUT, ranks, rank)
    try:
        head = find_head(spec.training.objective)
        architecture = find_architecture(directory, head, trust_remote_code=False, config_patch=patch)
        mesh = Mesh.arrange(torch.device("cpu"), shard_size=ranks, context_size=ranks)
        images = ImageProcessor(processor_dir).family if processor_dir else None
        find_execution_mode(architecture, spec.runtime, mesh, share_prefixes=False, images=images)
    finally:
        dist.destroy_process_group()
