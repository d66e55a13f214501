"""Where a result has been published."""

from finetune_api.base import ApiModel

MAX_TARGETS = 8


class Published(ApiModel):
    """An address that holds the tuned model."""

    uri: str
    """The address, as spec.output.publish has it."""
    digest: str | None = None
    """For an oci:// address, the digest of the image's manifest."""
    commit: str | None = None
    """For an hf:// address, the commit that holds the model."""
