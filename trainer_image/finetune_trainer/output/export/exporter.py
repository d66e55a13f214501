"""Writes model/ and, if asked, merged/, into the attempt's staging folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from upath import UPath

from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.peers import Peers
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_config import nested_sections
from finetune_trainer.data.sources.model_files import BASE_HASHES, CONFIG, WEIGHT_INDEX, WEIGHTS, StoredTensor
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.plain_checkpoint import plain_tensors
from finetune_trainer.model.ties import TIE_SETTING, was_untied
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.export.adapter import write_adapter
from finetune_trainer.output.export.companions import Companions, write_companion_files
from finetune_trainer.output.export.folder import ExportFiles, ExportFolder
from finetune_trainer.output.export.json_edits import with_value
from finetune_trainer.output.export.layout import Layout, StoredDtypes, plan_layout, stored_dtypes
from finetune_trainer.output.export.merging import Merger
from finetune_trainer.output.export.towers import with_merged_towers
from finetune_trainer.output.export.weights import set_aside, tuned_index, write_headers, write_weights
from finetune_trainer.output.tensors import named_tensors


@dataclass(frozen=True)
class BaseSnapshot:
    """All that an export needs of the base, besides what the model holds."""

    companions: Companions
    tensors: dict[str, StoredTensor]
    """As the base's files describe them, or would if they were not quantized and had the earlier adapter's towers."""
    copies: dict[str, StoredTensor]
    index: bytes | None
    expected: ExpectedBase


class Exporter:
    """Every rank builds one before step 1, so that a model that cannot be exported costs no training."""

    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        spec: FineTuneJobSpec,
        prepared: Prepared,
        attempt: OutputAttempt,
        peers: Peers,
        *,
        in_fp32: bool,
        earlier_adapter: EarlierAdapter | None,
    ) -> None:
        self._model = model
        self._architecture = architecture
        self._spec = spec
        self._prepared = prepared
        self._attempt = attempt
        self._in_fp32 = in_fp32
        self._earlier_adapter = earlier_adapter
        self._base_model = model.get_base_model() if spec.lora else model
        self.snapshot: BaseSnapshot | None = None
        """On rank 0 only."""
        self.dtypes: StoredDtypes = {}
        self._layout = peers.compute_on_rank_zero(self._take_snapshot)
        if self._layout:
            self.dtypes = stored_dtypes(self._layout, self._whole_model()[0])

    def is_adapter(self, name: str) -> bool:
        return self._spec.lora is not None and name == "model"

    def write(self, name: str, step: int, on_progress: Callable[[], None]) -> ExportFolder | None:
        """Collective. Writes all of the folder but its model card, and returns it on rank 0."""
        folder = ExportFolder(self._attempt, name, step) if self.snapshot else None
        if not self.is_adapter(name):
            self._write_weights(folder, on_progress)
        self._write_the_rest(folder, name)
        return folder

    def write_without_weights(self, folder: ExportFiles | None, name: str) -> None:
        """Collective. Like `write`, but a whole model's weight files get only their headers."""
        if folder and not self.is_adapter(name):
            write_headers(folder, self._layout)
        self._write_the_rest(folder, name)

    def whole_parameters(self) -> dict[str, Tensor]:
        """Those that a whole model's export takes from the trained one, under all their names."""
        tensors, _, _ = self._whole_model()
        return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}

    def _write_the_rest(self, folder: ExportFiles | None, name: str) -> None:
        snapshot, is_adapter = self.snapshot, self.is_adapter(name)
        if is_adapter:
            base_name, commit = self._prepared.base_uri.removeprefix("hf://"), self._prepared.model_commit
            write_adapter(folder, self._model, self._architecture, base_name, commit, self._earlier_adapter)
        if folder and snapshot:
            if snapshot.index and not is_adapter:
                folder.write(WEIGHT_INDEX, tuned_index(snapshot.index, self._layout, snapshot.tensors))
            write_companion_files(folder, snapshot.companions.tuned, is_adapter=is_adapter)
            if is_adapter:
                folder.write(BASE_HASHES, snapshot.expected.to_bytes())

    def _write_weights(self, folder: ExportFolder | None, on_progress: Callable[[], None]) -> None:
        tensors, _, gather = self._whole_model()

        def gather_and_report(name: str) -> Tensor:
            on_progress()
            return gather(tensors[name])

        copies = self.snapshot.copies if self.snapshot else {}
        write_weights(folder, self._base_model, self._layout, copies, gather_and_report)

    def _take_snapshot(self) -> Layout:
        prepared, spec = self._prepared, self._spec
        base = ModelFolder(UPath(prepared.model_dir), spec.model.trust_remote_code)
        companions = Companions.read(base, self._base_model, spec.model, prepared, in_fp32=self._in_fp32)
        if was_untied(self._base_model, self._architecture.config):
            companions = replace(companions, tuned=companions.tuned | {CONFIG: _untied(companions.tuned[CONFIG])})
        stored = with_merged_towers(plain_tensors(base), self._earlier_adapter, in_fp32=self._in_fp32)
        layout: Layout = {}
        if spec.lora is None or spec.output.merged:
            tensors, changed, _ = self._whole_model()
            layout = plan_layout(self._base_model, tensors, changed, stored, in_fp32=self._in_fp32)
        copies = set_aside(layout, stored, self._attempt.staging / "untrained-tensors")
        index = None if WEIGHTS in base.files else (base.path / WEIGHT_INDEX).read_bytes()
        self.snapshot = BaseSnapshot(
            companions, stored, copies, index, ExpectedBase(prepared.model_commit, prepared.base_files)
        )
        return layout

    def _whole_model(self) -> tuple[dict[str, Tensor], set[str], Callable[[Tensor], Tensor]]:
        """Its tensors, the names of those that training changes, and what makes one of them whole."""
        if self._spec.lora is None:
            tensors = named_tensors(self._model)
            return tensors, {name for name, tensor in tensors.items() if tensor.requires_grad}, gathered
        merger = Merger(self._model, self.dtypes)
        tensors = merger.base_tensors()
        return tensors, {name for name, tensor in tensors.items() if merger.changes(tensor)}, merger.gather


def _untied(config: bytes) -> bytes:
    """A server that believed the base's config would use the embedding as the head."""
    for path in nested_sections(json.loads(config)):
        config = with_value(config, (*path, TIE_SETTING), False)
    return config
