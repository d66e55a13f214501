"""The arithmetic that a model does, for balancing packs and reporting utilisation."""

from dataclasses import dataclass
from typing import Self

from finetune_api.facts import ModelFacts


@dataclass(frozen=True)
class Work:
    """Floating-point operations, forward and backward, without recomputation."""

    per_row: float
    per_pair: float
    """For a query and one key that it sees."""
    per_target: float

    @classmethod
    def of(cls, model: ModelFacts, *, frozen: bool) -> Self:
        table = model.vocabulary_size * model.hidden_size
        stored = model.parameters - table * (1 if model.tied_embeddings else 2)
        attention = 2 * (model.attention_heads + model.key_value_heads) * model.head_size
        # A token meets only some of a mixture's experts.
        active = model.layers * model.hidden_size * (attention + 3 * model.intermediate_size)
        per_weight = 4 if frozen else 6
        per_pair = 12 * model.layers * model.attention_heads * model.head_size
        return cls(per_weight * max(min(stored, active or stored), 1), per_pair, per_weight * table)

    def total(self, rows: float, pairs: float, targets: float) -> float:
        return self.per_row * rows + self.per_pair * pairs + self.per_target * targets
