"""A model's config.json, read without transformers. Model families use different names for the same setting."""

from typing import Any

from upath import UPath

from finetune_api.paths import is_confined
from finetune_trainer.data.sources.config_overrides import Settings, config_patch
from finetune_trainer.data.sources.model_files import CONFIG, damaged, read_json
from finetune_trainer.data.sources.model_parts import TEXT_CONFIGS, is_tower, nested_sections


class ModelConfig:
    def __init__(self, folder: UPath, overrides: Settings | None = None, inherited: Settings | None = None) -> None:
        """`overrides` are those of model.configOverrides, and `inherited` is the patch of an adapter on the model."""
        stored = read_json(folder / CONFIG)
        self.patch = config_patch(stored, overrides, inherited)
        self.outer = stored | self.patch
        # transformers would read one of these in place of config.json.
        if not all(is_confined(str(name)) for name in self.outer.get("configuration_files") or ()):
            raise damaged(CONFIG, "names a file under configuration_files that is not inside the model's folder")
        self.values = dict(self.outer)
        """The top-level settings, overridden by those of the nested language model."""
        for section in nested_sections(self.outer).values():
            self.values |= section

    @property
    def is_multimodal(self) -> bool:
        sections = (name for name, value in self.outer.items() if isinstance(value, dict))
        return any(name in TEXT_CONFIGS or is_tower(name) for name in sections)

    def number(self, *names: str) -> int | None:
        """Returns the value of the first of `names` that is set. For a per-layer list, it returns the largest value."""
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
    """Returns the `eos_token_id` of a config or a generation config as a list. It may be one id, several or null."""
    declared = settings.get("eos_token_id")
    if declared is None:
        return []
    return declared if isinstance(declared, list) else [declared]


# These families number positions from pad_token_id + 1, so the table is longer than the context.
_POSITIONS_AFTER_PADDING = ("esm", "roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text")
