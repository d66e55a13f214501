"""What rank 0 reports while it trains."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_validator
from pydantic.alias_generators import to_snake

from finetune_api.base import ApiModel
from finetune_api.metrics import HIGHEST_SCORE, LOWEST_LOSS, REWARD, BestMetricField

MAX_NOTES = 5
MAX_NOTE_LENGTH = 300
_METRIC_FIELD = re.compile(
    "(eval_)?(loss|token_accuracy|exact_match|reward_(accuracy|margin))(_before)?|reference_percent|reward"
)
_SINGLE_FIELDS = {
    "metrics": ("rewardAccuracy", "rewardMargin"),
    "evalMetrics": ("evalRewardAccuracy", "evalRewardMargin"),
}
_MARGINS = {"rewardAccuracy": "rewardMargin", "evalRewardAccuracy": "evalRewardMargin"}
_TIED_MARGIN = 1e-5
"""A mean reward margin below this is rounding."""

Name = Annotated[str, Field(max_length=64)]
Metrics = Annotated[dict[Annotated[str, Field(min_length=1, max_length=64)], float], Field(max_length=64)]
Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]


class NetworkReport(ApiModel):
    """The network between the nodes, as measured before step 1."""

    transport: Name
    """NCCL's name for the transport, such as IB, Libfabric or Socket. It is NVLink inside an NVLink domain, and gloo on
    CPU.
    """
    gigabytes_per_second: float = Field(ge=0)
    """The bus bandwidth of one all-reduce over all ranks, as nccl-tests defines it."""
    warnings: list[Note] = Field(default=[], max_length=2)
    """What slows the network down, and the remedy."""


class RuntimeReport(ApiModel):
    """The kernels and features that the trainer uses, as decided by its start-up checks."""

    attention: Name
    """The attention kernel in use. torch_varlen is PyTorch's variable-length kernel, which runs once for a whole pack.
    sdpa runs once for each example.
    """
    patches: list[Name] = Field(default=[], max_length=16)
    """The model patches that were applied."""
    fused_layers: list[Name] = Field(default=[], max_length=16)
    """The kinds of layer that run as fused kernels."""
    packing: bool = True
    """Whether several examples are packed into one sequence, without padding."""
    context_parallel: int = Field(default=1, ge=1)
    """The context-parallel degree: the number of ranks over which each sequence is split."""
    shared_prefixes: bool = False
    """Whether a prefix that examples have in common is computed once."""
    sampler: Name | None = None
    """What generates the answers that are trained: builtin or vllm."""
    notes: list[Note] = Field(default=[], max_length=MAX_NOTES)
    """Each fallback from the fastest path, and its cause."""
    serving_note: Note | None = None
    """Why an inference server may be unable to load the adapter, and what to serve instead."""
    tracker_problems: list[Note] | None = Field(default=None, max_length=3)
    """A message for each experiment tracker that is disabled, is unreachable or has missed some of this attempt's
    steps.
    """
    network: NetworkReport | None = None


class ScoringProgress(ApiModel):
    """The progress of a scoring pass over the examples, which some objectives make before step 1."""

    description: Note
    """What is being scored."""
    percent: int = Field(ge=0, le=100)
    """The percentage of the pass that is done."""


class RunWarning(ApiModel):
    """A sign that the run is not learning what it should. It also becomes an Event."""

    reason: Name
    """The Event's reason: GroupsTied or AnswersTruncated."""
    message: Note
    """What was seen, in which steps, and the remedy."""


class ScoreReport(ApiModel):
    """How the graders scored the held-out answers of the exported step, or how often a classifier or a reward model
    was right. It is present once the run has ended. "Before" is the model that the run started from.
    """

    rows: int = Field(ge=0)
    """The number of held-out rows that the model answered."""
    graded: int = Field(ge=0)
    """The number of rows that got a score. On the others a grader failed, or none applied."""
    graded_before: int = Field(ge=0)
    """The number of rows that got a score before step 1."""
    mean: float | None = None
    """The mean score of the graded rows."""
    mean_before: float | None = None
    """The mean score before step 1."""
    mean_by_guessing: float | None = Field(default=None, exclude_if=lambda value: value is None)
    """For a new head, the accuracy of always answering the most common label, or of choosing one answer of a pair at
    random. The p-value then compares with that, because the head was random before step 1.
    """
    right: int | None = Field(default=None, ge=0)
    """The number of right answers. It is present only if every score is either 0 or the full mark."""
    right_before: int | None = Field(default=None, ge=0)
    """The number of right answers before step 1."""
    failures: int = Field(default=0, ge=0)
    """The number of rows on which a grader raised an exception or timed out."""
    failures_before: int = Field(default=0, ge=0)
    """The number of such rows before step 1."""
    truncated: int = Field(default=0, ge=0)
    """The number of answers that reached the length limit before the model ended them."""
    p_value: float | None = None
    """The two-sided p-value of a paired test on the rows that have a score both before and after."""
    within_chance: bool | None = None
    """Whether the p-value is above 0.05, so that these rows do not show that either model is better."""


