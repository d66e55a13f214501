"""What a job's memory depends on: the workload, which the spec and the facts fix, and the layout, which is chosen."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from finetune_api.facts import (
    NF4_BLOCK,
    ExpertFacts,
    ImageFacts,
    ModelFacts,
    RewardModelFacts,
    SublayerFacts,
    TrainedFacts,
)
from finetune_api.plan import MAX_ANSWERS_PER_BATCH
from finetune_api.spec.sources import Quantization

FP32 = 4
_NF4 = 0.5 + FP32 / NF4_BLOCK
_USUAL_EXPERTS_PER_TOKEN = 8
_EXPERT_LOAD_SPREAD = 0.5
"""The assumed standard deviation of the tokens that an expert gets, relative to the mean."""


class TrainingLayout(NamedTuple):
    """The fields of a plan that decide a rank's memory and speed."""

    shard_size: int
    context_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    keep_gathered: bool = False
    recomputed_percent: int | None = None
    expert_parallel: int = 1

    def recomputed(self, blocks: int) -> int:
        """Returns how many of `blocks` blocks of one kind the trainer recomputes."""
        if not self.activation_checkpointing:
            return 0
        return math.ceil(blocks * (self.recomputed_percent or 100) / 100)


class Generation(NamedTuple):
    """The answers that the model generates at each evaluation and, if it trains on them, in each step."""

    prompts: int
    """The number of held-out prompts."""
    longest_prompt: int
    new_tokens: int
    """The most tokens in one answer."""
    step_prompts: int = 0
    answers_per_prompt: int = 0

    @property
    def longest(self) -> int:
        """Tokens in the longest prompt and its answer."""
        return self.longest_prompt + self.new_tokens

    def most_answers(self, ranks: int) -> int:
        """Returns the most answers in a batch. Each rank has prompts of its own, also under context parallelism."""
        return min(MAX_ANSWERS_PER_BATCH, max(math.ceil(self.prompts / ranks), self.step_answers(ranks)))

    def step_answers(self, ranks: int) -> int:
        """Returns the most answers that a rank samples in a step. It takes all answers to each of its prompts."""
        return math.ceil(self.step_prompts / ranks) * self.answers_per_prompt


