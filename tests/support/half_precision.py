"""The trainer in half precision: it may be at most twice as far from stock in fp32 as stock is in that precision.

A single step cannot decide that. Its loss is one number, which stock can hit by luck, and rounding sends a few tokens
to other experts on either side. So the same weights take many steps: the losses, and small gradients, are compared as
one vector over the steps, and other gradients as their sum.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from finetune_trainer.base.devices import DTYPES
from support.architectures import load_text_path
from support.engines import Case, whole
from support.ranks import run_ranks
from support.stock import random_rows, stock_step, with_random_adapters

LORA = {"rank": 4, "alpha": 8}
SMALL = 4096


class StockFailed(Exception):
    """Stock transformers or PEFT cannot take the step, so there is nothing to compare with."""


@dataclass
class HalfPrecisionCase:
    folder: Path
    lora: bool = False
    plan: dict = field(default_factory=dict)
    steps: int = 24
    lengths: tuple = (3, 37, 14)
    may_be_unchecked: bool = False
    quantization: str | None = None
    stock_folder: Path | None = None
    """With `quantization`, the model with its weights dequantized."""
    not_shown: list = field(default_factory=list)
    """After `compare`, the results of which stock's own distance is above a quarter, so that it shows nothing."""

    def compare(self, ranks=1, **options):
        """What ran, and every result that is too far away, with how many times stock's distance that is."""
        try:
            ((exact, stock_half, adapters),) = run_ranks(1, self._stock_results)
        except Exception as error:
            raise StockFailed(f"{type(error).__name__}: {error}"[:200]) from error
        runtime, found = run_ranks(ranks, self._own_result, adapters, **options)[0]
        assert found.keys() == exact.keys(), sorted(found.keys() ^ exact.keys())
        floor = 1e-7 * torch.stack([tensor.norm() for name, tensor in exact.items() if name != "loss"]).norm()
        distances = {name: [(own[name] - exact[name]).norm() for own in (found, stock_half)] for name in exact}
        self.not_shown = [name for name, (_, stock) in distances.items() if stock > exact[name].norm() / 4 > floor]
        return runtime, {
            name: float(own / stock) for name, (own, stock) in distances.items() if not own <= 2 * stock + floor
        }

    @property
    def _batches(self):
        return [random_rows(self.lengths, seed, vocabulary=64) for seed in range(self.steps)]

    @property
    def _needs_eager(self):
        """With SDPA, stock ignores a soft cap, which would widen the tolerance."""
        config = json.loads((self.folder / "config.json").read_text())
        return bool(config.get("text_config", config).get("attn_logit_softcapping"))

    def _stock_results(self):
        device = "cpu" if self.plan.get("vendor", "cpu") == "cpu" else "cuda"
        results, adapters = [], {}
        for dtype in (torch.float32, DTYPES[self.plan.get("precision", "bf16")]):
            # Stock's default is SDPA, whose backward pass rounds as ours does. Only eager attention is always right.
            attention = "eager" if dtype == torch.float32 or self._needs_eager else None
            model = load_text_path(self.stock_folder or self.folder, attention, dtype)
            if self.lora:
                model, adapters = with_random_adapters(model, **LORA)
            model.to(device).train()
            results.append(self._over_steps(stock_step(model, rows) for rows in self._batches))
        return *results, adapters

    def _own_result(self, adapters):
        # At this learning rate no weight changes.
        spec = {"training": {"batchSize": len(self.lengths), "learningRate": 1e-30}}
        if self.lora:
            spec |= {"lora": LORA, "model": {"quantization": self.quantization}}
        rows = [row for batch in self._batches for row in batch]
        plan = {"precision": "bf16", "microBatchTokens": 128} | self.plan
        case = Case(self.folder, rows, spec, plan, adapters=adapters, may_be_unchecked=self.may_be_unchecked)
        trainer = case.trainer()
        engine = trainer.engine
        gradients = {}

        def keep(*_):
            for name, weight in engine.model.named_parameters():
                if weight.requires_grad:
                    gradients[name] = whole(torch.zeros_like(weight) if weight.grad is None else weight.grad)

        engine.optimizer.register_step_pre_hook(keep)
        return engine.runtime, self._over_steps(
            (trainer.step(step).loss, gradients) for step in range(1, self.steps + 1)
        )

    def _over_steps(self, steps):
        kept = defaultdict(list)
        for loss, gradients in steps:
            for name, value in {"loss": torch.tensor(loss), **gradients}.items():
                if value.numel() > SMALL and kept[name]:
                    value = value + kept[name].pop()
                kept[name].append(value)
        return {name: torch.stack(values) for name, values in kept.items()}
