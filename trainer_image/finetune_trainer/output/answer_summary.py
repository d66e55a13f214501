"""What run.json keeps of the held-out answers. Its size is bounded, whatever the number and length of the rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from finetune_api.base import ApiModel
from finetune_api.printable import shortened
from finetune_api.progress import ScoreReport
from finetune_trainer.output.files import Digest
from finetune_trainer.output.label_results import LabelResults, label_results
from finetune_trainer.output.predictions import Choice, Prediction, predictions_file
from finetune_trainer.output.significance import SIGNIFICANCE_LEVEL, paired_p_value
from finetune_trainer.output.thumbnails import Pictures, pictures_of

_ROWS_PER_GROUP = 5
_PROMPT_LENGTH = 1200
_ANSWER_LENGTH = 800
_NOTE_LENGTH = 300


class AnsweredRow(Prediction):
    """A prediction as the report shows it, with its prompt as text and the middle of each long text cut out."""

    prompt: str
    pictures: Pictures | None = None


class RowGroup(ApiModel):
    count: int
    rows: list[AnsweredRow]
    """The few rows of the group that the report shows."""


class GraderMean(ApiModel):
    mean: float | None
    rows: int
    """The number of rows for which the grader gave a result."""


class AnswerSummary(ApiModel):
    score: ScoreReport
    graders: dict[str, GraderMean]
    """The mean of each grader. A model that generates nothing has no graders."""
    better: RowGroup
    """The rows whose score rose, with the largest gain first."""
    worse: RowGroup
    """The rows whose score fell, with the largest loss first."""
    worst: RowGroup
    """The wrong rows, or all graded rows if scores are not right or wrong, with the lowest score first. It shows none
    of the rows that `better` or `worse` shows.
    """
    failed: RowGroup
    """The rows on which a grader failed, before training or after."""
    labels: LabelResults | None = None
    predictions: Digest
    """The digest of predictions.jsonl, which tells it from a user's file of that name."""


def summarize_answers(
    predictions: Sequence[Prediction],
    images_of: Callable[[int], Sequence[bytes]],
    trained_answers: Iterable[str] = (),
) -> AnswerSummary:
    """Summarizes the predictions. `images_of(i)` returns the image files of row i.

    `trained_answers` tell an invented label from a real one that no held-out row has. They are read only as long as
    they look like labels.
    """
    changes = _changes(predictions)
    score = _score_report(predictions, list(changes.values()))
    # Graders such as `number` find the expected answer inside a longer text, which is then not an invented label.
    right_as_text = sum(
        bool(row.score) and row.answer.strip() != (row.expected or "").strip() for row in predictions if score.right
    )
    answers_are_bare = right_as_text <= (score.right or 0) / 2
    labels = label_results(predictions, trained_answers) if answers_are_bare else None
    return _summary(predictions, images_of, score, changes, labels, predictions_file(predictions))


def summarize_choices(
    choices: Sequence[Choice], labels: LabelResults | None, guesses: Sequence[float] | None
) -> AnswerSummary:
    """`guesses` has the score of a guess on each row, if the choices are to be compared with that and not `before`."""
    predictions = [choice.as_text() for choice in choices]
    changes = _changes(predictions) if guesses is None else {}
    if guesses is None:
        score = _score_report(predictions, list(changes.values()))
    else:
        gains = [choice.score - guess for choice, guess in zip(choices, guesses, strict=True)]
        score = _score_report(predictions, gains).model_copy(update={"mean_by_guessing": fmean(guesses)})
    return _summary(predictions, lambda _: (), score, changes, labels, predictions_file(choices))


def _changes(predictions: Sequence[Prediction]) -> dict[int, float]:
    scores = ((index, row.score_before, row.score) for index, row in enumerate(predictions))
    return {index: after - before for index, before, after in scores if before is not None and after is not None}


