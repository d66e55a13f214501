"""What a job's memory depends on: the workload, which the spec and the facts fix, and the layout, which is chosen."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from finetune_api.facts import NF4_BLOCK, ExpertFacts, ImageFacts, ModelFacts, SublayerFacts

FP32 = 4
_NF4 = 0.5 + FP32 / NF4_BLOCK
_USUAL_EXPERTS_PER_TOKEN = 8


class TrainingLayout(NamedTuple):
    """The fields of a plan that decide a rank's memory and speed."""

    shard_size: int
    context_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    keep_gathered: bool = False
    recomputed_percent: int | None = None

    def recomputed(self, blocks: int) -> int:
        """How many of so many blocks of one kind the trainer recomputes."""
        if not self.activation_checkpointing:
            return 0
        return math.ceil(blocks * (self.recomputed_percent or 100) / 100)


@dataclass(frozen=True)
class Workload:
    model: ModelFacts
    lora_rank: int | None
    compute_bytes: int
    """The size of a number in the compute precision."""
    longest: int
    """Tokens in the longest example."""
    eager: bool = False
    """Whether attention builds its scores, a block of queries at a time."""
    on_cpu: bool = False
    """A CPU lacks most of the fused layers."""
    longest_computed: int | None = None
    """Tokens in the longest pair if its prompt is computed once, which context parallelism rules out."""
    nf4: bool = False
    adapts_experts: bool = False
    images: ImageFacts | None = None
    tower_parameters: int = 0
    """Every rank holds the tower whole, if there are images."""

    def __hash__(self) -> int:
        """Planning looks a workload up in caches many times, and hashing all of the model's facts is slow."""
        return hash((self.model.parameters, self.lora_rank, self.longest))

    @property
    def half_precision(self) -> bool:
        return self.compute_bytes < FP32

    @cached_property
    def sublayers(self) -> SublayerFacts:
        return self.model.sublayers or _guessed_sublayers(self.model)

    @cached_property
    def has_one_sublayer_per_block(self) -> bool:
        """This is true of NemotronH. Most models' blocks hold a token mixer and a feed-forward layer."""
        facts = self.sublayers
        special_layers = sum(kind.layers for kind in (facts.experts, facts.mamba) if kind)
        return facts.attention_layers + facts.dense_layers + special_layers == self.model.layers

    @cached_property
    def block_kinds(self) -> tuple[int, ...]:
        """The number of blocks of each kind, as far as the facts tell them apart."""
        if not self.has_one_sublayer_per_block:
            return (self.model.layers,)
        facts = self.sublayers
        special_layers = (kind.layers for kind in (facts.experts, facts.mamba) if kind)
        return (facts.attention_layers, facts.dense_layers, *special_layers)

    def recomputed_blocks(self, layout: TrainingLayout) -> int:
        return sum(map(layout.recomputed, self.block_kinds))

    def longest_share(self, context_parallel: int) -> int:
        """The tokens of the longest example that one rank computes."""
        if context_parallel == 1 and self.longest_computed:
            return self.longest_computed
        return -(-self.longest // context_parallel)

    def uses_fsdp(self, layout: TrainingLayout, ranks: int) -> bool:
        """One rank uses it only to cast all weights to half precision, if it has no room for a copy of them."""
        return ranks > 1 or (self.lora_rank is None and self.half_precision and not layout.keep_gathered)

    @cached_property
    def trained(self) -> int:
        """The parameters that get gradients and AdamW moments."""
        model = self.model
        if self.lora_rank is None:
            return model.parameters - (model.unused_parameters or 0)
        # Facts without `sublayers` count every expert's matrices in `lora_width`, though LoRA adapts none of them.
        counts_experts = model.sublayers is None and self.sublayers.experts and not model.remote_code
        if model.lora_width and not counts_experts:
            return self.lora_rank * (model.lora_width + self._expert_lora_width)
        llama_block = 7 * model.hidden_size + _attention_width(model) + 3 * model.intermediate_size
        return self.lora_rank * model.layers * llama_block

    @property
    def _expert_lora_width(self) -> int:
        """Each expert has two matrices, each with one side as wide as the residual stream."""
        experts, hidden = self.sublayers.experts, self.model.hidden_size
        if not (self.adapts_experts and experts) or self.model.remote_code:
            return 0
        return 2 * hidden * experts.count * experts.layers + experts.parameters // hidden

    @property
    def root_parameters(self) -> int:
        """The parameters of the embedding and the head, which FSDP's root unit holds."""
        head = self.model.vocabulary_size * self.model.hidden_size
        return head if self.model.tied_embeddings else 2 * head

    @property
    def block_parameters(self) -> int:
        """The parameters of the largest block."""
        model = self.model
        return model.largest_block_parameters or max(0, model.parameters - self.root_parameters) // model.layers

    @cached_property
    def base_bytes(self) -> int:
        """The base's weights as they are held to compute with."""
        model = self.model
        in_blocks = max(0, model.parameters - self.root_parameters)
        packed = 0
        if self.nf4:
            packed = in_blocks if model.nf4_parameters is None else model.nf4_parameters
        return int(packed * _NF4 + (model.parameters - packed) * self.compute_bytes)

    @cached_property
    def block_bytes(self) -> int:
        """The largest block, once it is gathered."""
        block, size = self.block_parameters, self.compute_bytes
        if self.nf4:
            in_blocks = max(1, self.model.parameters - self.root_parameters)
            return block * (self.base_bytes - self.root_parameters * size) // in_blocks
        return block * size

    @cached_property
    def unpacked_bytes(self) -> int:
        """The largest weight that is unpacked from NF4 at once. A layer's experts are one weight."""
        if not self.nf4:
            return 0
        model, experts = self.model, self.sublayers.experts
        widths = [model.attention_heads * model.head_size]
        if self.sublayers.dense_layers:
            widths.append(self.sublayers.dense_width)
        if experts and not model.remote_code:
            widths.append(experts.parameters // experts.layers // model.hidden_size - experts.count * experts.width)
        return max(widths) * model.hidden_size * self.compute_bytes

    @cached_property
    def weight_bytes(self) -> int:
        if self.lora_rank is None:
            return self.model.parameters * FP32
        return self.base_bytes + self.trained * FP32

    def pixel_bytes(self, tokens: int) -> int:
        """Returns the most bytes that the pixels of so many image tokens can take."""
        return tokens * self.images.values_per_token * self.compute_bytes if self.images else 0

    @property
    def state_bytes(self) -> int:
        """Weights, gradients and moments. All ranks together hold at least this, in any layout."""
        return self.weight_bytes + 3 * FP32 * self.trained

    @property
    def checkpoint_bytes(self) -> int:
        """The weights that are not frozen, and their moments."""
        weights = self.model.parameters if self.lora_rank is None else self.trained
        return FP32 * (weights + 2 * self.trained)


def as_loaded(model: ModelFacts) -> ModelFacts:
    """The trainer leaves out the parts that text does not pass through, unless the model runs its own code."""
    if model.remote_code or not model.unused_parameters:
        return model
    parameters = max(1, model.parameters - model.unused_parameters)
    return model.model_copy(update={"parameters": parameters, "unused_parameters": None})


@lru_cache(maxsize=1024)
def with_padded_experts(workload: Workload, shard_size: int) -> Workload:
    """FSDP gives each shard whole experts, so it pads their number to a multiple of the shards."""
    model, experts = workload.model, workload.sublayers.experts
    if experts is None or model.remote_code:  # A model's own code keeps each expert as a layer, which is cut by rows.
        return workload
    padding = experts.parameters * (-experts.count % shard_size) // experts.count
    sizes = {
        "parameters": model.parameters + padding,
        "largest_block_parameters": model.largest_block_parameters + padding // experts.layers,
        "nf4_parameters": model.nf4_parameters and model.nf4_parameters + padding,
    }
    return replace(workload, model=model.model_copy(update=sizes)) if padding else workload


def _attention_width(model: ModelFacts) -> int:
    """Queries, keys, values and the output of attention, for one token."""
    return 2 * (model.attention_heads + model.key_value_heads) * model.head_size


def _guessed_sublayers(model: ModelFacts) -> SublayerFacts:
    """Takes the blocks to be like Llama's, or to have experts if the model has far more parameters than those would."""
    llama_block = model.hidden_size * (_attention_width(model) + 3 * model.intermediate_size)
    llama = model.layers * llama_block + 2 * model.vocabulary_size * model.hidden_size
    experts = None
    if model.parameters > 2 * llama:
        width = max(1, model.intermediate_size // _USUAL_EXPERTS_PER_TOKEN)
        # With no parameters given, the unknown count of experts changes nothing.
        experts = ExpertFacts(
            layers=model.layers, count=1, parameters=0, per_token=_USUAL_EXPERTS_PER_TOKEN, width=width, shared_width=0
        )
    return SublayerFacts(
        norm_width=2 * model.layers * model.hidden_size,
        attention_layers=model.layers,
        dense_layers=0 if experts else model.layers,
        dense_width=model.intermediate_size,
        activation="other",
        experts=experts,
    )
