"""What preparation learns about the model and the data. The plan is made from these."""

from pydantic import Field

from finetune_api.base import ApiModel


class ModelFacts(ApiModel):
    """The model's shape, from its config and the headers of its weight files."""

    model_type: str = Field(max_length=128)
    """The `model_type` of its config."""
    commit: str | None = Field(default=None, max_length=64)
    """The commit of a hub model."""
    parameters: int = Field(ge=1)
    """All parameters, tied ones counted once."""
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
    remote_code: bool = False
    """Whether the model's own code will run."""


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


class Facts(ApiModel):
    """What preparation found."""

    model: ModelFacts
    data: DataFacts
