"""A pass over the rows before they are tokenized, which finds whether they have images and which files they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune_api.spec.sources import DatasetSpec
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.accounting import IgnoreList
from finetune_trainer.data.dataset import Dataset
from finetune_trainer.data.images.extraction import ImageSource, may_have_images, read_chat_with_images
from finetune_trainer.data.images.families import CAN_IGNORE_IMAGES, FAMILIES
from finetune_trainer.data.images.files import ImageFolder
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.row_warnings import RowNotes
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.data.shapes.fields import UnsupportedData
from finetune_trainer.data.sources.model_config import ModelConfig


@dataclass(frozen=True)
class _FileImages:
    name: str
    field: str
    folder: ImageFolder
    paths: set[str]


@dataclass(frozen=True)
class ImageSurvey:
    files: list[_FileImages]

    def fingerprints(self) -> list[object]:
        prints: list[object] = []
        for file in self.files:
            with named_storage_errors(file.field):
                prints.append(file.folder.fingerprints(file.paths))
        return prints

    @contextmanager
    def local_copy(self) -> Iterator[dict[tuple[str, str], ImageFolder]]:
        """Yields each data file's local image folder, keyed by spec field and file name.

        The name alone is not enough, because two sources may have files of the same name.
        """
        with TemporaryDirectory(prefix="finetune-") as scratch:
            folders = {}
            for number, file in enumerate(self.files):
                with named_storage_errors(file.field):
                    folders[file.field, file.name] = file.folder.local_copy(file.paths, Path(scratch, str(number)))
            yield folders


def survey_images(dataset: Dataset, config: ModelConfig, spec: DatasetSpec) -> ImageSurvey | None:
    """Finds the dataset's images.

    Returns None if it has none, or if the job does not train on images. In the second case, the encoder refuses an
    image unless `spec.ignore` lets it be left out.
    """
    model_type = config.outer.get("model_type")
    if not (model_type in FAMILIES and config.outer.get("vision_config") and dataset.encoder.takes_images):
        return None
    if model_type in CAN_IGNORE_IMAGES and IgnoreList(spec.ignore or ()).allows("images"):
        return None
    files, has_images = [], False
    for source in dataset.train + dataset.eval:
        paths: dict[str, set[str]] = {}
        for batch in source.batches(lambda _: None):
            for image in (image for row in batch.rows for image in _image_sources(row, batch)):
                has_images = True
                if isinstance(image, str):
                    paths.setdefault(batch.reading.file, set()).add(image)
        for file in (file for file in source.files if file.name in paths):
            files.append(_FileImages(file.name, file.field, file.images(paths[file.name]), paths[file.name]))
    return ImageSurvey(files) if has_images else None


def _image_sources(row: Row, batch: RowBatch) -> list[ImageSource]:
    is_plainly_text = isinstance(row.value, str) and not may_have_images(row.value, batch.shape)
    if is_plainly_text or not batch.shape.is_chat:
        return []
    try:
        fields = batch.fields(row)
        return read_chat_with_images(fields, batch.shape, None, RowNotes()).sources
    except (BadRow, UnsupportedData):
        # The encoder reports this row later. It has to be set up for images then, or it would report the wrong cause.
        return [b""] if may_have_images(row.value, batch.shape) else []
