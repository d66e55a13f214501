"""Tiny mixtures of experts, and a comparison of many layouts with stock transformers inside one group of ranks."""

from dataclasses import dataclass, field
from unittest.mock import patch

import torch

from finetune_trainer.checks import startup
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import differences, random_rows, stock_loss, stock_step, with_random_adapters

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED = _ROUTED | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
MIXTURES = {
    "qwen3_moe": _ROUTED | {"num_experts": 8, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 8},
    "deepseek_v3": _GROUPED
    | {"n_shared_experts": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3, "num_key_value_heads": 3}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "nemotron_h": _GROUPED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
    | {"moe_shared_expert_intermediate_size": 16},
}
ROWS = random_rows([2, 45, 5, 31, 3, 17])
ON_EXPERTS = {"rank": 4, "alpha": 8, "experts": True}
ON_ATTENTION = {"rank": 4, "alpha": 8}


@dataclass
class Mixture:
    family: str
    plan: dict
    lora: dict | None = None
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=lambda: ROWS, repr=False)
    max_grad_norm: float = 0

    def stock(self):
        model = tiny_model(self.family, **MIXTURES[self.family] | self.config)
        return with_random_adapters(model, **self.lora) if self.lora else (model, {})

    def case(self, folder):
        save_tiny_model(folder, self.family, **MIXTURES[self.family] | self.config)
        spec = {"training": {"maxGradNorm": self.max_grad_norm}} | ({"lora": self.lora} if self.lora else {})
        plan = {"microBatchTokens": 24} | self.plan
        return Case(folder, self.rows, spec, plan, eval_rows=self.rows[:1], adapters=self.stock()[1])

    def differences(self, record):
        model = self.stock()[0]
        loss, gradients = stock_step(model, self.rows)
        norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        if self.max_grad_norm:
            gradients = {name: own * self.max_grad_norm / norm for name, own in gradients.items()}
        figures = {
            "the gradient norm": (record.steps[0].grad_norm, norm),
            "the held-out loss": (record.eval_losses[0], stock_loss(model, self.rows[:1]).item()),
        }
        wrong = [
            f"{name} is {own}, not {right}" for name, (own, right) in figures.items() if abs(own / right - 1) > 1e-4
        ]
        return wrong + differences(record.result(), (loss, gradients))


def train_mixtures(folder, ranks, mixtures, *, step_check=True):
    """Returns each mixture's record. The start-up check's step takes most of the time, so it can be left out."""
    cases = [mixture.case(folder / str(number)) for number, mixture in enumerate(mixtures)]
    verify_step = startup.verify_step if step_check else lambda _, settings, **__: (settings, [])
    with patch.object(startup, "verify_step", verify_step):
        return run_ranks(ranks, lambda: [case.record() for case in cases])[0]
