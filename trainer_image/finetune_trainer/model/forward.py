"""The model's forward pass as an objective sees it, with packing, context parallelism and chunking hidden."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from finetune_trainer.attention.function import AttentionContext, use_attention_context
from finetune_trainer.kernels.attention.interface import AttentionKernel
from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy, LogitTransform
from finetune_trainer.model.heads.divergence import Compared, Divergence
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packs import Pack
from finetune_trainer.packing.values import NamedValues

T = TypeVar("T")
Pooling = Literal["last", "first", "mean"]
"""The tokens of a document whose hidden states a sequence head reads."""

_RECURRENT_MASK = "create_recurrent_attention_mask"


class Predictions(NamedTuple):
    """The model's predictions. Both tensors have one entry per trained token, in sequence order."""

    logprobs: torch.Tensor
    top_tokens: torch.Tensor
    """The token with the highest logit."""


class Forward:
    """One micro-batch and the model that runs it. Each call of a method that a head implements runs the model again.

    Results are fp32, and cover whole sequences even under context parallelism.
    """

    def __init__(self, examples: Sequence[Sequence[Document]], sequences_per_example: int, values: NamedValues) -> None:
        self.examples = examples
        self.sequences_per_example = sequences_per_example
        self.values = values

    def summed_cross_entropy(self) -> torch.Tensor:
        """Returns the negative sum of `token_logprobs`. It is cheaper to train on, as the head runs only once."""
        raise NotImplementedError("only a language head predicts tokens")

    def token_logprobs(self, temperature: float = 1) -> torch.Tensor:
        """Returns the log-probability of each trained token in sequence order, from logits over `temperature`."""
        raise NotImplementedError("only a language head predicts tokens")

    def predictions(self) -> Predictions:
        """Returns log-probabilities and argmax tokens for evaluation, which takes no gradient through them."""
        raise NotImplementedError("only a language head predicts tokens")

    def sequence_scores(self) -> torch.Tensor:
        """Returns the logits that the stock classifier gives each document alone, as [examples, sequences, outputs]."""
        raise NotImplementedError("only a sequence head scores whole documents")

    def compare(self, divergence: Divergence) -> Compared:
        """Compares the distributions at the trained tokens with a teacher's. Only a language head has them."""
        raise NotImplementedError

    def token_values(self, name: str) -> torch.Tensor:
        """Returns the documents' `token_values` of that name, in the order of `token_logprobs`."""
        return self.values.for_tokens[name] if self.examples else self.values.empty

    def sequence_values(self, name: str) -> torch.Tensor:
        """Returns the documents' `sequence_values` of that name, as [examples, sequences]."""
        values = self.values.for_sequences[name] if self.examples else self.values.empty
        return values.view(len(self.examples), self.sequences_per_example)

    def sequence_vectors(self, name: str, width: int) -> torch.Tensor:
        """Returns the `sequence_values` of that name if each is an array, as [examples, sequences, width]."""
        values = self.values.for_sequences[name] if self.examples else self.values.empty
        return values.view(len(self.examples), self.sequences_per_example, width)

    def sequence_sums(self, token_values: torch.Tensor) -> torch.Tensor:
        """Sums per-token values over each sequence, and returns them as [examples, sequences]."""
        counts = [document.trained_tokens for example in self.examples for document in example]
        owners = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64), output_size=sum(counts))
        owners = owners.to(token_values.device, non_blocking=True)
        # Sum in fp64. In fp32, the order of a GPU's atomic additions would break ties between equal sequences.
        sums = token_values.new_zeros(len(counts), dtype=torch.float64).index_add(0, owners, token_values.double())
        return sums.float().view(len(self.examples), self.sequences_per_example)


class ModelWithLoss(nn.Module):
    """FSDP's root module. The loss is computed inside its forward, because only there is the head's weight gathered."""

    def __init__(
        self,
        model: Any,
        kernel: AttentionKernel | None,
        transform: LogitTransform | None,
        images: ImageInputs | None,
        pooling: Pooling | None = None,
    ) -> None:
        """Without a `kernel` the model runs its own attention, and without a `transform` it builds whole logits."""
        super().__init__()
        self.model = model
        self.kernel = kernel
        self.images = images
        self.pooling = pooling
        sources = map(inspect.getmodule, {type(module) for module in model.modules()})
        self.hybrid_sources = sorted(
            {source.__name__ for source in sources if source and hasattr(source, _RECURRENT_MASK)}
        )
        """The names of the Python modules in which the model makes a padding mask for its recurrent layers."""
        self.cross_entropy = None
        if transform is not None:
            self.cross_entropy = CrossEntropy(len(model.get_output_embeddings().weight), transform)

    def forward(self, compute_loss: Callable[[], T]) -> T:
        """Calls the function between FSDP's forward hooks. It runs the model through `logits`."""
        return compute_loss()

    def logits(self, pack: Pack) -> torch.Tensor:
        """Runs the model on this rank's tokens of the pack. Call it only inside `forward`."""
        kernel, images = self.kernel, self.images
        inputs: dict[str, Any] = {}
        if images and pack.images:
            inputs = images.for_pack(pack, own_attention=kernel is None)
        elif len(pack.document_lengths) > 1 or pack.segments.group is not None:
            # A single unsharded document gets no position ids, so that the model can number the tokens itself. RoBERTa,
            # for example, starts at 2.
            inputs = {"position_ids": pack.positions[None]}
        with self.attending(pack):
            return logits_of(self.model, pack.tokens[None], **inputs)

    @contextmanager
    def attending(self, pack: Pack) -> Iterator[None]:
        """Tells the model's layers about the pack that goes through them during the block."""
        with _without_recurrent_masks(self.hybrid_sources):
            if self.kernel is None:
                yield
                return
            bidirectional_images = self.images.family.bidirectional if self.images else None
            with use_attention_context(AttentionContext(pack, self.kernel, bidirectional_images=bidirectional_images)):
                yield


def logits_of(model: Any, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Takes tokens as [1, T], and returns logits as [T, vocabulary], or those of a sequence head as [outputs]."""
    logits: torch.Tensor = model(input_ids=tokens, **inputs, **model_options(model, tokens)).logits
    return logits.squeeze(0)


def model_options(model: Any, tokens: torch.Tensor) -> dict[str, Any]:
    """Returns the arguments with which a model runs on unpadded tokens, and keeps no cache."""
    parameters = forward_parameters(model.__class__)
    options: dict[str, Any] = {}
    if {"use_cache", "kwargs"} & parameters:
        options["use_cache"] = False
    if "attention_mask" in parameters:
        # Without a mask, transformers scans the position ids for document boundaries, which synchronizes the GPU.
        options["attention_mask"] = torch.ones_like(tokens)
    return options


@cache
def forward_parameters(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


@contextmanager
def _without_recurrent_masks(sources: Sequence[str]) -> Iterator[None]:
    """Skips building the padding mask for recurrent layers during the block.

    Our mask is all ones, so transformers would drop it anyway, but only after synchronizing the GPU to check.
    """
    stock = {sys.modules[name]: getattr(sys.modules[name], _RECURRENT_MASK) for name in sources}
    for source in stock:
        setattr(source, _RECURRENT_MASK, lambda *_, **__: None)
    try:
        yield
    finally:
        for source, function in stock.items():
            setattr(source, _RECURRENT_MASK, function)
