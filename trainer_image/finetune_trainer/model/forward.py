"""A micro-batch's way through the model, as an objective sees it: without packing, context parallelism or chunks."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn import functional

from finetune_trainer.attention.function import AttentionContext, use_attention_context
from finetune_trainer.base.mesh import Axis
from finetune_trainer.kernels.attention.interface import AttentionKernel
from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy, LogitTransform
from finetune_trainer.model import head
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.packing.packs import Pack

T = TypeVar("T")

_RECURRENT_MASK = "create_recurrent_attention_mask"


class Predictions(NamedTuple):
    """For every trained token, sequence after sequence."""

    logprobs: torch.Tensor
    choices: torch.Tensor
    """The token that the model would choose."""


class Forward(ABC):
    """Each call of the first two methods runs the model. Results are fp32, and cover every sequence whole."""

    examples: Sequence[Sequence[Document]]
    sequences_per_example: int
    reference_logprobs: torch.Tensor | float = 0.0
    """[examples, sequences]: each sequence's sum under the model before step 1. The start-up check has none."""
    mean_trained_tokens: float = 1.0
    """In an example's first sequence, over the whole step or over all held-out examples."""

    @abstractmethod
    def summed_cross_entropy(self) -> torch.Tensor:
        """The negative sum of `token_logprobs`, which is cheaper to train on, since the head runs only once."""

    @abstractmethod
    def token_logprobs(self) -> torch.Tensor:
        """The log-probability of every trained token, sequence after sequence."""

    def sequence_sums(self, token_values: torch.Tensor) -> torch.Tensor:
        """Sums a value for each trained token into [examples, sequences]."""
        counts = [document.trained_tokens for example in self.examples for document in example]
        owners = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64), output_size=sum(counts))
        owners = owners.to(token_values.device, non_blocking=True)
        # Summed in fp32, the order of a GPU's atomic additions would decide between sequences that should tie.
        sums = token_values.new_zeros(len(counts), dtype=torch.float64).index_add(0, owners, token_values.double())
        return sums.float().view(len(self.examples), self.sequences_per_example)


class ModelWithLoss(nn.Module):
    """FSDP's root. The loss is computed inside its forward, where the head's weight is gathered."""

    def __init__(
        self, model: Any, kernel: AttentionKernel | None, transform: LogitTransform | None, images: ImageInputs | None
    ) -> None:
        """Without a `kernel` the model runs its own attention, and without a `transform` it builds whole logits."""
        super().__init__()
        self.model = model
        self.kernel = kernel
        self.images = images
        sources = map(inspect.getmodule, {type(module) for module in model.modules()})
        self.hybrid_sources = sorted(
            {source.__name__ for source in sources if source and hasattr(source, _RECURRENT_MASK)}
        )
        """The names of the Python modules in which the model makes a padding mask for its recurrent layers."""
        self.cross_entropy = None
        if transform is not None:
            self.cross_entropy = CrossEntropy(len(model.get_output_embeddings().weight), transform)

    def forward(
        self, loss_fn: "Callable[[PackedForward], T]", micro_batch: MicroBatch, gradient_scale: torch.Tensor
    ) -> T:
        """`gradient_scale` is what `loss.backward` will be given. The chunked head needs it in the forward pass."""
        return loss_fn(PackedForward(self, micro_batch, gradient_scale))


