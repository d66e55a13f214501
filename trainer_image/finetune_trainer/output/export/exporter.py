"""Writes model/ and, if asked, merged/."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from finetune_api.spec.hardware import Precision
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.export import settings
from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.export.lora import Merger, write_adapter
from finetune_trainer.output.export.weights import without_ties, write_weights
from finetune_trainer.output.files import Digest
from finetune_trainer.output.tensors import gathered, named_tensors

Card = Callable[[bool], bytes]
"""Gives the model card, for an adapter or for whole weights."""


def export(
    model: PreTrainedModel,
    spec: FineTuneJobSpec,
    prepared: Prepared,
    precision: Precision,
    writer: tuple[OutputAttempt, Card] | None,
    on_progress: Callable[[], None],
) -> dict[str, Digest]:
    """Collective. Only the rank that passes `writer` writes, and only it gets the files' digests back."""
    base = model.get_base_model() if spec.lora else model

    def new_folder(name: str, *, adapter: bool) -> ExportFolder | None:
        if writer is None:
            return None
        attempt, card = writer
        folder = ExportFolder(attempt, name)
        settings.write_tokenizer(folder, prepared)
        settings.write_generation_config(folder, base, prepared)
        folder.write("README.md", card(adapter))
        return folder

    def whole_model(name: str, tensors: dict[str, Tensor], gather: Callable[[Tensor], Tensor]) -> ExportFolder | None:
        def gather_and_report(tensor: Tensor) -> Tensor:
            on_progress()
            return gather(tensor)

        folder = new_folder(name, adapter=False)
        dtype = settings.export_dtype(settings.source_config(base, prepared), precision)
        write_weights(folder, base, without_ties(base, tensors), dtype, gather_and_report)
        if folder:
            settings.write_config(folder, base, prepared, dtype)
        return folder

    if spec.lora:
        folders = [new_folder("model", adapter=True)]
        write_adapter(folders[0], model, spec.model.uri.removeprefix("hf://"), prepared.model_commit)
        if spec.output.merged:
            merger = Merger(model)
            # merged/ is published first, so that it is there whenever model/ is.
            folders.insert(0, whole_model("merged", merger.base_tensors(), merger.gather))
    else:
        folders = [whole_model("model", named_tensors(model), gathered)]
    files: dict[str, Digest] = {}
    for folder in folders:
        if folder:
            files |= folder.publish()
    return files
