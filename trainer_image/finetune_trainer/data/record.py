"""examples.json: the counts, hash and warnings that are stored with a set of tokenized examples."""

from typing import Literal

from finetune_api.base import ApiModel
from finetune_api.facts import DataFacts

RECORD_FILE = "examples.json"
TOKENIZER_FOLDER = "tokenizer"
FORMAT_VERSION: Literal[1] = 1


class DataRecord(ApiModel):
    format_version: Literal[1] = FORMAT_VERSION
    facts: DataFacts
    data_hash: str
    warnings: list[str]
    """All warnings in full. `facts` holds only the first few, shortened."""
    stop_token_ids: list[int]
    """The tokens that end the trained turns."""
    template_token_ids: list[int]
    """The added tokens that the chat template writes."""