class PackedForward(Forward):
    def __init__(self, root: ModelWithLoss, micro_batch: MicroBatch, gradient_scale: torch.Tensor) -> None:
        self.examples = micro_batch.examples
        self.sequences_per_example = micro_batch.sequences_per_example
        if micro_batch.reference_logprobs is not None:
            self.reference_logprobs = micro_batch.reference_logprobs
        self.mean_trained_tokens = micro_batch.mean_trained_tokens
        self._root = root
        self._packs = micro_batch.packs
        self._context = Axis(micro_batch.packs[0].segments.group)
        self._gradient_scale = gradient_scale

    def summed_cross_entropy(self) -> torch.Tensor:
        cross_entropy = self._root.cross_entropy
        if cross_entropy is None:
            return -self.token_logprobs().sum()
        inputs = map(self._head_inputs, self._packs)
        losses = [head.summed_cross_entropy(own, cross_entropy, self._gradient_scale) for own in inputs]
        return self._summed_over_context(torch.stack(losses).sum())

    def token_logprobs(self) -> torch.Tensor:
        return self._of_all_targets([self._own_logprobs(pack) for pack in self._packs])

    def predictions(self) -> Predictions:
        """Runs the model once, for evaluation."""
        logprobs, choices = zip(*map(self._own_predictions, self._packs), strict=True)
        return Predictions(self._of_all_targets(logprobs), self._of_all_targets(choices))

    def _of_all_targets(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        """`values` has, for each pack, those of the targets that this rank holds."""
        parts = [
            own.new_zeros(pack.target_count).index_copy(0, pack.target_places, own)
            for pack, own in zip(self._packs, values, strict=True)
        ]
        return self._summed_over_context(torch.cat(parts))

    def _own_logprobs(self, pack: Pack) -> torch.Tensor:
        if self._root.cross_entropy is not None:
            return head.token_logprobs(self._head_inputs(pack), self._root.cross_entropy)
        return self._own_predictions(pack)[0]

    def _own_predictions(self, pack: Pack) -> tuple[torch.Tensor, torch.Tensor]:
        if self._root.cross_entropy is not None:
            return head.predictions(self._head_inputs(pack), self._root.cross_entropy)
        logits = self._logits(pack).index_select(0, pack.target_rows)
        return -functional.cross_entropy(logits.float(), pack.targets, reduction="none"), logits.argmax(dim=1)

    def _head_inputs(self, pack: Pack) -> head.HeadInputs:
        layer = self._root.model.get_output_embeddings()
        with _input_captured(layer) as captured:
            self._logits(pack)
        weight = layer.weight
        hidden = captured[0].flatten(0, -2).index_select(0, pack.target_rows)
        return head.HeadInputs(hidden.to(weight.dtype), weight, getattr(layer, "bias", None), pack.targets)

    def _logits(self, pack: Pack) -> torch.Tensor:
        model, kernel, images = self._root.model, self._root.kernel, self._root.images
        inputs: dict[str, Any] = {}
        if images and pack.images:
            inputs = images.of_pack(pack, own_attention=kernel is None)
        elif len(pack.document_lengths) > 1 or pack.segments.group is not None:
            # Left to itself on one whole document, a model counts positions its own way, as RoBERTa does from 2.
            inputs = {"position_ids": pack.positions[None]}
        with _without_recurrent_masks(self._root.hybrid_sources):
            if kernel is None:
                return logits_of(model, pack.tokens[None], **inputs)
            bidirectional_images = images is not None and images.family.bidirectional
            with use_attention_context(AttentionContext(pack, kernel, bidirectional_images=bidirectional_images)):
                return logits_of(model, pack.tokens[None], **inputs)

    def _summed_over_context(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank of the group computes the same loss from the sum, so each can take its own part's gradient."""
        if self._context.size == 1:
            return own
        whole = self._context.sum_(own.detach().clone())
        return whole + (own - own.detach())


def logits_of(model: Any, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """[T, vocabulary] for tokens [1, T]."""
    parameters = _forward_parameters(model.__class__)
    options: dict[str, Any] = {}
    if {"use_cache", "kwargs"} & parameters:
        options["use_cache"] = False
    if "attention_mask" in parameters:
        # With no mask, transformers searches the positions for documents, which waits for the device.
        options["attention_mask"] = torch.ones_like(tokens)
    logits: torch.Tensor = model(input_ids=tokens, **inputs, **options).logits
    return logits.squeeze(0)


@cache
def _forward_parameters(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


@contextmanager
def _without_recurrent_masks(sources: Sequence[str]) -> Iterator[None]:
    """transformers gives recurrent layers no mask if ours is all ones, and waits for the device to find that out."""
    stock = {sys.modules[name]: getattr(sys.modules[name], _RECURRENT_MASK) for name in sources}
    for source in stock:
        setattr(source, _RECURRENT_MASK, lambda *_, **__: None)
    try:
        yield
    finally:
        for source, function in stock.items():
            setattr(source, _RECURRENT_MASK, function)


@contextmanager
def _input_captured(layer: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Captures the head's input and passes on only its first token, so that the whole logits are never built."""
    captured: list[torch.Tensor] = []

    def capture(_: nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        captured.append(inputs[0])
        return (inputs[0][..., :1, :].detach(),)

    with layer.register_forward_pre_hook(capture):
        yield captured
