"""What run.json keeps of the held-out answers, and who owns predictions.jsonl."""

import base64
import io
import itertools

import numpy as np
import pytest
from PIL import Image
from upath import UPath

from finetune_trainer.output.answer_summary import summarize_answers
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.foreign_files import publish_predictions
from finetune_trainer.output.predictions import predictions_file
from finetune_trainer.output.significance import paired_p_value
from support.commands import finetune
from support.records import graded_run, prediction, write_run


def summary(rows, trained=()):
    return summarize_answers(rows, lambda _: [], trained)


@pytest.mark.parametrize(
    ("differences", "expected", "tolerance"),
    [
        # The expected values are those of SciPy's binomtest and of its exhaustive permutation_test.
        # The last is sampled, and its tolerance is four standard errors.
        ([0, 0], 1, 0),
        ([1] * 5 + [0] * 19, 0.0625, 1e-12),
        ([-2] * 6, 0.03125, 1e-12),
        ([1] * 9 + [-1] * 2, 0.0654296875, 1e-12),
        ([-0.7, 1.3, -1.9, 2.1, -0.4, 0.7, 0.2, 1.9], 0.453125, 0),
        ([2.1, 1.1, 0.2, -0.5, -0.3, 2.1, 0.5, -0.2, 0.6, 2.5, 0.5, 1, 0.7, -0.7, 0.1, 0.2, 1], 0.0101013, 0.004),
    ],
)
def test_the_p_value_matches_scipy(differences, expected, tolerance):
    assert paired_p_value(differences) == pytest.approx(expected, abs=tolerance)
    assert paired_p_value(differences) == paired_p_value(differences)


@pytest.mark.parametrize(
    ("scores", "score", "before", "right"),
    [
        ({"a": 1}, 0.5, 0.5, (2, 2)),
        ({"a": 1, "b": 1}, 2, 0, (2, 0)),
        ({"a": 1, "b": None}, 1, 0, (2, 0)),
        ({"a": 0}, 0, 1, (0, 2)),
        ({"a": 0, "b": 1}, 1, 0, (None, None)),
        ({"a": 1, "b": 1}, 2, 1, (None, None)),
        ({"a": 0, "b": 0}, 0, 1, (None, None)),
        ({"a": 0.5}, 0.5, 0, (None, None)),
        ({"a": 1}, -1, 0, (None, None)),
    ],
)
def test_an_answer_is_right_only_with_the_full_mark(scores, score, before, right):
    report = summary([prediction("a", "b", "c", scores=scores, score=score, score_before=before)] * 2).score
    assert (report.right, report.right_before) == right


def test_a_row_without_a_score_is_counted_and_left_out_of_the_test():
    failed = prediction("a", "a", "b", score=None, error="boom", line=9)
    answers = summary([failed, *[prediction("a", "b", "a")] * 6])

    assert (answers.score.rows, answers.score.graded, answers.score.failures, answers.score.mean) == (7, 6, 1, 1)
    assert (answers.score.within_chance, answers.worse.count, answers.worst.count) == (False, 0, 0)
    assert [(row.line, row.error) for row in answers.failed.rows] == [(9, "boom")]


def test_labels_are_counted_before_and_after():
    rows = [("a", "b", "a"), ("a", "a", " a\n"), ("a", "x", "b"), ("b", "b", "c"), ("b", "b", "x"), ("b", "a", "x")]
    labels = summary([prediction(*row) for row in rows], trained=["a", "c", "d"]).labels

    counts = [(r.label, r.support, r.right, r.right_before, r.answered, r.answered_before) for r in labels.labels]
    assert counts == [("a", 3, 2, 1, 2, 2), ("b", 3, 0, 2, 1, 3), ("c", 0, 0, 0, 1, 0)]
    assert [(result.confusions, result.invented) for result in labels.labels] == [({1: 1}, 0), ({2: 1}, 2), ({}, 0)]
    assert (labels.invented, labels.invented_before, labels.includes_trained_labels) == (2, 1, True)
    assert summary([prediction(*row) for row in rows], trained=map(str, itertools.count())).labels.invented == 3


def test_free_text_and_answers_found_inside_a_longer_text_have_no_labels():
    assert summary([prediction(f"Answer {number}", "", "") for number in range(20)]).labels is None
    assert summary([prediction(digit, "", f"It is {digit}.", score=1) for digit in "1212"]).labels is None


def test_the_summary_is_bounded_whatever_the_rows():
    file, noise = io.BytesIO(), np.random.RandomState(0).randint(256, size=(240, 320, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file, "JPEG", comment=b"x" * 60_000)
    long = "\u8a9e" * 3000
    scores = itertools.product([0, 0.5, 1, None], [0, 1], range(25))
    texts = {"prompt": [{"role": "user", "content": long}], "file": long}
    rows = [prediction(long, long, long, score=s, score_before=b, error=long, **texts) for s, b, _ in scores]
    record = graded_run(rows, images=[file.getvalue()] * 5).record

    assert len(record.to_bytes()) < 500_000
    pictures = record.answers.worst.rows[0].pictures
    assert (pictures.count, len(pictures.thumbnails)) == (5, 4)
    width, height = Image.open(io.BytesIO(base64.b64decode(pictures.thumbnails[0]))).size
    assert width > height > 32


@pytest.fixture
def attempt(tmp_path):
    attempt = OutputAttempt(UPath(tmp_path / "out"), 1)
    attempt.holder_path.parent.mkdir(parents=True)
    attempt.holder_path.touch()
    return attempt


def test_only_the_runs_own_predictions_are_overwritten(attempt):
    first, second = [prediction("a", "b", "a")], [prediction("a", "b", "b")]
    file, kept = attempt.output / "predictions.jsonl", attempt.output / "replaced/attempt-1"
    file.write_bytes(predictions_file(second))  # A user has copied it from another run.

    publish_predictions(attempt, first)
    publish_predictions(attempt, first)
    write_run(attempt.output, graded_run(first).record, [])
    publish_predictions(attempt, second)

    assert [path.read_bytes() for path in (file, *kept.iterdir())] == [predictions_file(second)] * 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_rm_deletes_the_predictions_unless_they_were_edited(tmp_path, is_edited):
    rows = [prediction("a", "b", "a")]
    file = write_run(tmp_path / "out", graded_run(rows).record, []) / "predictions.jsonl"
    file.write_bytes(predictions_file(rows * (1 + is_edited)))

    assert (finetune("rm", file.parent, "--yes").code, file.exists()) == (0, is_edited)