def _summary(
    predictions: Sequence[Prediction],
    images_of: Callable[[int], Sequence[bytes]],
    score: ScoreReport,
    changes: Mapping[int, float],
    labels: LabelResults | None,
    file: bytes,
) -> AnswerSummary:
    scores = {index: row.score for index, row in enumerate(predictions) if row.score is not None}

    def group(ranks: Mapping[int, float], without: Sequence[int] = ()) -> tuple[RowGroup, list[int]]:
        shown = _lowest({index: rank for index, rank in ranks.items() if index not in without}, predictions)
        return RowGroup(count=len(ranks), rows=[_answered_row(predictions[i], images_of(i)) for i in shown]), shown

    better, shown_better = group({index: -change for index, change in changes.items() if change > 0})
    worse, shown_worse = group({index: change for index, change in changes.items() if change < 0})
    imperfect = {index: value for index, value in scores.items() if score.right is None or not value}
    worst, _ = group(imperfect, without=[*shown_better, *shown_worse])
    failed, _ = group({i: 0 if row.error else 1 for i, row in enumerate(predictions) if row.error or row.error_before})
    return AnswerSummary(
        score=score,
        graders=_grader_means(predictions),
        better=better,
        worse=worse,
        worst=worst,
        failed=failed,
        labels=labels,
        predictions=Digest(size=len(file), sha256=hashlib.sha256(file).hexdigest()),
    )


def _score_report(predictions: Sequence[Prediction], changes: Sequence[float]) -> ScoreReport:
    after = [row.score for row in predictions if row.score is not None]
    before = [row.score_before for row in predictions if row.score_before is not None]
    full_mark = _full_mark(predictions)
    is_right_or_wrong = {*after, *before} <= {0, full_mark}
    p_value = paired_p_value(changes) if changes else None
    return ScoreReport(
        rows=len(predictions),
        graded=len(after),
        graded_before=len(before),
        mean=fmean(after) if after else None,
        mean_before=fmean(before) if before else None,
        right=sum(map(bool, after)) if is_right_or_wrong else None,
        right_before=sum(map(bool, before)) if is_right_or_wrong else None,
        failures=sum(row.error is not None for row in predictions),
        failures_before=sum(row.error_before is not None for row in predictions),
        truncated=sum(row.truncated for row in predictions),
        p_value=p_value,
        within_chance=None if p_value is None else p_value > SIGNIFICANCE_LEVEL,
    )


def _full_mark(predictions: Sequence[Prediction]) -> float | None:
    """Returns the score of an answer to which every grader that applies gives 1, or None if that is not known.

    The highest score would not do, since an answer that satisfies only one of two graders is not right.
    """
    marks = set()
    for row in predictions:
        if row.score:
            if row.score < 0 or not set(row.scores.values()) <= {1, None}:
                return None
            marks.add(row.score)
    if not marks and all(len(row.scores) <= 1 for row in predictions):
        return 1
    return marks.pop() if len(marks) == 1 else None


def _grader_means(predictions: Sequence[Prediction]) -> dict[str, GraderMean]:
    means = {}
    for name in dict.fromkeys(name for row in predictions for name in row.scores):
        results = [result for row in predictions if (result := row.scores.get(name)) is not None]
        means[name] = GraderMean(mean=fmean(results) if results else None, rows=len(results))
    return means


def _lowest(ranks: Mapping[int, float], predictions: Sequence[Prediction]) -> list[int]:
    """Returns the rows of the lowest rank.

    Among equals it prefers rows with different expected answers, because a file is often sorted by label.
    """
    seen: Counter[tuple[float, str | None]] = Counter()
    order = []
    for index, rank in ranks.items():
        seen[rank, predictions[index].expected] += 1
        order.append((rank, seen[rank, predictions[index].expected], index))
    return [index for *_, index in sorted(order)[:_ROWS_PER_GROUP]]


def _answered_row(prediction: Prediction, images: Sequence[bytes]) -> AnsweredRow:
    fields = dict(prediction)
    if not isinstance(prediction.prompt, str):
        fields["prompt"] = "\n".join(map(message_text, prediction.prompt))
    limits = {"prompt": _PROMPT_LENGTH} | dict.fromkeys(("expected", "before", "answer"), _ANSWER_LENGTH)
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = shortened(value, limits.get(name, _NOTE_LENGTH))
    return AnsweredRow(**fields, pictures=pictures_of(images))


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = " ".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return " ".join(filter(None, (f"{message.get('role')}:", str(content), calls)))
