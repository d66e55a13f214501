"""The language head's forward pass, once on packs for training and once with stock transformers for the checks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from finetune_trainer.base.comparison import stock_code
from finetune_trainer.base.mesh import Axis
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.model.forward import Forward, ModelWithLoss, Predictions, logits_of
from finetune_trainer.model.heads import chunked_loss
from finetune_trainer.model.heads.divergence import ChunkDivergence, Compared, Divergence, LogitFactors, compare_whole
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.packing.packs import Pack, pack_documents
from finetune_trainer.packing.values import NamedValues


class PackedForward(Forward):
    """The Forward for training. Under context parallelism, each method that runs the model is a collective."""

    def __init__(self, root: ModelWithLoss, micro_batch: MicroBatch, gradient_scale: torch.Tensor) -> None:
        super().__init__(micro_batch.examples, micro_batch.sequences_per_example, micro_batch.values)
        self._root = root
        self._packs = micro_batch.packs
        self._context = Axis(micro_batch.packs[0].segments.group)
        self._gradient_scale = gradient_scale

    def summed_cross_entropy(self) -> torch.Tensor:
        cross_entropy = self._root.cross_entropy
        if cross_entropy is None:
            return -self.token_logprobs().sum()
        inputs = (_head_inputs(self._root, pack) for pack in self._packs)
        losses = [chunked_loss.summed_loss(own, cross_entropy, self._gradient_scale) for own in inputs]
        return self._summed_over_context(torch.stack(losses).sum())

    def token_logprobs(self, temperature: float = 1) -> torch.Tensor:
        return self._gathered([self._own_logprobs(pack, temperature) for pack in self._packs])

    def predictions(self) -> Predictions:
        logprobs, top_tokens = zip(*map(self._own_predictions, self._packs), strict=True)
        return Predictions(self._gathered(logprobs), self._gathered(top_tokens))

    def compare(self, divergence: Divergence) -> Compared:
        losses, agreements, logprobs = zip(
            *(self._own_comparison(pack, divergence) for pack in self._packs), strict=True
        )
        sums = (self._summed_over_context(torch.stack(own).sum()) for own in (losses, agreements))
        return Compared(next(sums), next(sums), self._gathered(logprobs))

    def _own_comparison(self, pack: Pack, divergence: Divergence) -> Compared:
        # The teacher runs first, so that its activations are gone before the trained model's are made.
        teacher, cross_entropy = divergence.teacher.logit_factors(pack), self._root.cross_entropy
        if cross_entropy is None:
            return compare_whole(_whole_logits(self._root, pack), teacher, pack.targets, divergence)
        chunk_loss = ChunkDivergence(
            teacher, pack.targets, divergence, cross_entropy.transform, cross_entropy.vocabulary_size
        )
        rows = torch.arange(len(pack.targets), device=pack.targets.device)
        loss = chunked_loss.summed_loss(
            _head_inputs(self._root, pack)._replace(targets=rows), chunk_loss, self._gradient_scale
        )
        return Compared(loss, chunk_loss.agreements, chunk_loss.logprobs)

    def _gathered(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        """Takes, for each pack, the values of this rank's targets, and returns those of all targets in order."""
        parts = [
            own.new_zeros(pack.target_count).index_copy(0, pack.target_indices, own)
            for pack, own in zip(self._packs, values, strict=True)
        ]
        return self._summed_over_context(torch.cat(parts))

    def _own_logprobs(self, pack: Pack, temperature: float) -> torch.Tensor:
        if self._root.cross_entropy is not None:
            return chunked_loss.token_logprobs(_head_inputs(self._root, pack), self._root.cross_entropy, temperature)
        return _logprobs(_whole_logits(self._root, pack), pack.targets, temperature)

    def _own_predictions(self, pack: Pack) -> tuple[torch.Tensor, torch.Tensor]:
        if self._root.cross_entropy is not None:
            return chunked_loss.predictions(_head_inputs(self._root, pack), self._root.cross_entropy)
        logits = _whole_logits(self._root, pack)
        return _logprobs(logits, pack.targets), logits.argmax(dim=1)

    def _summed_over_context(self, own: torch.Tensor) -> torch.Tensor:
        """Returns the sum over the context group, with a gradient that flows only through this rank's own term."""
        if self._context.size == 1:
            return own
        whole = self._context.sum_(own.detach().clone())
        return whole + (own - own.detach())


