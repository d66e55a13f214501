"""The metrics, the results for each label and the verdict of a model that chooses labels."""

import pytest

from finetune_api.metrics import HIGHEST_ACCURACY
from finetune_api.progress import StepProgress
from finetune_api.verdict import is_worse, short_score, verdict
from finetune_trainer.monitoring.report.answers import confusion_columns, confusion_rows
from finetune_trainer.output.answer_summary import summarize_choices
from finetune_trainer.output.label_results import chosen_label_results, macro_f1
from finetune_trainer.output.predictions import Choice


def test_macro_f1_is_that_of_scikit_learn():
    """The cases and their results are from the documentation of `sklearn.metrics.f1_score`."""
    assert macro_f1([[0], [1], [2], [0], [1], [2]], [[0], [2], [1], [0], [0], [1]], ()) == pytest.approx(0.8 / 3)
    assert macro_f1([[], [0, 1, 2], [1, 2]], [[], [0, 1, 2], [0, 1]], range(3)) == pytest.approx(
        (2 / 3 + 1 + 2 / 3) / 3
    )


def test_macro_f1_counts_a_label_that_is_only_chosen_and_those_that_it_is_given():
    assert macro_f1([[0], [0]], [[0], [5]], ()) == pytest.approx(1 / 3)
    assert macro_f1([[0]], [[0]], range(2)) == 0.5


def test_with_several_labels_a_missed_one_counts_under_each_wrong_one():
    expected, chosen = [[0], [0, 1], [0]], [[1, 2], [1], [0]]
    results = chosen_label_results(["a", "b", "c", "unused"], expected, chosen, chosen, multi_label=True)

    assert confusion_columns(results) == ["a", "b", "c", "(no\u00a0label)"]
    counts = {label: [cell.count if cell else 0 for cell in cells] for label, cells in confusion_rows(results)}
    assert counts == {"a": [1, 1, 1, 1], "b": [0, 1, 0, 0]}


def progress_of(right, right_before, right_by_guessing):
    def choice(row):
        scores = {"score": row < right, "score_before": row < right_before}
        return Choice(file="rows.csv", line=row, prompt="Text", expected="a", before="a", answer="a", **scores)

    guesses = None if right_by_guessing is None else [float(row < right_by_guessing) for row in range(20)]
    return StepProgress(
        step=5,
        total_steps=5,
        best_metric=HIGHEST_ACCURACY,
        eval_metrics={"evalAccuracy": right / 20, "evalMacroF1": 0.5},
        eval_metrics_before={"evalAccuracy": right_before / 20},
        score=summarize_choices(list(map(choice, range(20))), None, guesses).score,
    )


@pytest.mark.parametrize(
    ("right", "before", "guessed", "ending", "worse"),
    [
        (
            18,
            19,
            10,
            "(18 of 20), and the macro F1 is 0.500. Always answering the most common label gets 50.0%.",
            False,
        ),
        (12, 0, 10, "gets 50.0%, and the difference is within chance.", False),
        (18, 2, 18, "That is no better than always answering the most common label, which gets 90.0%.", False),
        (10, 2, 18, "That is worse than always answering the most common label, which gets 90.0%.", True),
        (18, 10, None, "90.0% (18 of 20), against 50.0% before, and the macro F1 is 0.500.", False),
        (10, 18, None, "The result is worse than its base.", True),
    ],
)
def test_a_new_head_is_compared_with_guessing_and_a_trained_one_with_itself(right, before, guessed, ending, worse):
    progress = progress_of(right, before, guessed)

    assert verdict(progress, None).endswith(ending)
    assert is_worse(progress) == worse


def test_the_score_column_has_the_accuracy_while_the_job_runs():
    assert short_score(progress_of(18, 2, 10).model_copy(update={"score": None})) == "90.0%"
