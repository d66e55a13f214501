"""The closed list of pod settings that a job may give."""

from finetune_api.base import ApiModel


class PodSpec(ApiModel):
    """Settings for the prepare and trainer pods."""
