"""Caches the tokenized examples in the output's .work folder, under a hash of everything that they depend on."""

import hashlib
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from upath import UPath

from finetune_api import __version__
from finetune_api.assignment import Assignment
from finetune_api.spec.fields import Affects, non_default_settings
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import content_key, ensure_entry, fingerprint, is_complete, list_hashes
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import work_folder
from finetune_trainer.data.build import build_examples
from finetune_trainer.data.dataset import Dataset
from finetune_trainer.data.images.pixel_limit import with_pixel_limit
from finetune_trainer.data.images.survey import ImageSurvey, survey_images
from finetune_trainer.data.prepared import (
    LAST_LENIENT_RULES,
    RECORD_FILE,
    TOKEN_RULES,
    DataRecord,
    TokenRecord,
)
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.output.migrations import work_format_1
from finetune_trainer.preparation.verification import examples_are_intact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedExamples:
    name: str
    record: DataRecord
    tokens: TokenRecord
    inputs_hash: str
    """The hash of the files and the settings. Unlike `name`, it does not depend on the code that tokenized them."""
    token_rules: int = TOKEN_RULES
    replaces_data_hash: str | None = None
    """The data hash that a stored run began with, if it resumes on these examples instead."""
    resume_warnings: tuple[str, ...] = ()


class ExampleCache:
    def __init__(self, assignment: Assignment, model: ModelFolder, objective: type[Objective]) -> None:
        self.assignment = assignment
        self.objective = objective
        self.folder = work_folder(assignment) / "examples"
        self._model = model
        with named_storage_errors(MODEL_FIELD):
            folder, names = model.tokenizing_files
            self.model_files = [(name, fingerprint(folder / name)) for name in names]

    def examples(self, dataset: Dataset) -> CachedExamples:
        """Tokenizes the dataset, unless that has been done."""
        spec, task = self.assignment.spec, self.objective.head.task
        survey = self._survey(dataset)
        inputs_hash = self._inputs_hash(dataset, survey)
        inherited = hashlib.sha256(dataset.trained_before.tobytes()).hexdigest()
        rules = LAST_LENIENT_RULES if dataset.is_lenient else TOKEN_RULES
        code = (rules, __version__, version("transformers"), inherited)
        # An adapter's own processor is not in `inputs_hash`, whose method must not change.
        with named_storage_errors(MODEL_FIELD):
            processor = self._model.processor_files() if survey or spec.model.max_image_pixels else {}
        hexed = {name: content.hex() for name, content in processor.items()}
        entry = self.folder / content_key(
            code, inputs_hash, dataset.file_warnings, *([hexed] if hexed else []), *_demands(spec)
        )

        def build(folder: Path) -> None:
            if was_built:
                logger.warning("The tokenized data in .work is damaged, so it is made again")
            # Fail early if the export could not apply the limit.
            with_pixel_limit(processor, spec.model.max_image_pixels)
            build_examples(dataset, self._model, spec, task, folder, survey)
            list_hashes(folder)

        with named_storage_errors("spec.output.uri", writing=True):
            was_built = is_complete(entry)
            ensure_entry(entry, build, examples_are_intact)
            return self.open(entry, inputs_hash)

    def open(self, entry: UPath, inputs_hash: str) -> CachedExamples:
        record = DataRecord.model_validate_json((entry / RECORD_FILE).read_bytes())
        return CachedExamples(entry.name, record, work_format_1.read_token_record(entry), inputs_hash)

    def inputs_hashes(self, dataset: Dataset) -> list[str]:
        """Returns each hash that a stored run may have for these inputs. The current one comes first.

        The lenient rules overlooked some images, so a run that began under them may have a hash without its images.
        """
        survey = self._survey(dataset)
        surveys = [survey, None] if survey and dataset.is_lenient else [survey]
        return [self._inputs_hash(dataset, own) for own in surveys]

    def _survey(self, dataset: Dataset) -> ImageSurvey | None:
        with named_storage_errors(MODEL_FIELD):
            config = ModelConfig(self._model.path)
        return survey_images(dataset, config, self.assignment.spec.dataset)

    def _inputs_hash(self, dataset: Dataset, survey: ImageSurvey | None) -> str:
        """Returns the inputs hash. It is stored in run.json and compared before a resume, so it must stay stable."""
        spec = self.assignment.spec
        settings = non_default_settings(spec, Affects.TOKENS)
        for source in settings.get("dataset.mix", ()):
            del source["uri"]  # The files' content stands for it, so that they may move.
        for grader in settings.get("graders", ()):
            if "model" in grader:
                grader["model"] = True  # The examples do not depend on which reward model it is.
        if not spec.dataset.eval_fraction and not any(source.spec.repeat % 1 for source in dataset.train):
            settings.pop("training.seed", None)  # Preparation uses the seed only to draw rows.
        files = [[source.fingerprints() for source in sources] for sources in (dataset.train, dataset.eval)]
        class_names = [source.scanner.card_class_names for source in dataset.train + dataset.eval]
        parts: list[object] = [files, class_names, self.model_files, settings]
        if survey:
            with named_storage_errors(MODEL_FIELD):
                parts.append({name: content.hex() for name, content in self._model.own_processor_files().items()})
            parts.append(survey.fingerprints())
        return content_key(*parts)


def _demands(spec: FineTuneJobSpec) -> list[str]:
    """Returns the settings that change a cache entry although they do not change the inputs hash."""
    # Building refuses a job that needs held-out rows and has none, so such a job must not reuse another's entry.
    demands = ["held-out rows"] if spec.needs_held_out_rows else []
    if spec.training.only_evaluates:
        demands.append("no steps")  # It lists no trained prompts, and may hold out every row.
    if generation := spec.resolved().generation:
        demands.append(f"answers of {generation.max_new_tokens} tokens")  # The warnings depend on that.
    return demands
