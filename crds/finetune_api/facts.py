"""What preparation learns about the model and the data. The planner makes its plan from these facts."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field

from finetune_api.base import ApiModel

# These limits keep the facts small enough for a termination message of 3 KB.
MAX_WARNINGS = 5
MAX_WARNING_LENGTH = 280

NF4_BLOCK = 64
"""The number of weights that share one scale in NF4 quantization."""
UNDIVIDED_MIXTURES = ("dbrx", "doge", "jetmoe", "llama4", "llama4_text", "muse_spark", "muse_spark_text")
"""The model types whose experts expert parallelism cannot divide. benchmarks/expert_parallel.py checks this list."""


class ExpertFacts(ApiModel):
    """The mixture-of-experts layers."""

    layers: int = Field(ge=1)
    """The number of layers of this kind."""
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
    """The number of layers of this kind."""
    width: int = Field(ge=1)
    """The width of the scan's output."""
    projection_width: int = Field(ge=1)
    """The width of the input projection's output."""
    heads: int | None = Field(default=None, ge=1)
    """The number of heads of a Mamba-2 layer, which context parallelism divides among the ranks."""
    groups: int | None = Field(default=None, ge=1)
    """The number of groups of those heads that share the matrices B and C."""


class LinearAttentionFacts(ApiModel):
    """The gated delta-rule layers, as in Qwen3.5 and Qwen3-Next."""

    layers: int = Field(ge=1)
    """The number of layers of this kind."""
    key_heads: int = Field(ge=1)
    """The number of heads of the queries and of the keys."""
    value_heads: int = Field(ge=1)
    """The number of heads of the values, which context parallelism divides among the ranks."""
    key_size: int = Field(ge=1)
    """The size of a key head."""
    value_size: int = Field(ge=1)
    """The size of a value head."""


class SublayerFacts(ApiModel):
    """What the blocks are made of, which decides how much memory their activations take."""

    norm_width: int = Field(ge=0)
    """The number of values per token that pass through a normalization layer, summed over all blocks."""
    attention_layers: int = Field(ge=0)
    """The number of attention layers, including token mixers that are not in `mamba` or `linearAttention`."""
    gated_attention: bool | None = None
    """Whether the query projection also gives a gate for attention's output."""
    dense_layers: int = Field(ge=0)
    """The number of feed-forward layers without experts."""
    dense_width: int = Field(ge=0)
    """The intermediate size of the feed-forward layers without experts."""
    activation: Literal["gated", "clamped", "relu2", "other"]
    """The feed-forward activation: SwiGLU or GeGLU, gpt-oss's clamped SwiGLU, squared ReLU, or any other."""
    experts: ExpertFacts | None = None
    mamba: MambaFacts | None = None
    linear_attention: LinearAttentionFacts | None = None
    linear_attention_state: int | None = Field(default=None, ge=1)
    """The number of values that the linear attention layers together hold for each answer that is being generated."""


class TrainedFacts(ApiModel):
    """Which of the model's own weights are trained, under training.freeze, lora.trainModules or lora.targetPattern."""

    parameters: int = Field(ge=0)
    """The number of parameters that are trained in full. LoRA's adapters are not among them."""
    block_parameters: int = Field(ge=0)
    """The largest number of those in one block."""
    embedding: bool
    """Whether the input embedding is trained in full."""
    head: bool
    """Whether the language head is trained in full."""
    feed_forward: bool = True
    """Whether any feed-forward layer or expert is trained or adapted."""
    backward_layers: int = Field(ge=0)
    """The number of blocks that the backward pass goes through. It ends at the first trained weight."""


class ModelFacts(ApiModel):
    """The model's shape, from its config and the headers of its weight files."""

    model_type: str = Field(max_length=128)
    """The `model_type` of its config."""
    commit: str | None = Field(default=None, max_length=71)
    """The commit of a hub model, or the digest of an image."""
    parameters: int = Field(ge=1)
    """The total number of parameters. Tied parameters are counted once."""
    unused_parameters: int | None = Field(default=None, ge=0)
    """The number of parameters that text does not pass through, such as those of a vision tower. They are not loaded.
    """
    largest_block_parameters: int = Field(default=0, ge=0)
    """Parameters of the largest block."""
    lora_width: int = Field(default=0, ge=0)
    """The input size plus the output size, summed over the layers that LoRA adapts. Multiplied by the LoRA rank, it
    gives the number of adapter parameters.
    """
    layers: int = Field(ge=1)
    """The number of blocks."""
    hidden_size: int = Field(ge=1)
    """The width of the residual stream."""
    intermediate_size: int = Field(ge=0)
    """The feed-forward width that one token passes through, summed over its active experts."""
    attention_heads: int = Field(ge=0)
    """The number of query heads, or 0 for a model without attention."""
    key_value_heads: int = Field(ge=0)
    """The number of key and value heads."""
    head_size: int = Field(ge=0)
    """The dimension of one attention head."""
    vocabulary_size: int = Field(ge=1)
    """The number of rows in the embedding matrix."""
    per_layer_width: int | None = Field(default=None, ge=1)
    """The width of a second embedding matrix that gives each block an input of its own, as in Gemma 4 E2B and E4B."""
    tied_embeddings: bool
    """Whether the LM head is tied to the input embedding."""
    context_length: int | None = Field(default=None, ge=1)
    """The longest sequence that the model was built for."""
    attention_dropout: bool = False
    """Whether the model uses attention dropout."""
    softcap: bool = False
    """Whether attention scores are soft-capped."""
    sinks: bool = False
    """Whether attention has learned sinks."""
    sliding_window: bool | None = None
    """True if any layer attends within a sliding window."""
    remote_code: bool = False
    """Whether the model's own code will run."""
    sublayers: SublayerFacts | None = None
    """What the blocks are made of. It may be absent for a job that was prepared before an upgrade."""
    adapter_rank: int | None = Field(default=None, ge=1)
    """The rank of the adapter that a LoRA job continues to train. It overrides spec.lora.rank."""
    adapter_has_experts: bool | None = None
    """True if the adapter that the job continues to train also adapts experts. It overrides spec.lora.experts."""
    nf4_parameters: int | None = Field(default=None, ge=0)
    """The number of parameters that model.quantization stores in 4 bits with nf4."""
    int8_only_parameters: int | None = Field(default=None, ge=0)
    """The further parameters that int8 quantizes. nf4 leaves them out, because 64 does not divide their width."""
    trained: TrainedFacts | None = None
    """The trained part of the model. If it is absent, all weights are trained, or with LoRA only the adapters."""


