"""Compares an export with its base, then loads it with stock transformers and compares it with the trained model."""

import gc
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from finetune_api.spec.sources import Quantization
from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.base.limits import free_memory
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.checks.export_form import FormCheck
from finetune_trainer.checks.exported_weights import (
    Checksums,
    exported_adapter_checksums,
    exported_weight_checksums,
    require_same,
)
from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.model.images import ImageInputs, image_features
from finetune_trainer.model.stock import load_stock
from finetune_trainer.model.transforms.heartbeats import heartbeats_from_all_modules
from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.record import ExportCheckResult
from finetune_trainer.packing.documents import Document

log = logging.getLogger(__name__)

_ALLOWED_IN_FP32, _ALLOWED_IN_HALF = 1e-3, 0.1
"""The allowed mean difference in per-token loss. It is multiplied by the loss when that exceeds 1.

The weights have already been compared exactly, so this only has to catch a model that is assembled differently.
"""
_LOADING_OVERHEAD = 1.5
"""The memory for loading as a multiple of the weights' size. The loader holds a tensor twice to convert it."""
_GPU_RESERVE = 2 * 2**30
"""The GPU memory that is left free for the activations and logits of one short example."""


@dataclass(frozen=True)
class ExportCheck(FormCheck):
    """The full check of an export. It runs on rank 0, and raises CheckFailed."""

    quantization: Quantization | None
    """The format of the base on which the adapter was trained."""
    dtype: torch.dtype
    device: torch.device
    documents: Sequence[Document]
    image_family: ImageFamily | None
    trained_outputs: torch.Tensor
    """What the trainer's own model gives the documents: their targets' log-probabilities, or their scores."""
    on_progress: Callable[[], None]

    def run(self, folder: ExportFolder, trained: Checksums, *, is_adapter: bool) -> ExportCheckResult:
        self.compare_with_base(folder.staged, is_adapter=is_adapter)
        result = self._trained_result()
        if obstacle := self._obstacle_to_reading(folder):
            return result.model_copy(update={"not_loaded": obstacle})
        directory = local_copy(folder.staged)
        weights_compared = self._compare_weights(directory, trained, is_adapter=is_adapter)
        self.compare_special_tokens(directory)
        result = result.model_copy(update={"weights_compared": weights_compared})
        return self._compare_outputs(directory, result, is_adapter=is_adapter)

    def _compare_weights(self, directory: Path, trained: Checksums, *, is_adapter: bool) -> bool:
        """Compares the exported weights' checksums with the trained ones, and returns whether that was possible.

        It returns False if neither the export nor its base can be loaded one tensor at a time.
        """
        try:
            loaded = self._checksums(directory, is_adapter=is_adapter)
        except CheckFailed as failure:
            if self.base_passes(partial(self._checksums, is_adapter=False)):
                raise CheckFailed(f"stock transformers loads the base but not the export: {failure}") from failure
            log.warning(
                "The export's weights were not compared, because the base cannot be loaded one tensor at a time: %s",
                failure,
            )
            return False
        require_same(loaded, trained)
        return True

    def _compare_outputs(self, directory: Path, result: ExportCheckResult, *, is_adapter: bool) -> ExportCheckResult:
        placement = self._placement_that_fits()
        if placement is None:
            return result.model_copy(update={"not_loaded": "one process has no room for the model"})
        if is_adapter and (name := self.prepared.base.changed_file()):
            cause = f"the base's {name} has changed or gone since the run started"
            return result.model_copy(update={"not_loaded": cause})
        weights, adapter = (self.prepared.model_dir, directory) if is_adapter else (directory, None)
        try:
            outputs = self._stock_outputs(*placement, adapter, weights)
        except CheckFailed as failure:
            if self.base_passes(partial(self._stock_outputs, *placement, None)):
                raise CheckFailed(f"stock transformers cannot run it, though it runs the base: {failure}") from failure
            return result.model_copy(update={"not_loaded": f"the base does not run here: {failure}"})
        return result.model_copy(update=self._compared(outputs))

    @property
    def _allowed(self) -> float:
        return _ALLOWED_IN_FP32 if self.dtype == torch.float32 else _ALLOWED_IN_HALF

    def _trained_result(self) -> ExportCheckResult:
        return ExportCheckResult(trained_loss=-float(self.trained_outputs.mean()))

    def _compared(self, outputs: torch.Tensor) -> dict[str, float]:
        """Raises CheckFailed unless the export's outputs are the trained ones, and returns the result's fields."""
        trained_loss, loaded_loss = -float(self.trained_outputs.mean()), -float(outputs.mean())
        difference = float((outputs - self.trained_outputs).abs().mean())
        if not difference <= self._allowed * max(1, trained_loss):
            raise CheckFailed(
                f"its loss on one example is {loaded_loss:.4f} and the trainer's {trained_loss:.4f}, "
                f"with a mean difference of {difference:.2g} per token"
            )
        return {"loaded_loss": loaded_loss}

    def _checksums(self, directory: Path, *, is_adapter: bool) -> Checksums:
        if is_adapter:
            return exported_adapter_checksums(self.architecture, directory, self.prepared.vocabulary_size)
        return exported_weight_checksums(self.architecture, directory, self.on_progress, trust_code=self.trusts_code)

    def _placement_that_fits(self) -> tuple[torch.device, torch.dtype] | None:
        """Returns a device and dtype in which the model fits, or None.

        fp32 is preferred, because in half precision PEFT rounds away much of a briefly trained adapter's output.
        """
        free_bytes = {torch.device("cpu"): free_memory()}
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            free_bytes = {self.device: torch.cuda.mem_get_info(self.device)[0] - _GPU_RESERVE, **free_bytes}
        values = _LOADING_OVERHEAD * self.prepared.facts.model.parameters
        choices = product(free_bytes, (torch.float32, self.dtype))
        return next(
            ((device, dtype) for device, dtype in choices if values * dtype.itemsize < free_bytes[device]), None
        )

    def _obstacle_to_reading(self, folder: ExportFolder) -> str | None:
        size = sum(digest.size for digest in folder.files.values())
        if not is_local(folder.staged) and _LOADING_OVERHEAD * size > shutil.disk_usage(tempfile.gettempdir()).free:
            return "the local disk has no room for a copy of it"
        return None

    @torch.no_grad()
    def _stock_outputs(
        self, device: torch.device, dtype: torch.dtype, adapter: Path | None, directory: Path
    ) -> torch.Tensor:
        # A large model that does not fit the GPU loads and runs on the CPU for longer than the stall limit.
        with heartbeats_from_all_modules(), stock_code():
            model = load_stock(
                self.architecture,
                directory,
                adapter=adapter,
                vocabulary_size=self.prepared.vocabulary_size if directory == self.prepared.model_dir else None,
                device=device,
                dtype=dtype,
                trust_code=self.trusts_code,
                quantization=self.quantization if adapter else None,
                trained_in=self.dtype,
            )
            return self._outputs_of(model, adapter or directory)

    def _outputs_of(self, model: Any, directory: Path) -> torch.Tensor:
        """Runs the stock model that was loaded from `directory` on the documents."""
        images = None
        if self.image_family:
            images = ImageInputs(self.image_family, partial(image_features, model.base_model), model.config)
        return self.architecture.head.stock_forward(model, [self.documents], images).token_logprobs().cpu()
