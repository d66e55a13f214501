"""Writes the weights in training to a folder on each node, from which that node's vLLM processes load them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upath import UPath

from finetune_api.spec.hardware import Precision
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.plain_checkpoint import plain_tensors
from finetune_trainer.output.export.adapter import write_adapter
from finetune_trainer.output.export.exporter import TrainedModel
from finetune_trainer.output.export.folder import ExportFiles
from finetune_trainer.output.export.layout import Layout, plan_layout
from finetune_trainer.output.export.weights import write_weights


class _ScratchFiles(ExportFiles):
    """Files that are neither hashed nor synced, as they are read at once and replaced in the next step."""

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        with (self.staged / name).open("wb") as stream:
            yield stream


class WeightFiles:
    """An adapter or, after full fine-tuning, the whole model, in the form of an export."""

    def __init__(self, trained: TrainedModel, base: ModelFolder | None, precision: Precision) -> None:
        """`base` is None with LoRA."""
        self._trained = trained
        self._layout: Layout | None = None
        if base:
            tensors = trained.weights({}).tensors
            # Frozen weights are written too, since vLLM discards all weights when it sleeps.
            changed = {name for name, _ in trained.model.named_parameters(remove_duplicate=False)}
            # A base's bf16 would lose digits that the trainer has in fp16.
            layout = plan_layout(
                trained.stock_model, tensors, changed, plain_tensors(base), in_fp32=precision != "bf16"
            )
            held = {
                file: {name: own for name, own in of_file.items() if own.source} for file, of_file in layout.items()
            }
            self._layout = {file: of_file for file, of_file in held.items() if of_file}

    def write(self, folder: Path | None) -> None:
        """Collective. One rank of each node passes its folder, whose content is replaced."""
        trained, files = self._trained, None
        if folder:
            shutil.rmtree(folder)
            folder.mkdir()
            files = _ScratchFiles(UPath(folder))
        if self._layout is None:
            write_adapter(files, trained.model, trained.architecture, "", None, earlier=None)
            return
        weights = trained.weights({})

        def read(name: str) -> Any:
            report_alive()
            return weights.read(weights.tensors[name])

        write_weights(files, trained.stock_model, self._layout, {}, read)
