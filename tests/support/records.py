"""Builders for what a run leaves in its output, for tests that train nothing."""

from datetime import UTC, datetime

from finetune_api.facts import DataFacts, Facts
from finetune_api.metrics import HIGHEST_SCORE
from finetune_api.progress import RuntimeReport
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.monitoring.report.tables import Run
from finetune_trainer.output.answer_summary import summarize_answers
from finetune_trainer.output.metrics import StepMetrics
from finetune_trainer.output.predictions import Prediction
from finetune_trainer.output.record import AttemptStart, RunRecord, resolved_spec
from support.placement import llama

FACTS = Facts(
    model=llama(
        layers=2, hidden=48, intermediate=64, heads=3, key_value_heads=1, vocabulary=512, tied=True, context=None
    ),
    data=DataFacts(format="chat", rows=9, examples=8, dropped=1, truncated=0, tokens=80, trained_tokens=40, longest=12),
)


def job_spec(**sections):
    uris = {"model": {"uri": "hf://owner/base"}, "dataset": {"uri": "pvc://data/rows.jsonl"}, "output": {"uri": "out"}}
    return FineTuneJobSpec.model_validate(uris | sections)


def step_metrics(step, **fields):
    defaults = {"loss": 3 / step, "grad_norm": 1.0, "learning_rate": 1e-4, "tokens": 100, "trained_tokens": 50}
    return StepMetrics(step=step, tokens_per_second=1000.0, **defaults | fields)


def run_record(spec=None, **fields):
    defaults = {
        "name": "job",
        "spec": resolved_spec(spec or job_spec()),
        "model_commit": None,
        "model_hash": "weights",
        "data_hash": "rows",
        "facts": FACTS,
        "versions": {"torch": "2.13.0"},
        "plan": {"vendor": "cpu", "reasons": ["no GPU was asked for"]},
        "runtime": RuntimeReport(attention="sdpa"),
        "patches": [],
        "total_steps": 4,
        "eval_loss_before": None,
        "starts": [AttemptStart(attempt=1, time=datetime(2026, 1, 1, tzinfo=UTC), from_step=0, hardware="1 x CPU")],
    }
    return RunRecord(**defaults | fields)


def prediction(expected, before, answer, **fields):
    """A row as exact-match grades it."""
    score, score_before = float(answer == expected), float(before == expected)
    defaults = {"file": "rows.jsonl", "line": 1, "prompt": "Which?", "truncated": False, "score_before": score_before}
    defaults |= {"score": score, "scores": {"exact-match": fields.get("score", score)}}
    return Prediction(expected=expected, before=before, answer=answer, **defaults | fields)


def graded_run(predictions, steps=1, images=(), **fields):
    """A finished run with these predictions, whose held-out loss fell from 2 to 1.5."""
    answers = summarize_answers(predictions, lambda _: images)
    dataset = {"uri": "pvc://data/rows.jsonl", "evalFraction": 0.1}
    defaults = {
        "spec": job_spec(dataset=dataset, graders=[{"builtin": "exact-match"}], training={"maxSteps": steps}),
        "facts": FACTS.model_copy(update={"data": FACTS.data.model_copy(update={"dropped": 0})}),
        "total_steps": steps,
        "eval_loss_before": 2.0,
        "eval_metrics_before": {"evalScore": answers.score.mean_before},
        "best_metric": HIGHEST_SCORE,
        "answers": answers,
        "export": {},
    }
    history = [step_metrics(step + 1, eval_loss=1.5, evalScore=answers.score.mean) for step in range(steps)]
    return Run(run_record(**defaults | fields), history)


def write_run(output, record, history):
    output.mkdir(parents=True, exist_ok=True)
    (output / "run.json").write_bytes(record.to_bytes())
    (output / "metrics.jsonl").write_bytes(b"".join(step.to_line() for step in history))
    return output