class StepProgress(ApiModel):
    """The progress and metrics of training, as of the latest step."""

    step: int = Field(ge=0)
    """The number of completed steps."""
    total_steps: int = Field(ge=0)
    """Steps in the whole run. A job that only evaluates has 0."""
    loss: float | None = None
    """The loss of the latest step."""
    reward: float | None = None
    """The mean reward of the answers that the latest step has sampled."""
    first_reward: float | None = None
    """The mean reward in step 1."""
    eval_loss: float | None = None
    """The latest loss on the held-out rows. Once the run has ended, evalLoss, evalTokenAccuracy and evalExactMatch are
    those of the exported step.
    """
    eval_token_accuracy: float | None = None
    """Top-1 accuracy on the trained tokens of the held-out rows, as a fraction."""
    eval_exact_match: float | None = None
    """The fraction of held-out examples in which every trained token is the model's top-1 prediction, so that greedy
    decoding would reproduce the answer exactly.
    """
    eval_loss_before: float | None = None
    """The held-out loss before step 1."""
    eval_token_accuracy_before: float | None = None
    """The held-out token accuracy before step 1."""
    eval_exact_match_before: float | None = None
    """The held-out exact match before step 1."""
    reward_accuracy: float | None = None
    """The fraction of the latest step's preference pairs whose chosen answer has the higher reward."""
    reward_margin: float | None = None
    """The chosen answer's reward minus the rejected answer's, averaged over the latest step."""
    eval_reward_accuracy: float | None = None
    """The reward accuracy on held-out pairs, at the step of evalLoss."""
    eval_reward_margin: float | None = None
    """The reward margin on held-out pairs, at the step of evalLoss."""
    eval_reward_accuracy_before: float | None = None
    """The held-out reward accuracy before step 1. It is 0 with dpo, where chosen and rejected answers start with equal
    rewards.
    """
    eval_reward_margin_before: float | None = None
    """The held-out reward margin before step 1."""
    reference_percent: int | None = Field(default=None, ge=0, le=100)
    """The percentage of pairs that dpo's reference model has scored. It is present only during that pass."""
    metrics: Metrics | None = None
    """The objective's own metrics in the latest step, by their names in metrics.jsonl."""
    eval_metrics: Metrics | None = None
    """The held-out metrics other than the loss, at the step of evalLoss."""
    eval_metrics_before: Metrics | None = None
    """The held-out metrics other than the loss, before step 1."""
    best_metric: BestMetricField = LOWEST_LOSS
    score: ScoreReport | None = None
    scoring: ScoringProgress | None = None
    warnings: list[RunWarning] | None = Field(default=None, max_length=4)
    """What the sampled answers have shown to be wrong, at any step so far."""
    tokens_per_second: float | None = None
    """Throughput over all ranks."""
    seconds_left: int | None = Field(default=None, ge=0)
    """The estimated time to the last step."""
    ended_by: Name | None = None
    """The spec field that ended the run before its last step, if any: stop or earlyStoppingPatience."""
    exported_step: int | None = Field(default=None, ge=1)
    """The step whose weights were exported."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_single_fields(cls, fields: Any) -> Any:
        """Fills `metrics`, `evalMetrics` and `scoring` from the fields that each hold a single value.

        A stored status, or the report of a pod that keeps running through an upgrade, may have only those fields.
        """
        if not isinstance(fields, dict):
            return fields
        filled: dict[str, Any] = {}
        for whole, names in _SINGLE_FIELDS.items():
            if values := {name: fields[name] for name in names if fields.get(name) is not None}:
                filled[whole] = values
        if (percent := fields.get("referencePercent")) is not None:
            filled["scoring"] = {"description": "the pairs with the reference model", "percent": percent}
        return filled | fields

    @property
    def held_out_metrics(self) -> dict[str, float]:
        """The latest held-out loss and metrics, under their names in metrics.jsonl."""
        return ({} if self.eval_loss is None else {"evalLoss": self.eval_loss}) | (self.eval_metrics or {})

    def reward_clause(self) -> str | None:
        """Puts the held-out reward accuracy in words, for the verdict."""
        after = _unless_tied(self.eval_reward_accuracy, self.eval_reward_margin)
        if after is None:
            return None
        before = _unless_tied(self.eval_reward_accuracy_before, self.eval_reward_margin_before)
        against = f", against {before:.1%} before" if before and self.total_steps else ""
        return f"the chosen answer has the higher reward in {after:.1%} of held-out pairs{against}"


def without_ties(metrics: Mapping[str, float]) -> dict[str, float]:
    """Leaves out a reward accuracy that was measured while all pairs tied.

    Until its first update, DPO's model equals its reference, so every reward is 0 and no chosen answer has the higher
    one. That is stored as an accuracy of 0, which would read as a model that gets every pair wrong.
    """
    tied = {name for name, margin in _MARGINS.items() if abs(metrics.get(margin, 1)) < _TIED_MARGIN}
    return {name: value for name, value in metrics.items() if name not in tied}


def for_display(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics without ties, and with the reward and the score first."""
    return dict(sorted(without_ties(metrics).items(), key=lambda metric: metric[0] not in (REWARD, HIGHEST_SCORE.name)))


def _unless_tied(accuracy: float | None, margin: float | None) -> float | None:
    if accuracy is None or margin is None:
        return accuracy
    return without_ties({"rewardAccuracy": accuracy, "rewardMargin": margin}).get("rewardAccuracy")


def metric_fields(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the values of the metrics that also have their own field in `StepProgress`, by field name."""
    fields = {to_snake(name): value for name, value in metrics.items()}
    return {
        name: fields[name] for name in StepProgress.model_fields if name in fields and _METRIC_FIELD.fullmatch(name)
    }


class CheckpointReport(ApiModel):
    """The latest complete checkpoint."""

    step: int = Field(ge=0)
    """The step at which it was saved."""
    path: str = Field(max_length=128)
    """Its folder, relative to the output."""


class Progress(ApiModel):
    """The body of rank 0's /progress. Each part becomes the status field of the same name."""

    runtime: RuntimeReport | None = None
    progress: StepProgress | None = None
    checkpoint: CheckpointReport | None = None
    resumed_from_step: int | None = Field(default=None, ge=0)
