"""What preparation learns about the model and the data. The planner makes its plan from these facts."""

from typing import Annotated, Literal

from pydantic import Field

from finetune_api.base import ApiModel

# These limits keep the facts small enough for a termination message of 3 KB.
MAX_WARNINGS = 5
MAX_WARNING_LENGTH = 280

NF4_BLOCK = 64
"""The number of weights that share one scale in NF4 quantization."""


class ExpertFacts(ApiModel):
    """The mixture-of-experts layers."""

    layers: int = Field(ge=1)
    """The number of such layers."""
    count: int = Field(ge=1)
    """The routed experts in each layer."""
    parameters: int = Field(ge=0)
    """Parameters of the routed experts of all layers."""
    per_token: int = Field(ge=1)
    """The experts to which each token is routed."""
    width: int = Field(ge=1)
    """The feed-forward width of one routed expert."""
    shared_width: int = Field(ge=0)
    """The feed-forward width of the shared experts, which every token passes through."""


class MambaFacts(ApiModel):
    """The Mamba layers."""

    layers: int = Field(ge=1)
    """The number of such layers."""
    width: int = Field(ge=1)
    """The width of the scan's output."""
    projection_width: int = Field(ge=1)
    """The width of the input projection's output."""


class SublayerFacts(ApiModel):
    """What the blocks are made of, which decides how much memory their activations take."""

    norm_width: int = Field(ge=0)
    """The values of one token that pass through a norm, summed over all blocks."""
    attention_layers: int = Field(ge=0)
    """Attention layers, and other layers that mix tokens and are not Mamba."""
    dense_layers: int = Field(ge=0)
    """Feed-forward layers without experts."""
    dense_width: int = Field(ge=0)
    """The width of those layers."""
    activation: Literal["gated", "clamped", "relu2", "other"]
    """The feed-forward activation: SwiGLU or GeGLU, gpt-oss's clamped SwiGLU, squared ReLU, or any other."""
    experts: ExpertFacts | None = None
    mamba: MambaFacts | None = None


class ModelFacts(ApiModel):
    """The model's shape, from its config and the headers of its weight files."""

    model_type: str = Field(max_length=128)
    """The `model_type` of its config."""
    commit: str | None = Field(default=None, max_length=64)
    """The commit of a hub model."""
    parameters: int = Field(ge=1)
    """All parameters, tied ones counted once."""
    unused_parameters: int | None = Field(default=None, ge=0)
    """Those of the parameters that text does not pass through, such as a vision tower's. They are not loaded."""
    largest_block_parameters: int = Field(default=0, ge=0)
    """Parameters of the largest block."""
    lora_width: int = Field(default=0, ge=0)
    """Inputs plus outputs, summed over the layers that LoRA adapts. Times the LoRA rank, it is the adapters' size."""
    layers: int = Field(ge=1)
    """The number of blocks."""
    hidden_size: int = Field(ge=1)
    """The width of the residual stream."""
    intermediate_size: int = Field(ge=0)
    """The feed-forward width that one token passes through, summed over its active experts."""
    attention_heads: int = Field(ge=0)
    """Query heads; 0 for a model without attention."""
    key_value_heads: int = Field(ge=0)
    """Key and value heads."""
    head_size: int = Field(ge=0)
    """The size of one head."""
    vocabulary_size: int = Field(ge=1)
    """Rows of the embedding."""
    tied_embeddings: bool
    """Whether the head shares the embedding's weights."""
    context_length: int | None = Field(default=None, ge=1)
    """The longest sequence that the model was built for."""
    attention_dropout: bool = False
    """Whether attention weights are dropped in training."""
    softcap: bool = False
    """Whether attention scores are capped."""
    sinks: bool = False
    """Whether attention has learned sinks."""
    sliding_window: bool | None = None
    """True if any layer attends within a sliding window."""
    remote_code: bool = False
    """Whether the model's own code will run."""
    sublayers: SublayerFacts | None = None
    """What the blocks are made of. It may be absent for a job that was prepared before an upgrade."""
    adapter_rank: int | None = Field(default=None, ge=1)
    """The rank of the adapter that a LoRA job goes on training, which holds instead of spec.lora.rank."""
    adapter_has_experts: bool | None = None
    """True if that adapter adapts experts, which holds instead of spec.lora.experts."""
    nf4_parameters: int | None = Field(default=None, ge=0)
    """The parameters that model.quantization holds in 4 bits."""


class ImageFacts(ApiModel):
    """The images in the data."""

    count: int = Field(ge=0)
    """Images in the examples to train on."""
    tokens: int = Field(ge=0)
    """The tokens that their features replace."""
    values_per_token: int = Field(ge=0)
    """The most pixel values behind one such token."""
    tower_values: int = Field(ge=0)
    """About how many values the tower holds at once, for the largest image."""
    bidirectional: bool
    """Whether an image's tokens see each other both ways, which rules out context parallelism."""


class DataFacts(ApiModel):
    """Counts of the training data."""

    format: str = Field(max_length=64)
    """The shape of the rows."""
    rows: int = Field(ge=0)
    """Rows read."""
    examples: int = Field(ge=0)
    """Examples to train on."""
    dropped: int = Field(ge=0)
    """Rows that gave no example."""
    truncated: int = Field(ge=0)
    """Examples cut at maxLength."""
    tokens: int = Field(ge=0)
    """Tokens in the examples."""
    trained_tokens: int = Field(ge=0)
    """Tokens that carry a loss."""
    longest: int = Field(ge=0)
    """Tokens in the longest example, held-out ones included."""
    longest_computed: int | None = Field(default=None, ge=0)
    """For pairs: the same, with each prompt counted once."""
    median_length: int = Field(default=0, ge=0)
    """Tokens in the median example."""
    eval_examples: int = Field(default=0, ge=0)
    """Examples held out for evaluation."""
    images: ImageFacts | None = None
    warnings: list[Annotated[str, Field(max_length=MAX_WARNING_LENGTH)]] = Field(default=[], max_length=MAX_WARNINGS)
    """What was skipped, changed or left out, most important first. `finetune check` lists all of it."""


class OutputFacts(ApiModel):
    """The volume of the output, as preparation found it after writing the model and the examples."""

    free_bytes: int = Field(ge=0)
    """The space that was free."""
    checkpoints: int = Field(default=0, ge=0)
    """The complete checkpoints of an earlier attempt at this run."""
    checkpoint_bytes: int = Field(default=0, ge=0)
    """The space that the run's checkpoints took, which later ones will reuse."""
    steps_left: int | None = Field(default=None, ge=0)
    """The steps after the newest of those checkpoints."""


class Facts(ApiModel):
    """What preparation found."""

    model: ModelFacts
    data: DataFacts
    scratch_bytes: int | None = Field(default=None, ge=0)
    """The size of the files that each trainer pod copies from S3 to its own disk."""
    output: OutputFacts | None = None
