"""Notices from a run's metrics that its sampled answers teach little."""

from collections import deque
from statistics import fmean

from finetune_api.metrics import REWARD, TIED_GROUPS, TRUNCATED_SAMPLES
from finetune_api.progress import RunWarning
from finetune_trainer.output.metrics import StepMetrics

_STEPS = 5
"""The number of consecutive steps that must show a problem. A shorter run is judged by all of its steps."""
_MOSTLY = 0.5


class RunWarnings:
    """Each warning is given once and then stays. They follow from the metrics, so a restart changes none of them."""

    def __init__(self, total_steps: int) -> None:
        self.given: list[RunWarning] = []
        self._recent: deque[StepMetrics] = deque(maxlen=min(_STEPS, total_steps))

    def add(self, metrics: StepMetrics, first_reward: float | None) -> list[RunWarning]:
        """Returns the warnings that this step adds."""
        if TIED_GROUPS not in metrics.named:
            return []
        self._recent.append(metrics)
        if len(self._recent) != self._recent.maxlen:
            return []
        steps = f"steps {self._recent[0].step:,} to {metrics.step:,}" if len(self._recent) > 1 else "step 1"
        messages = {"GroupsTied": self._ties(steps, first_reward), "AnswersTruncated": self._truncation(steps)}
        known = {warning.reason for warning in self.given}
        new = [
            RunWarning(reason=reason, message=text) for reason, text in messages.items() if text and reason not in known
        ]
        self.given = [*self.given, *new]  # This makes a new list, because another thread may be reading the old one.
        return new

    def _ties(self, steps: str, first_reward: float | None) -> str | None:
        if any(metrics.named[TIED_GROUPS] < 1 for metrics in self._recent):
            return None
        rewards = [metrics.named[REWARD] for metrics in self._recent if REWARD in metrics.named]
        if not rewards:
            return f"In {steps} no grader scored any answer, so nothing was learned. Make the graders return numbers."
        problem = f"In {steps} all answers to a prompt got the same reward ({fmean(rewards):.3g} on average)"
        if first_reward is not None and min(rewards) > first_reward:
            return f"{problem}, so nothing more was learned. If the task is solved, stop the job or add harder prompts."
        return (
            f"{problem}, so nothing was learned. Read samples.jsonl to check the graders. Then give partial credit, "
            "change the prompts' difficulty, or raise generation.temperature or the group size."
        )

    def _truncation(self, steps: str) -> str | None:
        share = fmean(metrics.named[TRUNCATED_SAMPLES] for metrics in self._recent)
        if share <= _MOSTLY:
            return None
        return (
            f"In {steps}, {share:.0%} of the answers reached the length limit, and were graded unfinished. Raise "
            "generation.maxNewTokens (and training.maxLength, if it is set), or ask for shorter answers in the prompt."
        )
