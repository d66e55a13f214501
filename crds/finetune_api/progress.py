"""What rank 0 reports while it trains."""

from typing import Annotated

from pydantic import Field

from finetune_api.base import ApiModel

MAX_NOTES = 5
MAX_NOTE_LENGTH = 300

Name = Annotated[str, Field(max_length=64)]
Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]


class NetworkReport(ApiModel):
    """The network between the nodes, as measured before step 1."""

    transport: Name
    """NCCL's name for it, such as IB, Libfabric or Socket. NVLink inside an NVLink domain, and gloo on CPU."""
    gigabytes_per_second: float = Field(ge=0)
    """The bus bandwidth of one all-reduce over all ranks, as nccl-tests defines it."""
    warnings: list[Note] = Field(default=[], max_length=2)
    """What slows the network down, and the remedy."""


class RuntimeReport(ApiModel):
    """What really ran, after the start-up checks."""

    attention: Name
    """The attention kernel in use. torch_varlen is torch's kernel for a whole pack; sdpa is one call an example."""
    patches: list[Name] = Field(default=[], max_length=16)
    """The patches applied."""
    fused_layers: list[Name] = Field(default=[], max_length=16)
    """The kinds of layer that run as fused kernels."""
    packing: bool = True
    """Whether examples are laid end to end."""
    context_parallel: int = Field(default=1, ge=1)
    """The number of ranks that share each example."""
    shared_prefixes: bool = False
    """Whether a prefix that examples have in common is computed once."""
    notes: list[Note] = Field(default=[], max_length=MAX_NOTES)
    """Each fallback from the fastest path, and its cause."""
    serving_note: Note | None = None
    """Why a server may be unable to take the adapter, and what to serve instead."""
    tracker_problems: list[Note] | None = Field(default=None, max_length=3)
    """A sentence for each tracker that is off or down, or that lacks some of this attempt's steps."""
    network: NetworkReport | None = None


class StepProgress(ApiModel):
    """The latest step."""

    step: int = Field(ge=0)
    """Steps done."""
    total_steps: int = Field(ge=1)
    """Steps in the whole run."""
    loss: float | None = None
    """The loss of the latest step."""
    eval_loss: float | None = None
    """The latest loss on held-out rows. Once the run has ended, this and the next two are the exported step's."""
    eval_token_accuracy: float | None = None
    """The share of the held-out rows' trained tokens that are the model's first choice."""
    eval_exact_match: float | None = None
    """The share of held-out examples in which all are, which greedy decoding would get word for word."""
    eval_loss_before: float | None = None
    """The held-out loss before step 1."""
    eval_token_accuracy_before: float | None = None
    """The held-out token accuracy before step 1."""
    eval_exact_match_before: float | None = None
    """The held-out exact match before step 1."""
    reward_accuracy: float | None = None
    """The share of the latest step's pairs whose chosen answer has the higher reward."""
    reward_margin: float | None = None
    """The mean of the chosen answer's reward less the rejected one's, in that step."""
    eval_reward_accuracy: float | None = None
    """The reward accuracy on held-out pairs, at the step of evalLoss."""
    eval_reward_margin: float | None = None
    """The reward margin on those pairs."""
    eval_reward_accuracy_before: float | None = None
    """The held-out reward accuracy before step 1. It is 0 with dpo, whose rewards all start as ties."""
    eval_reward_margin_before: float | None = None
    """The held-out reward margin before step 1."""
    reference_percent: int | None = Field(default=None, ge=0, le=100)
    """While dpo scores the pairs with the model that it starts from: how much of that is done."""
    tokens_per_second: float | None = None
    """Throughput over all ranks."""
    seconds_left: int | None = Field(default=None, ge=0)
    """The estimated time to the last step."""
    ended_by: Name | None = None
    """stop or earlyStoppingPatience, if that field ended the run before its last step."""
    exported_step: int | None = Field(default=None, ge=1)
    """The step whose weights were exported."""


class CheckpointReport(ApiModel):
    """The latest complete checkpoint."""

    step: int = Field(ge=0)
    """The step that it holds."""
    path: str = Field(max_length=128)
    """Its folder, relative to the output."""


class Progress(ApiModel):
    """The body of rank 0's /progress. Each part becomes the status field of the same name."""

    runtime: RuntimeReport | None = None
    progress: StepProgress | None = None
    checkpoint: CheckpointReport | None = None
    resumed_from_step: int | None = Field(default=None, ge=0)
