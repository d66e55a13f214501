"""The settings of a sequence-classification head: what its outputs mean, and which token pads a batch."""

import re
from dataclasses import dataclass
from typing import Any, Self

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.prepared import Labels
from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.model_files import (
    ADAPTER_CONFIG,
    CLASSIFIER_CONFIG,
    CONFIG,
    MODEL_FIELD,
    damaged,
    read_json,
)
from finetune_trainer.data.sources.model_parts import nested_sections

CLASS_SUFFIX = "ForSequenceClassification"
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
_REGRESSION = "regression"
"""With this problem type, transformers' pipeline returns a score as it is, and not its sigmoid."""
_SCORE = "score"
_DEFAULT_NAME = re.compile(r"LABEL_(\d+)")


@dataclass(frozen=True)
class ClassifierConfig:
    names: tuple[str, ...]
    """The name of each output, in order."""
    problem_type: str | None
    pad_token_id: int | None = None

    @classmethod
    def of_job(cls, labels: Labels | None) -> Self:
        """Without `labels`, the head gives one score."""
        if labels is None:
            return cls((_SCORE,), _REGRESSION)
        return cls(tuple(labels.names), MULTI_LABEL if labels.multi_label else SINGLE_LABEL)

    @classmethod
    def read(cls, folder: UPath) -> Self | None:
        """Returns the settings of the head that a model or an adapter has, or None if it has no such head."""
        if (folder / ADAPTER_CONFIG).exists():
            return cls.of_adapter(folder, AdapterFolder(folder).head_outputs())
        return cls._of_config_in(folder)

    @classmethod
    def of_adapter(cls, folder: UPath, outputs: int | None) -> Self | None:
        """`folder` has the adapter's small files, and `outputs` is the size of the head among its weights.

        An adapter without a head of its own has that of the config.json beside it, if there is one.
        """
        if (folder / CLASSIFIER_CONFIG).exists():
            return cls._parse(read_json(folder / CLASSIFIER_CONFIG), CLASSIFIER_CONFIG)
        of_model = cls._of_config_in(folder)
        if outputs is None or (of_model and len(of_model.names) == outputs):
            return of_model
        return cls.unnamed(outputs)  # PEFT itself stores no label names.

    @classmethod
    def of_model(cls, config: dict[str, Any]) -> Self | None:
        """Returns the settings in the content of a config.json, or None if that is not a classifier's."""
        if not any(str(name).endswith(CLASS_SUFFIX) for name in config.get("architectures") or ()):
            return None
        *_, innermost = nested_sections(config).values()
        return cls._parse(config | {"pad_token_id": innermost.get("pad_token_id")}, CONFIG)

    @classmethod
    def unnamed(cls, outputs: int) -> Self:
        return cls(tuple(f"LABEL_{index}" for index in range(outputs)), problem_type=None)

    @classmethod
    def _of_config_in(cls, folder: UPath) -> Self | None:
        return cls.of_model(read_json(folder / CONFIG)) if (folder / CONFIG).exists() else None

    @classmethod
    def _parse(cls, settings: dict[str, Any], file: str) -> Self:
        unnamed = cls.unnamed(settings.get("num_labels") or 2).names  # transformers does not save its default of two.
        by_index = settings.get("id2label") or {str(index): name for index, name in enumerate(unnamed)}
        if not isinstance(by_index, dict) or by_index.keys() != set(map(str, range(len(by_index)))):
            raise damaged(file, "has an id2label that does not number the labels from 0")
        names = tuple(str(by_index[str(index)]) for index in range(len(by_index)))
        pad = settings.get("pad_token_id")
        return cls(names, settings.get("problem_type"), pad if type(pad) is int else None)

    def settings(self) -> dict[str, Any]:
        """Returns the settings under their names in transformers' config."""
        settings = {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }
        return settings if self.pad_token_id is None else settings | {"pad_token_id": self.pad_token_id}

    def rows_in(self, earlier: "ClassifierConfig | None") -> dict[int, int]:
        """Maps each output that an earlier head has too, by its name, to its index in that head.

        transformers calls an unnamed output LABEL_3, which stands for the label 3. A lone score needs no name.
        """
        if earlier is None:
            return {}
        if self.problem_type == _REGRESSION:
            return {0: 0} if len(earlier.names) == 1 else {}
        rows = {found[1]: row for row, name in enumerate(earlier.names) if (found := _DEFAULT_NAME.fullmatch(name))}
        rows |= {name: row for row, name in enumerate(earlier.names)}
        return {index: rows[name] for index, name in enumerate(self.names) if name in rows}

    def require_trained_in(self, earlier: "ClassifierConfig | None") -> None:
        """Raises JobError unless an earlier head has exactly these outputs, as a job of no steps needs."""
        if earlier is None:
            problem = "it has no trained head, so its scores would be random"
        elif not len(self.rows_in(earlier)) == len(self.names) == len(earlier.names):
            problem = f"its head has the outputs {list(earlier.names)!r:.200}, and this job {list(self.names)!r:.200}"
        elif (self.problem_type == MULTI_LABEL) != (earlier.problem_type == MULTI_LABEL) and earlier.problem_type:
            problem = f"it was trained for {earlier.problem_type}, and these rows are for {self.problem_type}"
        else:
            return
        message = f"the model cannot be evaluated: {problem}; train it first, or name a model that fits"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD)
