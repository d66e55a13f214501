"""Turns a sequence head's scores of the held-out rows into metrics and predictions.

A classifier chooses labels for each row. A head with a single score chooses one answer of each pair.
"""

from abc import ABC, abstractmethod
from statistics import fmean
from typing import Any

from numpy.typing import NDArray
from upath import UPath

from finetune_trainer.data.labels.scores import predicted_labels
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.output.answer_summary import AnswerSummary, summarize_choices
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.foreign_files import publish_predictions
from finetune_trainer.output.label_results import LabelResults, chosen_label_results, macro_f1
from finetune_trainer.output.predictions import Choice

SequenceScores = NDArray[Any]
"""The scores of all held-out examples, as [examples, sequences, outputs]."""


class HeldOutChoices(ABC):
    def __init__(self, prepared: Prepared) -> None:
        head = ClassifierConfig.of_job(prepared.labels)
        self._rows = prepared.held_out_rows
        self._is_new_head = not head.rows_in(ClassifierConfig.read(UPath(prepared.config_dir)))

    @abstractmethod
    def metrics(self, scores: SequenceScores) -> dict[str, float]:
        """Returns the metrics that are not means of what the objective's loss has summed."""

    def publish(self, attempt: OutputAttempt, before: SequenceScores, after: SequenceScores) -> AnswerSummary:
        """Writes predictions.jsonl, and returns its summary. Only rank 0 calls this."""
        choices = [
            Choice(file=row.file, line=row.line, prompt=row.prompt, **self._fields(row.example, *scores))
            for row, *scores in zip(self._rows, before, after, strict=True)
        ]
        publish_predictions(attempt, choices)
        # A new head chooses at random before step 1, so it is compared with a guess and not with itself.
        guesses = self._scores_of_a_guess() if self._is_new_head else None
        return summarize_choices(choices, self._label_results(before, after), guesses)

    @abstractmethod
    def _fields(self, example: int, before: SequenceScores, after: SequenceScores) -> dict[str, Any]:
        """Returns the fields of `Choice` that follow from one example's scores."""

    @abstractmethod
    def _scores_of_a_guess(self) -> list[float]:
        """Returns the expected score on each row of the best guess that does not read the row."""

    def _label_results(self, before: SequenceScores, after: SequenceScores) -> LabelResults | None:
        return None


def held_out_choices(prepared: Prepared) -> HeldOutChoices:
    return _ChosenLabels(prepared) if prepared.labels else _ChosenAnswers(prepared)


class _ChosenLabels(HeldOutChoices):
    def __init__(self, prepared: Prepared) -> None:
        labels, classes = prepared.labels, prepared.eval.classes if prepared.eval else None
        assert labels is not None
        assert classes is not None
        super().__init__(prepared)
        self._names = classes.names
        self._outputs = classes.outputs
        self._multi_label = labels.multi_label
        self._expected = [classes[row.example] for row in self._rows]
        self._trained = prepared.train.classes

    def metrics(self, scores: SequenceScores) -> dict[str, float]:
        chosen = self._chosen(scores)
        return {
            "accuracy": fmean(own == expected for own, expected in zip(chosen, self._expected, strict=True)),
            "macroF1": macro_f1(self._expected, chosen, range(self._outputs) if self._multi_label else ()),
        }

    def _fields(self, example: int, before: SequenceScores, after: SequenceScores) -> dict[str, Any]:
        earlier, chosen = (predicted_labels(own[0], multi_label=self._multi_label) for own in (before, after))
        expected = self._expected[example]

        def shown(values: list[Any]) -> Any:
            return values if self._multi_label else values[0]

        names = {"expected": expected, "before": earlier, "answer": chosen}
        return {key: shown([self._names[label] for label in labels]) for key, labels in names.items()} | {
            "score": tuple(chosen) == expected,
            "score_before": tuple(earlier) == expected,
            "probability": shown(list(chosen.values())),
        }

    def _scores_of_a_guess(self) -> list[float]:
        assert self._trained is not None
        guess = self._trained.most_common()
        return [float(expected == guess) for expected in self._expected]

    def _label_results(self, before: SequenceScores, after: SequenceScores) -> LabelResults:
        chosen = self._chosen(before), self._chosen(after)
        return chosen_label_results(self._names, self._expected, *chosen, multi_label=self._multi_label)

    def _chosen(self, scores: SequenceScores) -> list[tuple[int, ...]]:
        return [tuple(predicted_labels(own[0], multi_label=self._multi_label)) for own in scores]


class _ChosenAnswers(HeldOutChoices):
    def metrics(self, scores: SequenceScores) -> dict[str, float]:
        return {"accuracy": float((scores[:, 0, 0] > scores[:, 1, 0]).mean())}

    def _fields(self, example: int, before: SequenceScores, after: SequenceScores) -> dict[str, Any]:
        earlier, answer = _preferred(*before[:, 0]), _preferred(*after[:, 0])
        scores = {"score": answer == "chosen", "score_before": earlier == "chosen", "rewards": after[:, 0].tolist()}
        return {"expected": "chosen", "before": earlier, "answer": answer, **scores}

    def _scores_of_a_guess(self) -> list[float]:
        return [0.5] * len(self._rows)


def _preferred(chosen: float, rejected: float) -> str:
    return "chosen" if chosen > rejected else "rejected" if rejected > chosen else "neither"
