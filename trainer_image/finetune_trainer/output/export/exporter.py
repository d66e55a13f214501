"""Writes the files of an export, from a model that is being trained or from a checkpoint.

The export at the end of a run reads the model in memory and not the last checkpoint. A LoRA checkpoint has none of the
base's weights, which merged/ needs, and the base's files may be gone by then.

`save_pretrained` is not used. It needs the whole model on one rank, drops tensors that the class does not hold, and
rewrites the config and the tokenizer in a form that older libraries misread.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from peft import PeftModel
from torch import Tensor, nn

from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_files import BASE_HASHES, CONFIG_PATCH, WEIGHT_INDEX, WEIGHTS, StoredTensor
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.plain_checkpoint import plain_tensors
from finetune_trainer.model.ties import token_table_names, was_untied
from finetune_trainer.output.export.adapter import write_adapter
from finetune_trainer.output.export.classifier import backbone_tensors, index_of
from finetune_trainer.output.export.companions import Companions, write_companion_files
from finetune_trainer.output.export.folder import ExportFiles
from finetune_trainer.output.export.layout import Layout, StoredDtypes, plan_layout, stored_dtypes
from finetune_trainer.output.export.merging import Merger
from finetune_trainer.output.export.settings import patched_config
from finetune_trainer.output.export.towers import with_merged_towers
from finetune_trainer.output.export.weights import tuned_index, write_headers, write_weights
from finetune_trainer.output.tensors import named_tensors


class WholeWeights(NamedTuple):
    """The tensors of the stock model, with any adapter merged in."""

    tensors: dict[str, Tensor]
    """The tensors by name, which give the shapes and the weight tying. Their values may be sharded or absent."""
    changed: set[str]
    """The names of the tensors that training changes."""
    read: Callable[[Tensor], Tensor]
    """Returns the whole value of one of `tensors`. For a sharded model it is a collective."""


@dataclass(frozen=True)
class TrainedModel:
    model: Any
    """A PeftModel after LoRA, and otherwise the stock model."""
    architecture: Architecture
    earlier_adapter: EarlierAdapter | None
    """The adapter that the run started from. It holds any change to a tower, which `model` lacks."""
    stored_weights: WholeWeights | None = None
    """The weights in a checkpoint, if `model` is on the meta device."""

    @property
    def stock_model(self) -> Any:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def weights(self, dtypes: StoredDtypes) -> WholeWeights:
        """Returns the whole model's weights, with any adapter merged in.

        `dtypes` gives the dtypes to which merged weights are rounded. It may be empty if no value is read.
        """
        if self.stored_weights:
            return self.stored_weights
        if not isinstance(self.model, PeftModel):
            tensors = named_tensors(self.model)
            return WholeWeights(tensors, {name for name, tensor in tensors.items() if tensor.requires_grad}, gathered)
        merger = Merger(self.model, dtypes)
        tensors = merger.base_tensors()
        changed = {name for name, tensor in tensors.items() if merger.changes(tensor)}
        return WholeWeights(tensors, changed, merger.gather)


@dataclass(frozen=True)
class BaseSnapshot:
    """All that an export needs of the base, besides what the model holds."""

    uri: str
    expected: ExpectedBase
    companions: Companions
    tensors: dict[str, StoredTensor]
    """The base's tensors as its files describe them, but dequantized and with the earlier adapter's towers.

    For a classifier, they are only those of the backbone.
    """
    index: bytes | None
    """The base's index of its weight files, if it has several."""
    copies: dict[str, StoredTensor]
    """The locations of the tensors that the model does not hold. At first, they point into the base's own files."""

    @classmethod
    def take(
        cls,
        base: ModelFolder,
        uri: str,
        expected: ExpectedBase,
        companions: Companions,
        trained: TrainedModel,
        *,
        in_fp32: bool,
    ) -> Self:
        tensors = with_merged_towers(plain_tensors(base), trained.earlier_adapter, in_fp32=in_fp32)
        index = None if WEIGHTS in base.files else (base.path / WEIGHT_INDEX).read_bytes()
        if trained.architecture.classifier:
            multimodal = trained.architecture.multimodal
            tensors = backbone_tensors(tensors, trained.stock_model, trained.weights({}).tensors, multimodal=multimodal)
            index = index and index_of(tensors)
        return cls(uri, expected, companions, tensors, index, copies=tensors)

    def layout_of(self, trained: TrainedModel, *, in_fp32: bool) -> Layout:
        tensors, changed, _ = trained.weights({})
        model, frozen, untied = trained.stock_model, set[str](), set[str]()
        if not isinstance(trained.model, PeftModel):
            weights = (
                name for name, own in tensors.items() if isinstance(own, nn.Parameter) and own.is_floating_point()
            )
            frozen = set(weights) - changed
        elif was_untied(model, trained.architecture.config):
            tables = tuple(name.removesuffix("weight") for name in token_table_names(model))
            untied = {
                name for name, own in tensors.items() if name.startswith(tables) and isinstance(own, nn.Parameter)
            }
        return plan_layout(model, tensors, changed, self.tensors, in_fp32=in_fp32, frozen=frozen, untied=untied)


class Exporter:
    """Writes an export.

    With a sharded model, every rank builds one and makes the same calls. Only rank 0 has a snapshot and a folder.
    """

    def __init__(self, trained: TrainedModel, snapshot: BaseSnapshot | None, layout: Layout) -> None:
        """`layout` is that of the whole model, and is empty if only an adapter will be written."""
        self._trained = trained
        self._snapshot = snapshot
        self._layout = layout
        self.dtypes: StoredDtypes = stored_dtypes(layout, trained.weights({}).tensors) if layout else {}

    def write_adapter(self, folder: ExportFiles | None) -> None:
        """Writes all of an adapter's folder but its model card."""
        trained, snapshot = self._trained, self._snapshot
        name, commit = (snapshot.uri.removeprefix("hf://"), snapshot.expected.commit) if snapshot else ("", None)
        write_adapter(folder, trained.model, trained.architecture, name, commit, trained.earlier_adapter)
        if folder and snapshot:
            write_companion_files(folder, snapshot.companions.tuned, is_adapter=True)
            folder.write(BASE_HASHES, snapshot.expected.to_bytes())
            if patch := snapshot.companions.config_patch:
                folder.write(CONFIG_PATCH, patched_config(b"{}", patch))

    def write_whole_model(self, folder: ExportFiles | None, on_progress: Callable[[], None] = lambda: None) -> None:
        """Writes all of a whole model's folder but its model card, and holds one tensor at a time."""
        weights = self._trained.weights(self.dtypes)

        def read_and_report(name: str) -> Tensor:
            on_progress()
            return weights.read(weights.tensors[name])

        copies = self._snapshot.copies if self._snapshot else {}
        write_weights(folder, self._trained.stock_model, self._layout, copies, read_and_report)
        if folder:
            self._write_index_and_companions(folder)

    def write_whole_model_without_values(self, folder: ExportFiles) -> None:
        """Writes the same files, but only the headers of the weights. Rank 0 can call this alone."""
        write_headers(folder, self._layout)
        self._write_index_and_companions(folder)

    def _write_index_and_companions(self, folder: ExportFiles) -> None:
        snapshot = self._snapshot
        assert snapshot is not None
        if snapshot.index:
            folder.write(WEIGHT_INDEX, tuned_index(snapshot.index, self._layout, snapshot.tensors))
        write_companion_files(folder, snapshot.companions.tuned, is_adapter=False)
