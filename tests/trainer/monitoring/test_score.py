"""The score in the verdict, and in everything that shows it."""

import io
import json
import re
import subprocess
import sys

import pytest
from PIL import Image

from finetune_api.outcome import Outcome
from finetune_api.progress import CheckpointReport, Progress, RuntimeReport, RunWarning, StepProgress
from finetune_api.verdict import is_worse, verdict
from finetune_cli.cluster.display import Display
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.report.page import render_report
from finetune_trainer.monitoring.report.tables import Run
from finetune_trainer.monitoring.server import _ProgressCollector
from finetune_trainer.output.export.card import Usage, model_card
from finetune_trainer.output.metrics import HeldOutMetrics
from finetune_trainer.output.thumbnails import pictures_of
from finetune_trainer.output.worst_examples import WorstExample
from support.commands import finetune
from support.placement import QWEN3_30B, with_data
from support.records import graded_run, prediction, run_record, step_metrics, write_run

GAIN, FALL = prediction("yes", "no", "yes"), prediction("no", "no", "yes")
RIGHT, WRONG = prediction("no", "no", "no"), prediction("yes", "maybe", "maybe")
FAILED = prediction("yes", "no", "yes", score=None, error="boom")
TRUNCATED = prediction("yes", "no", "ye", truncated=True)
CLASSIFIER = [GAIN] * 15 + [RIGHT] * 3 + [WRONG] * 6
TIED = {"rewardAccuracy": 0.0, "rewardMargin": 0.0}


def picture():
    file = io.BytesIO()
    Image.new("RGB", (300, 200), "red").save(file, "PNG")
    return file.getvalue()


def watched(progress):
    stream, status = io.StringIO(), {"phase": "Running", "summary": {"step": "1/1"}, "progress": progress.to_wire()}
    Display(stream).show({"metadata": {"name": "job"}, "status": status})
    return stream.getvalue()


def card_of(run):
    return model_card(run.record, run.history, Usage("AutoModelForCausalLM"), run.progress()).decode()


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (CLASSIFIER, "18 of 24 right, against 3 before."),
        ([GAIN] * 5, "5 of 5 right, against 0 before. The difference is within chance."),
        ([FALL] * 5, "0 of 5 right, against 5 before. The difference is within chance."),
        ([FALL] * 6, "0 of 6 right, against 6 before. The result is worse than its base."),
        (
            [GAIN, FALL],
            "1 of 2 right, against 1 before. The result is no better than its base: any difference is within chance.",
        ),
        (
            [prediction("a", "b", "c", score=0.625, score_before=-0.5)] * 6,
            "The mean score on 6 held-out rows is 0.625, against -0.5 before.",
        ),
        (
            [*CLASSIFIER, FAILED],
            "18 of 24 right, against 3 of 25 before. 1 of 25 rows could not be graded: a grader failed on 1 of them.",
        ),
        ([*CLASSIFIER, TRUNCATED], "18 of 25 right, against 3 before."),
        (
            [*CLASSIFIER, *[TRUNCATED] * 3],
            "18 of 27 right, against 3 before. 3 of 27 answers were truncated at the length limit; "
            "if answers need more tokens, raise generation.maxNewTokens.",
        ),
    ],
)
def test_the_verdict_leads_with_the_score(rows, words):
    run = graded_run(rows)
    assert verdict(run.progress(), run.record.facts) == f"{words} The held-out loss fell from 2 to 1.5."
    assert is_worse(run.progress()) == ("worse" in words)


def test_a_second_stage_is_compared_with_its_parent():
    run = graded_run([FALL] * 6)
    facts = run.record.facts.model_copy(update={"has_parent": True})
    assert "against 6 before this stage. The result is worse than its parent." in verdict(run.progress(), facts)
    by_loss = StepProgress(step=1, total_steps=1, eval_loss_before=1, eval_loss=2)
    assert verdict(by_loss, facts).startswith("The result is worse than its parent: ")


