"""Whether a run has helped, in the words that the status, the log, the report and the model card all use."""

from finetune_api.facts import Facts
from finetune_api.metrics import (
    GRADER_FAILURES,
    HIGHEST_ACCURACY,
    HIGHEST_SCORE,
    LOWEST_LOSS,
    MACRO_F1,
    PAIR_MARGIN,
    TRUNCATED_ANSWERS,
    metric_format,
    metric_label,
)
from finetune_api.progress import ScoreReport, StepProgress

_ENDINGS = {"stop": "It was stopped", "earlyStoppingPatience": "It stopped early"}
_MANY_TRUNCATED = 0.1
"""The share of truncated answers from which the verdict mentions them."""


def is_worse(progress: StepProgress) -> bool:
    """Returns whether the deciding held-out metric is worse than that of the model that the run started from.

    A fall of the score that is within chance does not count. A new head is compared with guessing.
    """
    score = progress.score
    if score and score.within_chance is not False:
        return False
    if score and score.mean is not None and score.mean_by_guessing is not None:
        return score.mean < score.mean_by_guessing
    metric = HIGHEST_SCORE if score else progress.best_metric
    before, after = _before_and_after(progress, metric.name)
    return before is not None and after is not None and metric.cost(after) > metric.cost(before)


def verdict(progress: StepProgress, facts: Facts | None) -> str | None:
    return _joined(reward_summary(progress), held_out_verdict(progress, facts), omission_summary(facts))


def reward_summary(progress: StepProgress) -> str | None:
    """Returns a sentence on the mean reward of the sampled answers, or None for a job that samples none."""
    if progress.reward is None:
        return None
    last = f"{progress.reward:.4g} in step {progress.step:,}"
    if progress.first_reward is None or progress.step == 1:
        return f"The mean reward was {last}."
    return f"The mean reward went from {progress.first_reward:.4g} in step 1 to {last}."


def omission_summary(facts: Facts | None) -> str | None:
    """Returns a sentence on how many rows were dropped and how many examples were truncated, or None if none were."""
    if facts is None:
        return None
    data, parts = facts.data, []
    if data.dropped:
        parts.append(f"{data.dropped:,} of {data.rows:,} rows {_was(data.dropped)} dropped")
    if data.truncated:
        examples = data.examples or data.eval_examples
        parts.append(f"{data.truncated:,} of {examples:,} examples {_was(data.truncated)} truncated at maxLength")
    return f"{', and '.join(parts)}." if parts else None


def held_out_verdict(progress: StepProgress, facts: Facts | None) -> str | None:
    """Returns what the held-out rows show, or None if the deciding metric was not measured both before and after."""
    has_parent = bool(facts and facts.has_parent)
    start = "its parent" if has_parent else "its base"
    if (progress.eval_metrics or {}).keys() & {MACRO_F1, PAIR_MARGIN}:
        return _joined(_choices(progress), _judged_choices(progress, start), _loss_sentence(progress, ""))
    if progress.score is None and progress.best_metric != HIGHEST_SCORE:
        return _comparison(progress, start) if progress.total_steps else _loss_sentence(progress, _accuracy(progress))
    if progress.score is None:
        lead = _untested_score(progress, start)
    else:
        before = "before this stage" if has_parent else "before"
        lead = _joined(_score_sentence(progress, progress.score, before), _judgement(progress, progress.score, start))
    rewards = progress.reward_clause()
    loss = _loss_sentence(progress, f", and {rewards}" if rewards else "")
    return _joined(lead, _ungraded_rows(progress), _truncated_answers(progress), loss)


def short_score(progress: StepProgress) -> str | None:
    """Returns the latest score for a column, such as 18/24, 0.625 or an accuracy of 75.0%."""
    if (score := progress.score) and score.graded and score.right is not None:
        return f"{score.right}/{score.graded}"
    latest = (
        (metric.name, _before_and_after(progress, metric.name)[1]) for metric in (HIGHEST_SCORE, HIGHEST_ACCURACY)
    )
    return next((_number(name, value) for name, value in latest if value is not None), None)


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
    return _joined(*sentences)


def _choices(progress: StepProgress) -> str | None:
    """Says how often a classifier or a reward model is right."""
    score, metrics = progress.score, progress.eval_metrics or {}
    before, accuracy = _before_and_after(progress, HIGHEST_ACCURACY.name)
    if accuracy is None:
        return None
    count = f" ({score.right:,} of {score.rows:,})" if score else ""
    is_compared = before is not None and progress.total_steps and not (score and score.mean_by_guessing is not None)
    figures = f"{count}, against {before:.1%} before" if is_compared else count
    if MACRO_F1 not in metrics:
        return f"The chosen answer has the higher score in {accuracy:.1%} of the held-out pairs{figures}."
    return f"The held-out accuracy is {accuracy:.1%}{figures}, and the macro F1 is {metrics[MACRO_F1]:.3f}."


def _judged_choices(progress: StepProgress, start: str) -> str | None:
    score = progress.score
    if score is None or score.mean is None or score.mean_by_guessing is None:
        return _judgement(progress, score, start) if score else None
    has_labels = MACRO_F1 in (progress.eval_metrics or {})
    guess = "always answering the most common label" if has_labels else "choosing at random"
    accuracy = f"{score.mean_by_guessing:.1%}"
    if score.mean <= score.mean_by_guessing:
        return f"That is {'worse' if is_worse(progress) else 'no better'} than {guess}, which gets {accuracy}."
    doubt = ", and the difference is within chance" if score.within_chance else ""
    return f"{guess.capitalize()} gets {accuracy}{doubt}."