class StockForward(Forward):
    """Runs one document at a time, with whole logits. Raises CheckFailed if stock transformers cannot run the model."""

    def __init__(self, model: Any, examples: Sequence[Sequence[Document]], images: ImageInputs | None = None) -> None:
        self._device = next(model.parameters()).device
        values = NamedValues.of(examples).map_tensors(lambda tensor: tensor.to(self._device))
        super().__init__(examples, len(examples[0]), values)
        self._model = model
        self._images = images

    def summed_cross_entropy(self) -> torch.Tensor:
        return -self.token_logprobs().sum()

    def token_logprobs(self, temperature: float = 1) -> torch.Tensor:
        return self.predictions(temperature).logprobs

    def predictions(self, temperature: float = 1) -> Predictions:
        parts = [self._predict(document, temperature) for example in self.examples for document in example]
        return Predictions(*map(torch.cat, zip(*parts, strict=True)))

    def compare(self, divergence: Divergence) -> Compared:
        parts = []
        for document in (document for example in self.examples for document in example):
            pack = pack_documents([document]).map_tensors(lambda tensor: tensor.to(self._device))
            logits = self._logits(document)[pack.predictor_indices]
            parts.append(compare_whole(logits, divergence.teacher.logit_factors(pack), pack.targets, divergence))
        losses, agreements, logprobs = zip(*parts, strict=True)
        return Compared(torch.stack(losses).sum(), torch.stack(agreements).sum(), torch.cat(logprobs))

    def _predict(self, document: Document, temperature: float) -> Predictions:
        logits, targets = self._logits(document), torch.from_numpy(document.targets).to(self._device)
        logprobs, trained = _logprobs(logits, targets, temperature), targets != IGNORED
        return Predictions(logprobs[trained], logits.argmax(dim=1)[trained])

    def _logits(self, document: Document) -> torch.Tensor:
        tokens = torch.from_numpy(document.tokens).to(self._device)
        inputs = self._images.for_document(tokens, document.images) if self._images and document.images else {}
        with stock_code():
            return logits_of(self._model, tokens[None], **inputs).float()


def logit_factors(root: ModelWithLoss, pack: Pack) -> LogitFactors:
    """Runs a model on the pack up to its head. Call it inside `root`'s forward."""
    if root.cross_entropy is None:
        return LogitFactors(_whole_logits(root, pack))
    hidden, weight, bias, _ = _head_inputs(root, pack)
    return LogitFactors(hidden, weight, bias, root.cross_entropy.transform)


def _whole_logits(root: ModelWithLoss, pack: Pack) -> torch.Tensor:
    return root.logits(pack).index_select(0, pack.predictor_indices)


def _head_inputs(root: ModelWithLoss, pack: Pack) -> chunked_loss.HeadInputs:
    layer = root.model.get_output_embeddings()
    with _input_captured(layer) as captured:
        root.logits(pack)
    weight = layer.weight
    hidden = captured[0].flatten(0, -2).index_select(0, pack.predictor_indices)
    return chunked_loss.HeadInputs(hidden.to(weight.dtype), weight, getattr(layer, "bias", None), pack.targets)


def _logprobs(logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1) -> torch.Tensor:
    scores = logits.float() if temperature == 1 else logits.float() / temperature
    return -functional.cross_entropy(scores, targets, reduction="none")


@contextmanager
def _input_captured(layer: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Captures the head's input and passes on only its first token, so that the whole logits are never built."""
    captured: list[torch.Tensor] = []

    def capture(_: nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        captured.append(inputs[0])
        return (inputs[0][..., :1, :].detach(),)

    with layer.register_forward_pre_hook(capture):
        yield captured
