"""Sets up the encoding of a job's images."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune_api.chat_templates import TEMPLATE_FIELD, TEMPLATE_NAMES
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.images.encoding import ImageEncoder
from finetune_trainer.data.images.pixel_limit import with_pixel_limit
from finetune_trainer.data.images.processor import ImageTokens
from finetune_trainer.data.images.store import PROCESSOR_FOLDER
from finetune_trainer.data.images.survey import ImageSurvey
from finetune_trainer.data.sources.config_overrides import stored_patch
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.tokenizer import Tokenizer


@contextmanager
def image_encoder(
    survey: ImageSurvey, model: ModelFolder, spec: ModelSpec, tokenizer: Tokenizer | None, folder: Path
) -> Iterator[ImageEncoder]:
    """Yields the image encoder, after storing the processor's files with the examples in `folder`.

    The trainer uses those files, so that its pixel tensors match the image tokens in the examples.
    """
    assert tokenizer is not None
    if spec.chat_template in TEMPLATE_NAMES:
        problem = f"the rows have images, and {spec.chat_template} has no place for them"
        raise JobError(Reason.MODEL_UNSUPPORTED, f"{problem}; remove this field to use the model's own", TEMPLATE_FIELD)
    processor_dir = folder / PROCESSOR_FOLDER
    processor_dir.mkdir()
    files = model.processor_files()
    # An override can change how an image's tokens attend to each other.
    if (config := ModelConfig(model.path, spec.config_overrides, stored_patch(model.adapter_path))).patch:
        files[CONFIG] = json.dumps(config.outer).encode()
    for name, content in with_pixel_limit(files, spec.max_image_pixels).items():
        (processor_dir / name).write_bytes(content)
    with survey.local_copy() as folders, TemporaryDirectory(prefix="converted-", dir=folder) as scratch:
        yield ImageEncoder(ImageTokens(processor_dir, tokenizer.stock), folders, Path(scratch))
