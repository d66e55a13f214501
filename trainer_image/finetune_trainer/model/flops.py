"""Estimates a model's FLOPs, for balancing packs and reporting MFU."""

from dataclasses import astuple, dataclass
from typing import Self

from finetune_api.facts import ModelFacts


@dataclass(frozen=True)
class FlopsModel:
    """Floating-point operations, forward and backward, without recomputation."""

    per_token: float
    """The FLOPs for one token in the blocks, excluding attention between queries and keys."""
    per_query_key: float
    """The attention FLOPs for one query-key product."""
    per_target: float
    """The FLOPs for one trained token in the head."""

    @classmethod
    def of(cls, model: ModelFacts, *, frozen: bool) -> Self:
        embedding = model.vocabulary_size * model.hidden_size
        in_blocks = model.parameters - embedding * (1 if model.tied_embeddings else 2)
        attention_width = 2 * (model.attention_heads + model.key_value_heads) * model.head_size
        # In an MoE a token uses only some of the experts. The facts' intermediate size accounts for that.
        active = model.layers * model.hidden_size * (attention_width + 3 * model.intermediate_size)
        active_parameters = min(in_blocks, active) if active else in_blocks
        per_weight: float = 4 if frozen else 6  # A frozen weight needs no gradient of its own.
        per_query_key = 12 * model.layers * model.attention_heads * model.head_size
        if trained := model.trained:
            backward = trained.backward_layers / model.layers
            in_tables = embedding * (trained.embedding + (trained.head and not model.tied_embeddings))
            per_weight = 2 * (1 + backward + max(0, trained.parameters - in_tables) / max(in_blocks, 1))
            per_target = embedding * (6 if trained.head else 4)
            return cls(per_weight * max(active_parameters, 1), per_query_key * (1 + 2 * backward) / 3, per_target)
        return cls(per_weight * max(active_parameters, 1), per_query_key, per_weight * embedding)

    def with_teacher(self, teacher: ModelFacts) -> Self:
        """Adds the forward pass of a teacher, which is a third of the operations that training it would take."""
        trained = astuple(self.of(teacher, frozen=False))
        return type(self)(*(own + other / 3 for own, other in zip(astuple(self), trained, strict=True)))

    def total(self, tokens: float, attention_area: float, targets: float) -> float:
        return self.per_token * tokens + self.per_query_key * attention_area + self.per_target * targets