def test_a_run_under_way_has_only_mean_scores():
    progress = graded_run([FALL, RIGHT], answers=None, export=None).progress()
    assert "score fell from 1 to 0.5. That is worse than its base, but may be within chance." in verdict(progress, None)
    assert "step 1/1  score 0.5  " in watched(progress)


def test_a_job_of_no_steps_has_no_before_and_after(tmp_path):
    run = graded_run([RIGHT] * 18 + [WRONG] * 6, steps=0)
    output = write_run(tmp_path / "out", run.record, [])
    printed = finetune("report", output, "--html", tmp_path / "page.html").out

    assert printed.startswith("18 of 24 right. The held-out loss is 2. ")
    assert "18 of 24 right. " in finetune("ls", output).out
    assert "evaluation only  score 18/24" in watched(run.progress())
    page = (tmp_path / "page.html").read_text()
    assert "Confusion table" in page
    assert "before" not in (printed + page.partition("<body>")[2]).lower().replace(str(tmp_path).lower(), "")
    without_graders = Run(
        run_record(total_steps=0, eval_loss_before=2, eval_metrics_before={"evalExactMatch": 0.25}), []
    )
    words = "The held-out loss is 2, and 25.0% of held-out examples match exactly."
    assert verdict(without_graders.progress(), None) == words


def test_the_card_has_the_score_and_no_held_out_row():
    card = card_of(graded_run([prediction("secret", "secret 1", "secret", prompt="secret 2", file="secret 3")]))
    assert ("1 of 1 right, against 0 before." in card, "secret" in card) == (True, False)
    assert card.index("Held-out score") < card.index("Held-out loss")


