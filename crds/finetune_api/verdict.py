"""Whether a run has helped, in the words that the status, the log, the report and the model card all use."""

from finetune_api.facts import Facts
from finetune_api.progress import StepProgress

_ENDINGS = {"stop": "It was stopped", "earlyStoppingPatience": "It stopped early"}


def is_worse(progress: StepProgress) -> bool:
    """Whether the held-out loss is above that of the model that the run started from."""
    before, after = progress.eval_loss_before, progress.eval_loss
    return before is not None and after is not None and after > before


def verdict(progress: StepProgress, facts: Facts | None) -> str | None:
    return " ".join(filter(None, (held_out_verdict(progress), left_out(facts)))) or None


def left_out(facts: Facts | None) -> str | None:
    """How much of the data the result was not trained on."""
    if facts is None:
        return None
    data, parts = facts.data, []
    if data.dropped:
        parts.append(f"{data.dropped:,} of {data.rows:,} rows {'was' if data.dropped == 1 else 'were'} dropped")
    if data.truncated:
        were = "was" if data.truncated == 1 else "were"
        parts.append(f"{data.truncated:,} of {data.examples:,} examples {were} cut at maxLength")
    return f"{', and '.join(parts)}." if parts else None


def held_out_verdict(progress: StepProgress) -> str | None:
    """One sentence, or None if the held-out loss was not measured both before and after."""
    before, after = progress.eval_loss_before, progress.eval_loss
    if before is None or after is None:
        return None
    losses = f"from {_loss(before)} to {_loss(after)}{_accuracy(progress)}"
    if is_worse(progress):
        return f"The result is worse than its base: the held-out loss rose {losses}."
    if after == before:
        return f"The result is no better than its base: the held-out loss went {losses}."
    return f"The held-out loss fell {losses}."


def ending(progress: StepProgress) -> str | None:
    """Which step the result is, unless it is simply the last of the whole run."""
    sentences = []
    if progress.ended_by:
        how = _ENDINGS.get(progress.ended_by, "It ended")
        sentences.append(f"{how} at step {progress.step:,} of {progress.total_steps:,}.")
    if progress.exported_step not in (None, progress.step):
        sentences.append(f"The export is of step {progress.exported_step:,}, which had the lowest held-out loss.")
    return " ".join(sentences) or None


def _accuracy(progress: StepProgress) -> str:
    """Free text is hardly ever right word for word, so there the share of tokens says more."""
    if (accuracy := progress.eval_reward_accuracy) is not None:
        earlier = progress.eval_reward_accuracy_before
        against = f", against {earlier:.1%} before" if earlier else ""
        return f", and the chosen answer has the higher reward in {accuracy:.1%} of held-out pairs{against}"
    before, after = progress.eval_exact_match_before, progress.eval_exact_match
    if before is not None and after is not None and (before or after):
        return f", and {after:.1%} of held-out examples are right word for word, against {before:.1%} before"
    before, after = progress.eval_token_accuracy_before, progress.eval_token_accuracy
    if before is not None and after is not None:
        return f", and {after:.1%} of held-out tokens are the model's first choice, against {before:.1%} before"
    return ""


def _loss(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"