@dataclass(frozen=True)
class Workload:
    model: ModelFacts
    lora_rank: int | None
    compute_bytes: int
    """The size of a number in the compute precision."""
    longest: int
    """Tokens in the longest example."""
    eager: bool = False
    """Whether attention is eager, and so materializes its scores for one block of queries at a time."""
    on_cpu: bool = False
    """Whether the job trains on CPU, where most fused layers are unavailable."""
    longest_computed: int | None = None
    """The tokens in the longest preference pair if its prompt is computed once."""
    longest_computed_split: int | None = None
    """The same under context parallelism."""
    shares_prompts: bool = False
    """Whether a pack computes a prompt once for all the answers that were sampled for it."""
    quantization: Quantization | None = None
    adapts_experts: bool = False
    images: ImageFacts | None = None
    tower_parameters: int = 0
    """The parameters of the vision tower, which every rank holds unsharded. It is 0 if the data has no images."""
    generation: Generation | None = None
    only_evaluates: bool = False
    """Whether the job has no steps, and so no gradients, optimizer state or checkpoints."""
    keeps_reference: bool = False
    """Whether each rank keeps a copy of its shard of the trained weights, and runs it on every example."""
    scores_sequences: bool = False
    """Whether the model has a small head for whole sequences, and so neither a language head nor logits."""
    teacher_model: ModelFacts | None = None
    reward_models: RewardModelFacts | None = None
    expert_parallel: int = 1
    """Set by `with_padded_experts` if `model` counts only the experts that one rank computes."""

    def __hash__(self) -> int:
        """Hashes only a few fields, because planning does many cache lookups and hashing all the facts is slow."""
        return hash((self.model.parameters, self.lora_rank, self.longest))

    @cached_property
    def teacher(self) -> "Workload | None":
        """The teacher's own workload. It is frozen, and runs forward on the same packs as the student."""
        if self.teacher_model is None:
            return None
        model = as_loaded(self.teacher_model)
        return Workload(model, None, self.compute_bytes, self.longest, self.eager, self.on_cpu, only_evaluates=True)

    @property
    def half_precision(self) -> bool:
        return self.compute_bytes < FP32

    @property
    def frozen_base(self) -> bool:
        """Whether the base model's weights are held in the compute precision, with no fp32 master weights."""
        return self.lora_rank is not None or self.only_evaluates

    @cached_property
    def sublayers(self) -> SublayerFacts:
        return self.model.sublayers or _guessed_sublayers(self.model)

    @cached_property
    def has_one_sublayer_per_block(self) -> bool:
        """Whether each block is a single sublayer, as in NemotronH, and not a token mixer plus a feed-forward layer."""
        facts = self.sublayers
        special_layers = sum(kind.layers for kind in (facts.experts, facts.mamba, facts.linear_attention) if kind)
        return facts.attention_layers + facts.dense_layers + special_layers == self.model.layers

    @cached_property
    def block_kinds(self) -> tuple[int, ...]:
        """The number of blocks of each kind, as far as the facts tell them apart."""
        facts = self.sublayers
        if linear := facts.linear_attention:
            return (facts.attention_layers, linear.layers)
        if not self.has_one_sublayer_per_block:
            return (self.model.layers,)
        special_layers = (kind.layers for kind in (facts.experts, facts.mamba) if kind)
        return (facts.attention_layers, facts.dense_layers, *special_layers)

    def recomputed_blocks(self, layout: TrainingLayout) -> int:
        return sum(map(layout.recomputed, self.block_kinds))

    def longest_per_rank(self, context_parallel: int) -> int:
        """Returns the tokens of the longest example that one rank computes."""
        computed = self.longest_computed if context_parallel == 1 else self.longest_computed_split
        return -(-(computed or self.longest) // context_parallel)

    def rank_imbalance(self, expert_parallel: int) -> float:
        """Returns the tokens of an expert group's busiest rank over the mean, if experts' loads are independent."""
        experts_per_rank = self.sublayers.experts.count / expert_parallel if self.sublayers.experts else 1
        return 1 + _EXPERT_LOAD_SPREAD * math.sqrt(2 * math.log(expert_parallel) / experts_per_rank)

    def uses_fsdp(self, layout: TrainingLayout, ranks: int) -> bool:
        """Returns whether the trainer uses FSDP.

        A single rank uses it only to cast the weights to half precision, if it has no room for a copy of them all.
        """
        return ranks > 1 or (not self.frozen_base and self.half_precision and not layout.keep_gathered)

    def gathers_blocks(self, layout: TrainingLayout, ranks: int) -> bool:
        """Returns whether FSDP manages the blocks' weights. A frozen base that is not sharded is used in place."""
        return layout.shard_size > 1 if self.frozen_base else self.uses_fsdp(layout, ranks)

    @cached_property
    def trained(self) -> int:
        """The number of parameters that get gradients and AdamW moments."""
        if self.only_evaluates:
            return 0
        if self.lora_rank is None and self.model.trained is None:
            return self.model.parameters - (self.model.unused_parameters or 0)
        return self.adapter_parameters + self.master_parameters

    @cached_property
    def master_parameters(self) -> int:
        """The number of the model's own parameters that are held in fp32, to be trained in full."""
        if self.only_evaluates and self.lora_rank is None:
            return 0
        if self.model.trained:
            return min(self.model.trained.parameters, self.model.parameters)
        return 0 if self.frozen_base else self.model.parameters

    @cached_property
    def trained_part(self) -> TrainedFacts:
        """Which of the model's own weights are trained, also where the facts leave that to the method."""
        is_full = not self.frozen_base
        return self.model.trained or TrainedFacts(
            parameters=self.master_parameters,
            block_parameters=self.block_parameters if is_full else 0,
            embedding=is_full,
            head=is_full,
            backward_layers=self.model.layers,
        )

    @property
    def trained_root_parameters(self) -> int:
        """The parameters of the embedding and the head that are trained."""
        part, table = self.trained_part, self.model.vocabulary_size * self.model.hidden_size
        tables = table * (part.embedding + (part.head and not self.model.tied_embeddings))
        # The facts do not say whether the per-layer embedding is trained, so it counts if that many parameters are.
        return tables + (self.per_layer_parameters if part.parameters >= tables + self.per_layer_parameters else 0)

    @property
    def per_layer_parameters(self) -> int:
        return self.model.vocabulary_size * (self.model.per_layer_width or 0)

    @property
    def backward_fraction(self) -> float:
        """The fraction of the blocks that the backward pass goes through."""
        return min(1, self.trained_part.backward_layers / self.model.layers)

    @cached_property
    def adapter_parameters(self) -> int:
        model = self.model
        if self.lora_rank is None:
            return 0
        # Facts without `sublayers` count every expert's matrices in `lora_width`, though LoRA adapts none of them.
        counts_experts = model.sublayers is None and self.sublayers.experts and not model.remote_code
        if model.lora_width and not counts_experts:
            return self.lora_rank * (model.lora_width + self._expert_lora_width)
        llama_block = 7 * model.hidden_size + _attention_width(model) + 3 * model.intermediate_size
        return self.lora_rank * model.layers * llama_block

    @property
    def _expert_lora_width(self) -> int:
        """What adapters on experts add to `lora_width`.

        Each expert has two matrices, each with one hidden-size side.
        """
        experts, hidden = self.sublayers.experts, self.model.hidden_size
        if not (self.adapts_experts and experts) or self.model.remote_code:
            return 0
        return 2 * hidden * experts.count * experts.layers + experts.parameters // hidden

    @property
    def head_parameters(self) -> int:
        """The parameters of the language head, whether or not it is tied to the embedding."""
        return 0 if self.scores_sequences else self.model.vocabulary_size * self.model.hidden_size

    @property
    def root_parameters(self) -> int:
        """The parameters of the embeddings and the head, which FSDP's root unit holds."""
        head = self.model.vocabulary_size * self.model.hidden_size
        return (head if self.model.tied_embeddings else 2 * head) + self.per_layer_parameters

    @property
    def block_parameters(self) -> int:
        """The parameters of the largest block."""
        model = self.model
        return model.largest_block_parameters or max(0, model.parameters - self.root_parameters) // model.layers

    @cached_property
    def base_bytes(self) -> int:
        """The bytes of the base model's weights in the compute precision, or as codes and scales where quantized."""
        model = self.model
        in_blocks = max(0, model.parameters - self.root_parameters)
        quantized, size = 0, _NF4
        if self.quantization:
            quantized = in_blocks if model.nf4_parameters is None else model.nf4_parameters
        if self.quantization == "int8":
            # Each row has a scale, and most rows are as long as the hidden size.
            quantized, size = quantized + (model.int8_only_parameters or 0), 1 + FP32 / model.hidden_size
        return int(quantized * size + (model.parameters - quantized) * self.compute_bytes)

    @cached_property
    def block_bytes(self) -> int:
        """The bytes of the largest block once it is all-gathered."""
        block, size = self.block_parameters, self.compute_bytes
        if self.quantization:
            in_blocks = max(1, self.model.parameters - self.root_parameters)
            return block * (self.base_bytes - self.root_parameters * size) // in_blocks
        return block * size

    @cached_property
    def dequantized_bytes(self) -> int:
        """The bytes of the largest weight that is dequantized at once.

        A layer's experts count as one weight.
        """
        if not self.quantization:
            return 0
        model, experts = self.model, self.sublayers.experts
        widths = [model.attention_heads * model.head_size]
        if self.sublayers.dense_layers:
            widths.append(self.sublayers.dense_width)
        if experts and not model.remote_code:
            in_layer = experts.parameters // experts.layers // model.hidden_size - experts.count * experts.width
            widths.append(in_layer // self.expert_parallel)
        return max(widths) * model.hidden_size * self.compute_bytes

    @cached_property
    def weight_bytes(self) -> int:
        masters = self.master_parameters * (FP32 - self.compute_bytes)
        return self.base_bytes + masters + self.adapter_parameters * FP32

    @property
    def layer_cache_bytes(self) -> int:
        """The bytes of one token's keys and values in one attention layer."""
        return 2 * self.model.key_value_heads * self.model.head_size * self.compute_bytes

    def pixel_bytes(self, tokens: int) -> int:
        """Returns the most bytes that the pixels of so many image tokens can take."""
        return tokens * self.images.values_per_token * self.compute_bytes if self.images else 0

    @property
    def state_bytes(self) -> int:
        """The bytes of weights, gradients and AdamW moments. All ranks together hold at least this, in any layout."""
        return self.weight_bytes + 3 * FP32 * self.trained + (self.teacher.weight_bytes if self.teacher else 0)

    @property
    def checkpoint_bytes(self) -> int:
        """The bytes of a checkpoint, which holds the weights that are not frozen and their AdamW moments."""
        weights = self.trained if self.frozen_base or self.model.trained else self.model.parameters
        return FP32 * (weights + 2 * self.trained)


def as_loaded(model: ModelFacts) -> ModelFacts:
    """Returns the facts of the model as the trainer loads it.

    The trainer leaves out the parts that text does not pass through, unless the model runs remote code.
    """
    if model.remote_code or not model.unused_parameters:
        return model
    parameters = max(1, model.parameters - model.unused_parameters)
    return model.model_copy(update={"parameters": parameters, "unused_parameters": None})


def without_language_head(model: ModelFacts) -> ModelFacts:
    """Returns the facts of the model with its embedding as its only table, which is what tied embeddings come to.

    The files of a model that is a classifier already have no such head, so it is taken off only if there is room for
    one beside the blocks and the embedding.
    """
    table = model.vocabulary_size * model.hidden_size
    outside_blocks = model.parameters - (model.unused_parameters or 0) - model.layers * model.largest_block_parameters
    has_own_head = not model.tied_embeddings and outside_blocks > 1.5 * table
    return model.model_copy(update={"tied_embeddings": True, "parameters": model.parameters - has_own_head * table})


@lru_cache(maxsize=1024)
def with_padded_experts(workload: Workload, shard_size: int, expert_parallel: int = 1) -> Workload:
    """Returns the workload with FSDP's padding of the experts added.

    FSDP gives each shard whole experts, so it pads their number to a multiple of the shard size. With
    `expert_parallel`, the result has only the experts that one rank gathers and computes.
    """
    model, experts = workload.model, workload.sublayers.experts
    # Remote code keeps each expert as its own layer, whose weights are sharded along dimension 0.
    if experts is None or model.remote_code:
        return workload
    gathered = (experts.count + -experts.count % shard_size) // expert_parallel
    padding = experts.parameters * (gathered - experts.count) // experts.count
    sizes: dict[str, object] = {
        "parameters": model.parameters + padding,
        "largest_block_parameters": max(0, workload.block_parameters + padding // experts.layers),
        "nf4_parameters": model.nf4_parameters and max(0, model.nf4_parameters + padding),
    }
    if (part := model.trained) and part.block_parameters >= max(1, experts.parameters // experts.layers):
        block_padding, blocks = padding // experts.layers, min(experts.layers, part.parameters // part.block_parameters)
        padded = {
            "parameters": part.parameters + blocks * block_padding,
            "block_parameters": part.block_parameters + block_padding,
        }
        sizes["trained"] = part.model_copy(update=padded)
    if not padding and expert_parallel == 1:
        return workload
    return replace(workload, model=model.model_copy(update=sizes), expert_parallel=expert_parallel)


def _attention_width(model: ModelFacts) -> int:
    """Returns the combined width of one token's queries, keys, values and attention output."""
    return 2 * (model.attention_heads + model.key_value_heads) * model.head_size


def _guessed_sublayers(model: ModelFacts) -> SublayerFacts:
    """Guesses the sublayers for facts that lack them.

    It assumes Llama's blocks, or a mixture of experts if the model has far more parameters than those would give.
    """
    llama_block = model.hidden_size * (_attention_width(model) + 3 * model.intermediate_size)
    llama = model.layers * llama_block + 2 * model.vocabulary_size * model.hidden_size
    experts = None
    if model.parameters > 2 * llama:
        width = max(1, model.intermediate_size // _USUAL_EXPERTS_PER_TOKEN)
        # The number of experts is unknown, but it has no effect while `parameters` is 0.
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