def _score_sentence(progress: StepProgress, score: ScoreReport, before: str) -> str | None:
    if score.mean is None:
        return None
    if score.right is None:
        rows = f"{score.graded:,} held-out row{'' if score.graded == 1 else 's'}"
        sentence = f"The mean score on {rows} is {_number(HIGHEST_SCORE.name, score.mean)}"
    else:
        sentence = f"{score.right:,} of {score.graded:,} right"
    if not progress.total_steps or score.mean_before is None:
        return f"{sentence}."
    if score.right_before is None:
        return f"{sentence}, against {_number(HIGHEST_SCORE.name, score.mean_before)} {before}."
    of_rows = "" if score.graded_before == score.graded else f" of {score.graded_before:,}"
    return f"{sentence}, against {score.right_before:,}{of_rows} {before}."


def _judgement(progress: StepProgress, score: ScoreReport, start: str) -> str | None:
    if not progress.total_steps or score.within_chance is None:
        return None
    if score.mean == score.mean_before:
        return f"The result is no better than {start}: any difference is within chance."
    if score.within_chance:
        return "The difference is within chance."
    return f"The result is worse than {start}." if is_worse(progress) else None


def _untested_score(progress: StepProgress, start: str) -> str | None:
    """Describes the mean score of an unfinished run or a checkpoint, whose rows have not been compared one by one."""
    change = _change(progress, HIGHEST_SCORE.name)
    if change and is_worse(progress):
        return f"The {change}. That is worse than {start}, but may be within chance."
    return change and f"The {change}."


def _ungraded_rows(progress: StepProgress) -> str | None:
    score = progress.score
    if score is None:
        failures = (progress.eval_metrics or {}).get(GRADER_FAILURES)
        return f"A grader failed on {failures:,.0f} of the held-out rows." if failures else None
    sentences = []
    if ungraded := score.rows - score.graded:
        counts = {"a grader failed on": score.failures, "no grader applied to": ungraded - score.failures}
        causes = " and ".join(f"{cause} {count:,} of them" for cause, count in counts.items() if count)
        sentences.append(f"{ungraded:,} of {score.rows:,} rows could not be graded: {causes}.")
    if score.failures_before and progress.total_steps:
        sentences.append(f"Before training, a grader failed on {score.failures_before:,} of {score.rows:,} rows.")
    return _joined(*sentences)


def _truncated_answers(progress: StepProgress) -> str | None:
    if score := progress.score:
        share = score.truncated / max(score.rows, 1)
        answers = f"{score.truncated:,} of {score.rows:,} answers {_was(score.truncated)}"
    else:
        share = (progress.eval_metrics or {}).get(TRUNCATED_ANSWERS, 0)
        answers = f"{share:.0%} of the answers were"
    if share < _MANY_TRUNCATED:
        return None
    return f"{answers} truncated at the length limit; if answers need more tokens, raise generation.maxNewTokens."


def _comparison(progress: StepProgress, start: str) -> str | None:
    name = progress.best_metric.name
    if (change := _change(progress, name)) is None:
        return None
    change += _accuracy(progress)
    if is_worse(progress):
        return f"The result is worse than {start}: the {change}."
    before, after = _before_and_after(progress, name)
    return f"The result is no better than {start}: the {change}." if after == before else f"The {change}."


def _loss_sentence(progress: StepProgress, clause: str) -> str | None:
    change = _change(progress, LOWEST_LOSS.name)
    return change and f"The {change}{clause}."


def _change(progress: StepProgress, name: str) -> str | None:
    """Returns a clause on how a metric changed or, for a job that only evaluates, on what it is."""
    before, after = _before_and_after(progress, name)
    if before is None or after is None:
        return None
    if not progress.total_steps:
        return f"{metric_label(name)} is {_number(name, after)}"
    verb = "went" if after == before else "rose" if after > before else "fell"
    return f"{metric_label(name)} {verb} from {_number(name, before)} to {_number(name, after)}"


def _before_and_after(progress: StepProgress, name: str) -> tuple[float | None, float | None]:
    if name == LOWEST_LOSS.name:
        return progress.eval_loss_before, progress.eval_loss
    if name == HIGHEST_SCORE.name and progress.score:
        return progress.score.mean_before, progress.score.mean
    return (progress.eval_metrics_before or {}).get(name), (progress.eval_metrics or {}).get(name)


def _accuracy(progress: StepProgress) -> str:
    """Returns a clause about held-out accuracy, or an empty string if none was measured.

    Free text hardly ever matches exactly, so token accuracy is given when exact match is 0 before and after.
    """
    if clause := progress.reward_clause():
        return f", and {clause}"
    before, after = progress.eval_exact_match_before, progress.eval_exact_match
    claim = "held-out examples match exactly"
    if before is None or after is None or not (before or after):
        before, after = progress.eval_token_accuracy_before, progress.eval_token_accuracy
        claim = "held-out tokens are the model's top-1 prediction"
    if before is None or after is None:
        return ""
    return f", and {after:.1%} of {claim}" + (f", against {before:.1%} before" if progress.total_steps else "")


def _number(name: str, value: float) -> str:
    if name not in (LOWEST_LOSS.name, HIGHEST_SCORE.name):
        return format(value, metric_format(name))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _was(count: int) -> str:
    return "was" if count == 1 else "were"


def _joined(*sentences: str | None) -> str | None:
    return " ".join(filter(None, sentences)) or None