def test_the_report_needs_neither_pillow_nor_numpy_and_keeps_text_as_text(tmp_path):
    markup = '"><script>\x1b[2J'
    texts = {"prompt": markup, "file": markup, "line": 77, "scores": {markup: 0, "other": 0}}
    rows = [prediction(markup, markup, f"{markup}!", error_before=markup, **texts), *CLASSIFIER]
    worst = WorstExample(
        loss=1, wrong_tokens=1, trained_tokens=1, spans=[], file="a.csv", line=5, pictures=pictures_of([picture()])
    )
    run = graded_run(rows, images=[picture()], worst_examples=[worst])
    write_run(tmp_path / "out", run.record, run.history)
    program = "import sys; sys.modules.update(PIL=None, numpy=None); import finetune_cli.__main__"
    command = [sys.executable, "-c", program, "report", tmp_path / "out", "--html", tmp_path / "page.html"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {"Right answers 4 of 25 18 of 25", "Answers outside held-out labels 6 7"} <= {
        " ".join(x.split()) for x in printed.split("\n")
    }
    page = (tmp_path / "page.html").read_text()
    assert not any(text in page + printed for text in ("<script", "\x1b"))
    assert all(text in page for text in ("&lt;script&gt;?[2J, line 77", "a.csv, line 5", "Grader failures"))
    groups = (run.record.answers.better, run.record.answers.worse, run.record.answers.worst, run.record.answers.failed)
    assert page.count('src="data:image/jpeg;base64,') == 1 + sum(len(group.rows) for group in groups)
    (summary,) = json.loads(finetune("report", tmp_path / "out", "-o", "json").out)["runs"]
    assert (summary["score"]["right"], summary["score"]["rightBefore"], summary["labels"]["invented"]) == (18, 4, 7)


def test_the_label_table_has_recall_and_precision():
    page = render_report([graded_run([*CLASSIFIER, FALL])])
    row = page.partition('<th scope="row">no</th>')[2].partition("</tr>")[0]
    cells = [cell.partition(">")[2].partition("<")[0] for cell in row.split("<td")[1:]]
    assert cells == ["4", "100%", "75%", "21%", "100%", "0.86", "yes\u00a0\u00d71"]


def test_an_outcome_with_sixteen_graders_keeps_its_score():
    progress = graded_run(CLASSIFIER).progress()
    means = {f"evalGrader{'Long' * 10}{number}": 1 / 3 for number in range(16)} | {"evalScore": 0.75}
    progress = progress.model_copy(update={"eval_metrics": means, "eval_metrics_before": means})
    runtime = RuntimeReport(attention="sdpa", notes=["note" * 75] * 2)
    whole = Progress(runtime=runtime, progress=progress, checkpoint=CheckpointReport(step=1, path="x" * 40))

    kept = Outcome.model_validate_json(Outcome(result="exported", progress=whole).to_message()).progress

    assert (kept.runtime, kept.progress.score) == (runtime, progress.score)
    assert kept.progress.eval_metrics_before["evalScore"] == kept.progress.eval_metrics["evalScore"] == 0.75


def test_pairs_that_all_tie_are_not_shown_as_an_accuracy_of_0(tmp_path):
    before, state = HeldOutMetrics.of(0.69, TIED), ProgressState()
    history = [step_metrics(1).with_named(TIED)]
    state.start(RuntimeReport(attention="sdpa"), 2, before, history)
    assert state.progress.progress.eval_reward_accuracy_before == state.progress.progress.reward_accuracy == 0
    assert "%" not in watched(state.progress.progress)
    assert not any("accuracy" in metric.name for metric in _ProgressCollector(state).collect())

    trained = {"rewardAccuracy": 0.875, "rewardMargin": 1}
    history.append(step_metrics(2).with_named(trained).with_held_out(HeldOutMetrics.of(0.5, trained)))
    run = Run(run_record(total_steps=2, eval_loss_before=before.loss, eval_metrics_before=before.named), history)
    printed = finetune("report", write_run(tmp_path, run.record, history)).out
    for text in (printed, card_of(run), render_report([run])):
        assert ("87.5%" in text, "0.0%" in text) == (True, False)
    assert "Held-out reward accuracy all tied 87.5%" in " ".join(printed.split())


def test_watch_leads_with_the_reward():
    metrics = {"tiedGroups": 0.25, "reward": 0.5, "graderFailures": 0}
    progress = StepProgress(step=1, total_steps=1, loss=0.1, reward=0.5, metrics=metrics, eval_metrics={"evalScore": 1})

    figures = re.split(r"\s\s+|, | · ", watched(progress).strip())

    assert [figure.split()[0] for figure in figures[-4:]] == ["reward", "score", "loss", "tied"]


def test_the_outcome_of_a_run_with_the_most_graders_keeps_its_reward_and_both_warnings():
    third, means = 1 / 3, [f"Grader{'X' * 48}{number}" for number in range(16)]
    own = ["reward", "answerLength", "truncatedAnswers", "tiedGroups", "entropy", "kl", "samplerGap", "graderFailures"]
    held_out = dict.fromkeys([f"eval{name}" for name in ("Score", "TruncatedAnswers", "GraderFailures", *means)], third)
    run = graded_run(CLASSIFIER)
    fields = {
        "metrics": dict.fromkeys([*own, *(f"g{name[1:]}" for name in means)], third),
        "eval_metrics": held_out,
        "eval_metrics_before": held_out,
        "warnings": [RunWarning(reason=reason, message="w" * 300) for reason in ("GroupsTied", "AnswersTruncated")],
    }
    steps = run.progress().model_copy(update=fields | dict.fromkeys(("reward", "first_reward", "loss"), third))
    runtime = RuntimeReport(
        attention="flash_attention_3", sampler="builtin", notes=["n" * 300] * 5, serving_note="s" * 300
    )
    facts = with_data(QWEN3_30B, 512)
    outcome = Outcome(result="exported", facts=facts, progress=Progress(runtime=runtime, progress=steps))

    kept = Outcome.model_validate_json(outcome.to_message())

    assert (kept.progress.progress.warnings, kept.facts) == (steps.warnings, facts)
    assert list(kept.progress.progress.metrics) == own
