"""One layer of each kind of experts, run by the trainer's forward pass and by stock transformers and PEFT."""

import copy
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.ergo.modeling_ergo import ErgoExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from finetune_trainer.base.comparison import randomize
from finetune_trainer.model.transforms.expert_lora import replace_experts_forward

EXPERTS, HIDDEN, WIDTH, TOP_K = 5, 80, 24, 2
KINDS = {
    "gated": (Qwen3MoeExperts, "qwen3_moe"),
    "transposed, with biases and clamps": (GptOssExperts, "gpt_oss"),
    "not gated": (NemotronHExperts, "nemotron_h"),
    "a norm after each expert": (ErgoExperts, "ergo"),
    "a gate that is not fused": (DeepseekV4Experts, "deepseek_v4"),
}
METHODS = ("full", "frozen", "lora")


@dataclass(frozen=True)
class Layer:
    kind: str
    method: str
    tokens: int = 150
    """Expert 1 gets all of them, which is more than one tile of rows. The first and the last expert get none."""
    rank: int = 20

    def stock(self):
        experts_class, family = KINDS[self.kind]
        config = AutoConfig.for_model(family)
        counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)
        widths = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH}
        vars(config).update(counts | widths)
        config._experts_implementation = "eager"
        experts = experts_class(config).requires_grad_(self.method == "full")
        experts.limit = 1.5  # Random inputs would seldom reach the models' own limits.
        model = nn.ModuleDict({"experts": experts})
        if self.method == "lora":
            stacks = [name for name, weight in experts.named_parameters() if weight.ndim == 3]
            adapter = LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules=[], target_parameters=stacks)
            inject_adapter_in_model(adapter, model)
        randomize(model)
        return model.bfloat16().float()  # Every precision can hold these weights exactly.

    def own(self, fusion=None):
        model = copy.deepcopy(self.stock())
        replace_experts_forward(model)
        for layers in fusion.layers_by_variant(model.modules()) if fusion else ():
            fusion.install(layers, [])
        return model

    def step(self, model, device="cpu", dtype=torch.float32):
        """Returns the output's sum under fixed weights and, beside every gradient, the output itself."""
        random = torch.Generator().manual_seed(0)
        x, d_output = torch.randn(2, self.tokens, HIDDEN, generator=random).bfloat16().float()
        index = torch.stack(
            [torch.randint(2, EXPERTS - 1, (self.tokens,), generator=random), torch.tensor(1).expand(self.tokens)], 1
        )
        weights = torch.rand(self.tokens, TOP_K, generator=random).bfloat16().float()
        x, weights = (own.to(device, dtype).requires_grad_() for own in (x, weights))
        output = model.to(device, dtype)["experts"](x, index.to(device), weights)
        output.backward(d_output.to(output))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        results = {name: own.grad for name, own in ({"x": x, "weights": weights} | trained).items()}
        results = {name: own.float().cpu() for name, own in (results | {"output": output.detach()}).items()}
        return float((results["output"] * d_output).sum()), results


def too_far_in_half_precision(layer, found, dtype):
    """The results that are more than twice as far from fp32 as those of stock transformers on the CPU are."""
    (_, exact), (_, stock) = layer.step(layer.stock()), layer.step(layer.stock(), dtype=dtype)
    ratios = {name: float((found[name] - own).norm() / (stock[name] - own).norm()) for name, own in exact.items()}
    return {name: ratio for name, ratio in ratios.items() if not ratio <= 2}
