"""Whether a run has helped, in the words that the status, the log, the report and the model card all use."""

from finetune_api.facts import Facts
from finetune_api.metrics import LOWEST_LOSS, metric_format, metric_label
from finetune_api.progress import StepProgress

_ENDINGS = {"stop": "It was stopped", "earlyStoppingPatience": "It stopped early"}


def is_worse(progress: StepProgress) -> bool:
    """Returns whether the deciding held-out metric is worse than that of the model that the run started from."""
    metric = progress.best_metric
    before, after = _before_and_after(progress)
    return before is not None and after is not None and metric.cost(after) > metric.cost(before)


def verdict(progress: StepProgress, facts: Facts | None) -> str | None:
    return " ".join(filter(None, (held_out_verdict(progress), omission_summary(facts)))) or None


def omission_summary(facts: Facts | None) -> str | None:
    """Returns a sentence on how many rows were dropped and how many examples were truncated, or None if none were."""
    if facts is None:
        return None
    data, parts = facts.data, []
    if data.dropped:
        parts.append(f"{data.dropped:,} of {data.rows:,} rows {'was' if data.dropped == 1 else 'were'} dropped")
    if data.truncated:
        were = "was" if data.truncated == 1 else "were"
        parts.append(f"{data.truncated:,} of {data.examples:,} examples {were} truncated at maxLength")
    return f"{', and '.join(parts)}." if parts else None


def held_out_verdict(progress: StepProgress) -> str | None:
    """Returns one sentence, or None if the deciding metric was not measured both before and after."""
    before, after = _before_and_after(progress)
    if before is None or after is None:
        return None
    name = progress.best_metric.name
    verb = "went" if after == before else "rose" if after > before else "fell"
    change = f"{metric_label(name)} {verb} from {_number(name, before)} to {_number(name, after)}{_accuracy(progress)}"
    if is_worse(progress):
        return f"The result is worse than its base: the {change}."
    if after == before:
        return f"The result is no better than its base: the {change}."
    return f"The {change}."


def ending_summary(progress: StepProgress) -> str | None:
    """Returns sentences that say which step was exported and why, or None if it is the last step of a full run."""
    sentences = []
    if progress.ended_by:
        how = _ENDINGS.get(progress.ended_by, "It ended")
        sentences.append(f"{how} at step {progress.step:,} of {progress.total_steps:,}.")
    if progress.exported_step not in (None, progress.step):
        metric = progress.best_metric
        best = f"{'highest' if metric.higher_is_better else 'lowest'} {metric_label(metric.name)}"
        sentences.append(f"The export is from step {progress.exported_step:,}, which had the {best}.")
    return " ".join(sentences) or None


def _before_and_after(progress: StepProgress) -> tuple[float | None, float | None]:
    name = progress.best_metric.name
    if name == LOWEST_LOSS.name:
        return progress.eval_loss_before, progress.eval_loss
    return (progress.eval_metrics_before or {}).get(name), (progress.eval_metrics or {}).get(name)


def _accuracy(progress: StepProgress) -> str:
    """Returns a clause about held-out accuracy, or an empty string if none was measured.

    Free text hardly ever matches exactly, so token accuracy is given when exact match is 0 before and after.
    """
    if clause := progress.reward_clause():
        return f", and {clause}"
    before, after = progress.eval_exact_match_before, progress.eval_exact_match
    if before is not None and after is not None and (before or after):
        return f", and {after:.1%} of held-out examples match exactly, against {before:.1%} before"
    before, after = progress.eval_token_accuracy_before, progress.eval_token_accuracy
    if before is not None and after is not None:
        return f", and {after:.1%} of held-out tokens are the model's top-1 prediction, against {before:.1%} before"
    return ""


def _number(name: str, value: float) -> str:
    if name != LOWEST_LOSS.name:
        return format(value, metric_format(name))
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"
