"""Trials of the fast path on a miniature of the model, against the same miniature as transformers runs it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from finetune_trainer.attention.function import PACKED_ATTENTION, Pass, passing
from finetune_trainer.base.comparison import Tensors, mismatch, randomize, tolerance_for
from finetune_trainer.checks.kernel import Use
from finetune_trainer.checks.miniature import Scale, miniature
from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.attention.segmentwise import eager
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.forward import Objective, logits_of
from finetune_trainer.model.head import LogitTransform
from finetune_trainer.model.patches.isolation import isolate
from finetune_trainer.packing.assignment import Table
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.layout import Layout
from finetune_trainer.packing.segments import Segments

_SCALE = Scale(vocabulary=128, threshold=8, rope_length=16)
# On both sides of the RoPE switch, and rising, because stock dynamic RoPE remembers the longest row it has seen.
_LENGTHS = np.array([13, 21, 34])
_SHARED_PREFIX = 10
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_TOLERANCE = tolerance_for(torch.float32)


class Probe:
    def __init__(self, architecture: Architecture, disabled_patches: Collection[str]) -> None:
        self._architecture = miniature(architecture, _SCALE)
        self._disabled_patches = disabled_patches
        self._stock = self._architecture.build("eager").train()
        randomize(self._stock)
        self._documents = _documents(self._architecture.config.get_text_config())
        self._models: dict[str, Any] = {}
        if not torch.equal(
            self._stock_logits(self._documents[0].tokens), self._stock_logits(self._documents[0].tokens)
        ):
            self._stock.eval()  # It draws random numbers in training, which no two layouts draw alike.
        self._reference = self._stock_result()
        self.transform = self._find_logit_transform()
        """None if the chunked loss cannot follow what the model does to its logits."""
        self.uses: dict[Use, None] = {}
        """How the trials so far called attention, in an order that is the same on every rank."""
        self.patches: list[str] = []

    def sees_ahead(self) -> bool:
        tokens = self._documents[0].tokens
        changed = np.append(tokens[:-3], (tokens[-3:] + 1) % (_SCALE.vocabulary // 2))
        before, after = ({"logits": self._stock_logits(row)[:-3]} for row in (tokens, changed))
        return mismatch(after, before, _TOLERANCE) is not None

    def fault(self, attention: str, layout: Layout) -> str | None:
        """How loss and gradients differ from stock, if they do."""
        model = self._model(attention)
        objective = Objective(model, self.transform, stock_attention=attention != PACKED_ATTENTION)
        table = Table(ranks=1, capacity=2**20, pair_cost=0)
        loss = torch.zeros(())
        for pack in layout.packs(_LENGTHS, self._documents.__getitem__, table, rank=0):
            with passing(Pass(pack, self._observed_kernel)):
                pack_loss = objective(pack)
                pack_loss.backward()
            loss += pack_loss.detach()
        result = _take_result(model, loss)
        if layout.context_group is not None:
            for tensor in result.values():
                dist.all_reduce(tensor, group=layout.context_group)
        return mismatch(result, self._reference, _TOLERANCE)

    def _model(self, attention: str) -> Any:
        if attention not in self._models:
            model = self._architecture.build(attention).train(self._stock.training)
            model.load_state_dict(self._stock.state_dict())
            if attention == PACKED_ATTENTION:
                self.patches = isolate(model, self._disabled_patches, torch.device("cpu"), torch.float32)
            self._models[attention] = model
        self._models[attention].zero_grad()
        return self._models[attention]

    def _observed_kernel(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
    ) -> torch.Tensor:
        self.uses[Use.of(q, v, scoring)] = None
        return eager(q, k, v, segments, scoring)

    @torch.no_grad()
    def _stock_logits(self, tokens: Any) -> torch.Tensor:
        return logits_of(self._stock, torch.from_numpy(tokens)[None])

    def _stock_result(self) -> Tensors:
        loss = torch.zeros(())
        for document in self._documents:
            logits = logits_of(self._stock, torch.from_numpy(document.tokens)[None])
            document_loss = nn.functional.cross_entropy(logits, torch.from_numpy(document.targets), reduction="sum")
            document_loss.backward()
            loss += document_loss.detach()
        return _take_result(self._stock, loss)

    @torch.no_grad()
    def _find_logit_transform(self) -> LogitTransform | None:
        """One field's name means times in one model and divided by in another, so each reading is tried."""
        head, config = self._stock.get_output_embeddings(), self._architecture.config.get_text_config()
        if not isinstance(head, nn.Linear):
            return None
        inputs: list[torch.Tensor] = []

        def amplify(_: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            inputs.append(args[0] * 1000)  # Far enough for any cap to bite.
            return (inputs[-1],)

        with head.register_forward_pre_hook(amplify):
            logits = self._stock_logits(self._documents[0].tokens)
        if len(inputs) != 1 or inputs[0].shape[:-1] != (1, len(logits)) or logits.size(-1) != head.out_features:
            return None
        caps = [value for name in _SOFTCAPS if (value := getattr(config, name, None))]
        scales = [value for name in _LOGIT_SCALES if (value := getattr(config, name, None))]
        for cap in [*caps, None]:
            for scale in [1.0, *scales, *(1 / scale for scale in scales)]:
                transformed = LogitTransform(scale, cap).apply_(
                    nn.functional.linear(inputs[0][0], head.weight, head.bias)
                )
                if torch.allclose(transformed, logits, rtol=1e-4, atol=1e-3):
                    return LogitTransform(scale, cap)
        return None


def _documents(config: Any) -> list[Document]:
    """Special tokens appear too, since some models treat them apart wherever they stand."""
    random = np.random.RandomState(0)
    vocabulary = min(config.vocab_size, _SCALE.vocabulary // 2)
    rows = [random.randint(vocabulary, size=int(length)) for length in _LENGTHS]
    rows[1][:_SHARED_PREFIX] = rows[0][:_SHARED_PREFIX]
    for place, name in enumerate(("mask_token_id", "eos_token_id", "pad_token_id", "bos_token_id"), start=2):
        token = getattr(config, name, None)
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            rows[2][place::11] = token
    return [Document(row, random.randint(vocabulary, size=len(row))) for row in rows]


def _take_result(model: nn.Module, summed_loss: torch.Tensor) -> Tensors:
    gradients = {
        f"the gradient of {name}": torch.zeros_like(parameter)
        if parameter.grad is None
        else parameter.grad.contiguous()
        for name, parameter in model.named_parameters()
    }
    return {"the loss": summed_loss / int(_LENGTHS.sum()), **gradients}
