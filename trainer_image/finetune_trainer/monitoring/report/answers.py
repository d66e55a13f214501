"""The words and figures with which the report shows held-out answers. answers.html.jinja lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass

from finetune_api.progress import ScoreReport
from finetune_trainer.output.answer_summary import AnswerSummary
from finetune_trainer.output.label_results import LabelResult, LabelResults, f1

FEW_LABELS = 15
"""With more labels, the rest of their table is folded away and the confusion table has small cells."""
MAX_CONFUSION_LABELS = 200
"""With more labels, the confusion table could not be read, and would make the page many megabytes large."""
_NO_LABEL = "(no\u00a0label)"
_LISTED_MISTAKES = 2


@dataclass(frozen=True)
class LabelRow:
    label: str
    support: int
    recall: tuple[str, str]
    """The figure before training and after."""
    precision: tuple[str, str]
    f1: str
    mistakes: str


@dataclass(frozen=True)
class ConfusionCell:
    answer: str
    count: int
    percent: int
    """The cell's share of its row."""
    is_right: bool


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def score_words(score: float | None, error: str | None, report: ScoreReport) -> str:
    if score is None:
        return "a grader failed" if error else "no grader applied"
    if report.right is None:
        return f"score {number(score)}"
    return "right" if score else "wrong"


def shade(score: float | None, other: float | None, report: ScoreReport) -> str:
    """Returns the CSS class of an answer: by whether it is right, or else by how it compares with the other answer."""
    if score is not None and report.right is not None:
        return "good" if score else "bad"
    if score is None or other is None or score == other:
        return ""
    return "good" if score > other else "bad"


def has_before(summary: AnswerSummary, total_steps: int) -> bool:
    """Whether the answers before training are worth showing. Those of a new head are random."""
    return total_steps > 0 and summary.score.mean_by_guessing is None


def grading_note(summary: AnswerSummary, trained: bool) -> str:
    means = ", ".join(
        f"{name} {number(result.mean)}" + ("" if result.rows == summary.score.rows else f" (on {result.rows:,} rows)")
        for name, result in summary.graders.items()
    )
    sentences = [f"Each grader's mean: {means}."] if means else []
    if trained and (p_value := summary.score.p_value) is not None:
        test = "a paired permutation test" if summary.score.right is None else "McNemar's exact test"
        result = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
        changes = f"The score rose on {summary.better.count:,} of the rows and fell on {summary.worse.count:,}"
        sentences.append(f"{changes}, for which {test} gives {result}. Above 0.05, a difference is within chance.")
    return " ".join([*sentences, "Every answer is in predictions.jsonl."])


def label_rows(results: LabelResults, trained: bool) -> list[LabelRow]:
    """Returns a row for each label, with the lowest recall first. Labels that no row expects come last."""

    def row(result: LabelResult) -> LabelRow:
        counts = {results.labels[index].label: count for index, count in result.confusions.items()}
        mistakes = sorted([*counts.items(), (_NO_LABEL, result.invented)], key=lambda mistake: -mistake[1])
        return LabelRow(
            label=result.label,
            support=result.support,
            recall=(_share(result.right_before, result.support), _share(result.right, result.support)),
            precision=(_share(result.right_before, result.answered_before), _share(result.right, result.answered)),
            f1=f"{f1(result.right, result.support, result.answered):.2f}",
            mistakes=", ".join(
                f"{label}\u00a0\u00d7{count:,}" for label, count in mistakes[:_LISTED_MISTAKES] if count
            ),
        )

    def rank(result: LabelResult) -> tuple[bool, float, int]:
        return not result.support, result.right / max(result.support, 1), -result.support

    return [row(result) for result in sorted(results.labels, key=rank) if result.answered or result.support or trained]


def invented_sentence(results: LabelResults, rows: int, trained: bool) -> str:
    verb = "is" if results.invented == 1 else "are"
    before = f", against {results.invented_before:,} before" if trained else ""
    if results.includes_trained_labels:
        return f"{results.invented:,} of {rows:,} answers {verb} no label of the training or held-out rows{before}."
    limit = "A real label that no held-out row has is counted here too."
    return f"{results.invented:,} of {rows:,} answers {verb} no label of the held-out rows{before}. {limit}"


def confusion_columns(results: LabelResults) -> list[str]:
    return [*(result.label for result in results.labels), *([] if results.head == "single-label" else [_NO_LABEL])]


def confusion_note(results: LabelResults) -> str:
    note = "Each row is an expected label, and each column is what the model answered."
    several = " A label that was missed counts under each label that its row got wrongly, or else under (no label)."
    return note + several if results.head == "multi-label" else note


def confusion_rows(results: LabelResults) -> Iterator[tuple[str, list[ConfusionCell | None]]]:
    """Yields each expected label with its cells, of which the empty ones are None."""
    columns = confusion_columns(results)
    for own, result in enumerate(results.labels):
        counts = result.confusions | {own: result.right, len(results.labels): result.invented}
        cells = [
            ConfusionCell(answer, count, round(100 * count / result.support), index == own)
            if (count := counts.get(index))
            else None
            for index, answer in enumerate(columns)
        ]
        if result.support:
            yield result.label, cells


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
