"""Checks each way of packing on a miniature of the model, against the same miniature in stock transformers.

This runs in fp32 on the CPU, where even a small leak between documents shows. `step.py` then covers the device.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import (
    TOLERANCES,
    Tensors,
    randomize,
    relative_errors,
    require_close,
    stock_code,
    under_test,
)
from finetune_trainer.base.mesh import Axis
from finetune_trainer.checks.gradients import named_gradients
from finetune_trainer.checks.kernel import AttentionVariant
from finetune_trainer.checks.miniature import MiniatureScale, miniature
from finetune_trainer.checks.miniature_images import miniature_inputs, with_images
from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.attention.segmentwise import eager
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.forward import Forward, ModelWithLoss, logits_of
from finetune_trainer.model.heads.sequence import find_pooling, hidden_states
from finetune_trainer.model.transforms.isolation import apply_patches
from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.documents import Document, Indices, scored_document
from finetune_trainer.packing.packer import Packer
from finetune_trainer.packing.segments import Segments

_SCALE = MiniatureScale(vocabulary=128, threshold=8, rope_length=16)
# The lengths are on both sides of the RoPE switch. They ascend, because stock dynamic RoPE remembers the longest one.
_LENGTHS = np.array([13, 21, 34])
_SHARED_PREFIX = 11
"""More than half of the second document, so that it is shared under context parallelism too."""
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


class MiniatureCheck:
    def __init__(
        self, architecture: Architecture, disabled_patches: Collection[str], family: ImageFamily | None = None
    ) -> None:
        """Computes the stock loss and gradients. With a `family`, the documents contain images.

        Raises CheckFailed if transformers cannot build or run the miniature.
        """
        self._disabled_patches = disabled_patches
        self._models: dict[str, Any] = {}
        self.variants: dict[AttentionVariant, None] = {}
        """The attention variants that the checks have seen so far, as a set with the same order on every rank."""
        self.patches: list[str] = []
        self.architecture = miniature(architecture, _SCALE)
        self._scores_sequences = architecture.head.scores_sequences
        if family:  # Use an id that the check's random documents do not contain.
            self.architecture.config.image_token_id = _SCALE.vocabulary - 1
        self.images = miniature_inputs(family, self.architecture.config) if family else None
        with stock_code():
            self.stock = self.architecture.build("eager").train()
        randomize(self.stock)
        self._vocabulary = min(self.architecture.config.get_text_config().vocab_size, _SCALE.vocabulary // 2)
        self._documents = self.documents(seed=0)
        tokens = self._documents[0].tokens
        if not torch.equal(self._stock_logits(tokens), self._stock_logits(tokens)):
            self.stock.eval()  # The model is random in training mode, and two layouts would draw different numbers.
        examples = [[document] for document in self._documents]
        loss = self._summed_loss(architecture.head.stock_forward(self.stock, examples, self.images))
        with stock_code():
            loss.backward()
        self._stock_result = _result(loss.detach(), named_gradients(self.stock))
        self.logit_transform = self._find_logit_transform()
        """The model's scale and soft cap on its logits. None if the chunked loss cannot reproduce them."""
        self.pooling = find_pooling(self.stock, self._documents[0]) if self._scores_sequences else None
        """How a sequence head reduces a document to one hidden state. None if no known way reproduces its scores."""

    def documents(self, seed: int) -> list[Document]:
        """Returns three random documents. The first two share a prefix, and the last has the special tokens."""
        config = self.architecture.config.get_text_config()
        random = np.random.RandomState(seed)
        vocabulary = self._vocabulary
        sequences = [random.randint(vocabulary, size=int(length)) for length in _LENGTHS]
        sequences[1][:_SHARED_PREFIX] = sequences[0][:_SHARED_PREFIX]
        for offset, name in enumerate(("mask_token_id", "eos_token_id", "pad_token_id", "bos_token_id"), start=2):
            token = getattr(config, name, None)
            if isinstance(token, int) and 0 <= token < config.vocab_size:
                sequences[2][offset::11] = token
        if self._scores_sequences:
            if getattr(config, "pad_token_id", None) in range(config.vocab_size):
                sequences[2][-2:] = config.pad_token_id  # So ends a text whose end token is also the pad token.
            return list(map(scored_document, sequences))
        documents = [Document(sequence, random.randint(vocabulary, size=len(sequence))) for sequence in sequences]
        return with_images(documents, self.architecture.config, seed) if self.images else documents

    def attends_to_later_tokens(self) -> bool:
        """Whether changing the last tokens changes the logits before them."""
        tokens = self._documents[0].tokens
        changed = np.append(tokens[:-3], (tokens[-3:] + 1) % self._vocabulary)
        before, after = ({"logits": self._stock_logits(sequence)[:-3]} for sequence in (tokens, changed))
        return relative_errors(after, before)["logits"] > TOLERANCES[torch.float32]

    def check(self, attention: str, packer: Packer) -> None:
        """Raises CheckFailed unless the loss and every gradient match those of stock transformers.

        It also fills `variants` and `patches`, which the kernel check and the choice of execution mode read.
        """
        model = self.model(attention)
        kernel = self._observed_kernel if attention == PACKED_ATTENTION else None
        root = ModelWithLoss(model, kernel, self.logit_transform, self.images, self.pooling)
        budget = PackingBudget(ranks=1, capacity=2**20, query_key_cost=0)
        loss = torch.zeros(())
        for micro_batch in packer.micro_batches(_LENGTHS[:, None], lambda index: [self._documents[index]], budget, 0):
            forward = self.architecture.head.packed_forward(root, micro_batch, torch.ones(()))
            with under_test():
                own = root(partial(self._summed_loss, forward))
                own.backward()
            loss += own.detach()
        gradients = {name: Axis(packer.context_group).sum_(own) for name, own in named_gradients(model).items()}
        require_close(_result(loss, gradients), self._stock_result, torch.float32)

    def model(self, attention: str) -> Any:
        """Returns the miniature as training would build it with this attention, with the weights of `stock`."""
        if attention not in self._models:
            with under_test():
                model = self.architecture.build(attention).train(self.stock.training)
                model.load_state_dict(self.stock.state_dict())
            if attention == PACKED_ATTENTION:
                self.patches = apply_patches(model, self._disabled_patches)
            self._models[attention] = model
        self._models[attention].zero_grad()
        return self._models[attention]

    def _summed_loss(self, forward: Forward) -> torch.Tensor:
        if not self._scores_sequences:
            return forward.summed_cross_entropy()
        # Each document has its own weight, so that a score which goes to the wrong document shows.
        lengths = torch.tensor([len(document) for (document,) in forward.examples])
        return (nn.functional.softplus(forward.sequence_scores()) * lengths[:, None, None]).sum()

    def _observed_kernel(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
    ) -> torch.Tensor:
        self.variants[AttentionVariant.of(q, v, options)] = None
        return eager(q, k, v, segments, options)

    @torch.no_grad()
    def _stock_logits(self, tokens: Indices) -> torch.Tensor:
        """Returns each token's logits or, as a sequence head has none, its last hidden state."""
        run = hidden_states if self._scores_sequences else logits_of
        with stock_code():
            return run(self.stock, torch.from_numpy(tokens)[None])

    @torch.no_grad()
    def _find_logit_transform(self) -> LogitTransform | None:
        """Returns the scale and soft cap that reproduce the model's logits, or None.

        The same config field multiplies the logits in one model and divides them in another, so both are tried.
        """
        head, config = self.stock.get_output_embeddings(), self.architecture.config.get_text_config()
        if not isinstance(head, nn.Linear):
            return None
        inputs: list[torch.Tensor] = []

        def amplify(_: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            inputs.append(args[0] * 1000)  # Logits this large reach any cap.
            return (inputs[-1],)

        with head.register_forward_pre_hook(amplify):
            logits = self._stock_logits(self._documents[0].tokens)
        if len(inputs) != 1 or inputs[0].shape[:-1] != (1, len(logits)) or logits.size(-1) != head.out_features:
            return None
        plain = nn.functional.linear(inputs[0][0], head.weight, head.bias)
        caps = [value for name in _SOFTCAPS if (value := getattr(config, name, None))]
        scales = [value for name in _LOGIT_SCALES if (value := getattr(config, name, None))]
        for cap in [*caps, None]:
            for scale in [1.0, *scales, *(1 / scale for scale in scales)]:
                transform = LogitTransform(scale, cap)
                if torch.allclose(transform.apply_(plain.clone()), logits, rtol=1e-4, atol=1e-3):
                    return transform
        return None


def _result(summed_loss: torch.Tensor, gradients: Tensors) -> Tensors:
    return {"the loss": summed_loss / int(_LENGTHS.sum()), **gradients}