class ImageFacts(ApiModel):
    """The images in the data."""

    count: int = Field(ge=0)
    """Images in the examples to train on."""
    tokens: int = Field(ge=0)
    """The number of placeholder tokens that image features replace."""
    values_per_token: int = Field(ge=0)
    """The largest number of pixel values per image token."""
    tower_values: int = Field(ge=0)
    """The approximate peak number of activation values in the vision tower, for the largest image."""
    bidirectional: bool
    """Whether attention among an image's tokens is bidirectional, which rules out context parallelism."""


class DataFacts(ApiModel):
    """Counts of the training data."""

    format: str = Field(max_length=64)
    """The format of the dataset's rows, such as prompt-completion."""
    rows: int = Field(ge=0)
    """The number of rows that were read."""
    examples: int = Field(ge=0)
    """Examples to train on."""
    dropped: int = Field(ge=0)
    """The number of rows that were dropped, and so produced no example."""
    truncated: int = Field(ge=0)
    """The number of examples that were truncated at maxLength."""
    tokens: int = Field(ge=0)
    """Tokens in the examples."""
    trained_tokens: int = Field(ge=0)
    """The number of tokens on which the loss is computed."""
    longest: int = Field(ge=0)
    """Tokens in the longest example, held-out ones included."""
    longest_computed: int | None = Field(default=None, ge=0)
    """For preference pairs, the number of tokens in the longest pair when its prompt is counted once."""
    longest_computed_split: int | None = Field(default=None, ge=0)
    """The same under context parallelism, which computes a prompt once only if it is at least half of the sequence."""
    median_length: int = Field(default=0, ge=0)
    """Tokens in the median example."""
    eval_examples: int = Field(default=0, ge=0)
    """Examples held out for evaluation."""
    graded_rows: int | None = Field(default=None, ge=1)
    """The number of held-out rows whose prompts the model answers for the graders."""
    longest_prompt: int | None = Field(default=None, ge=1)
    """Tokens in the longest prompt that the model answers."""
    images: ImageFacts | None = None
    warnings: list[Annotated[str, Field(max_length=MAX_WARNING_LENGTH)]] = Field(default=[], max_length=MAX_WARNINGS)
    """What was skipped, changed or left out, most important first. `finetune check` lists all of it."""


class OutputFacts(ApiModel):
    """The state of the output's volume after preparation wrote the model and the examples to it."""

    free_bytes: int = Field(ge=0)
    """The free space on the volume, in bytes."""
    checkpoints: int = Field(default=0, ge=0)
    """The number of complete checkpoints from earlier attempts at this run."""
    checkpoint_bytes: int = Field(default=0, ge=0)
    """The size of those checkpoints in bytes. Later checkpoints will reuse this space."""
    steps_left: int | None = Field(default=None, ge=0)
    """The number of steps that remain after the newest of those checkpoints."""


class RewardModelFacts(ApiModel):
    """The models that graders name. Each value is a sum over all of them, since they run side by side."""

    count: int = Field(ge=1)
    """The number of models."""
    parameters: int = Field(ge=1)
    """Their parameters."""
    layers: int = Field(ge=1)
    """Their blocks."""
    activation_width: int = Field(ge=1)
    """The approximate peak number of activation values for each token."""
    eager_heads: int = Field(ge=0)
    """The attention heads of those models whose attention scores are materialized, for soft-capping or sinks."""

    @classmethod
    def of(cls, models: Sequence[ModelFacts]) -> Self | None:
        if not models:
            return None
        return cls(
            count=len(models),
            parameters=sum(model.parameters for model in models),
            layers=sum(model.layers for model in models),
            activation_width=sum(8 * model.hidden_size + 3 * model.intermediate_size for model in models),
            eager_heads=sum(model.attention_heads for model in models if model.softcap or model.sinks),
        )


class NamedModelFacts(ApiModel):
    """The shapes of all models that a job names."""

    model: ModelFacts
    teacher: ModelFacts | None = None
    reward_models: RewardModelFacts | None = None


class Facts(NamedModelFacts):
    """What the prepare pod found out about the models, the data and the output."""

    data: DataFacts
    has_parent: bool | None = None
    """True if the job starts from the result of an earlier run or from an adapter, and not from a base model."""
    scratch_bytes: int | None = Field(default=None, ge=0)
    """The size of the files that each trainer pod copies from S3 to its own disk."""
    output: OutputFacts | None = None
