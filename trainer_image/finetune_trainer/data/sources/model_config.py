"""A model's config.json, read without transformers. Model families use different names for the same setting."""

from typing import Any

from upath import UPath

from finetune_trainer.data.sources.model_files import CONFIG, read_json

_NESTED_TEXT_MODELS = ("text_config", "language_config", "llm_config")


class ModelConfig:
    def __init__(self, folder: UPath) -> None:
        self.outer = read_json(folder / CONFIG)
        nested = (self.outer[key] for key in _NESTED_TEXT_MODELS if isinstance(self.outer.get(key), dict))
        self.values: dict[str, Any] = self.outer | next(nested, {})

    def number(self, *names: str) -> int | None:
        """The value of the first of `names` that is set. If it is a list with one for each layer, the largest."""
        for name in names:
            value = self.values.get(name)
            sizes = [size for size in (value if isinstance(value, list) else [value]) if type(size) is int and size > 0]
            if sizes:
                return max(sizes)
        return None

    def any_set(self, *names: str) -> bool:
        return any(self.values.get(name) for name in names)

    @property
    def vocabulary_size(self) -> int | None:
        return self.number("vocab_size", "padded_vocab_size")

    @property
    def context_length(self) -> int | None:
        length = self.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
        if length and self.values.get("model_type") in _POSITIONS_AFTER_PADDING:
            return length - (self.number("pad_token_id") or 0) - 1
        return length


def stop_token_ids(settings: dict[str, Any]) -> list[int]:
    """In a config or a generation config, `eos_token_id` is one token, a list of them, or null."""
    declared = settings.get("eos_token_id")
    if declared is None:
        return []
    return declared if isinstance(declared, list) else [declared]


# These families number positions from pad_token_id + 1, so the table is longer than the context.
_POSITIONS_AFTER_PADDING = ("esm", "roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text")
