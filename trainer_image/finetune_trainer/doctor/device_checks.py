"""The doctor's checks of single kernels and of collectives. Each returns a description, or raises CheckFailed."""

from dataclasses import replace

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHRMSNormGated
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.kernel import AttentionVariant, KernelCheck
from finetune_trainer.checks.kernel_choice import check_kernel, limitation
from finetune_trainer.checks.network import bus_bandwidth
from finetune_trainer.kernels.attention.segmentwise import avoid_cudnn
from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy, LogitTransform
from finetune_trainer.kernels.layers.fusion import Fusion
from finetune_trainer.model.transforms.expert_lora import replace_experts_forward

_VARIANTS = {
    "grouped": AttentionVariant(128, 128, group_size=4),
    "bidirectional": AttentionVariant(64, 64, causal=False),
    "window": AttentionVariant(128, 128, group_size=2, windowed=True),
    "softcap": AttentionVariant(256, 256, group_size=2, softcap=True),
    "sinks": AttentionVariant(64, 64, group_size=8, windowed=True, sinks=True),
    "latent": AttentionVariant(192, 128),
}
_REDUCED_FLOATS = 2**24


def check_attention(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Tries every variant that the kernel is meant to serve on this device."""
    if device.type != "cpu":
        avoid_cudnn()  # Training also turns cuDNN attention off.
    check = KernelCheck([], device, dtype, longest=512 if device.type == "cpu" else 8192)
    served = {label: variant for label, variant in _VARIANTS.items() if serves(name, device, dtype, variant)}
    check_kernel(name, replace(check, variants=list(served.values())))
    return f"output and gradients match plain attention: {', '.join(served)}"


def serves(
    name: str, device: torch.device, dtype: torch.dtype, variant: AttentionVariant = _VARIANTS["grouped"]
) -> bool:
    return limitation(name, KernelCheck([variant], device, dtype)) is None


def check_fusion(fusion: Fusion, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries the fused layer at the widths of an 8B Llama, of Qwen3-30B-A3B's experts, or of NemotronH's gated norm."""
    if not fusion.runs_on(device):
        return None
    config = LlamaConfig(num_hidden_layers=1, intermediate_size=14336, vocab_size=128_256)
    with torch.device("meta"):
        model = get_peft_model(LlamaForCausalLM(config), LoraConfig(target_modules=["q_proj"]))
        mixture = nn.ModuleDict({"experts": Qwen3MoeExperts(Qwen3MoeConfig())})
        on_experts = LoraConfig(r=16, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
        replace_experts_forward(inject_adapter_in_model(on_experts, mixture))
        gated_norm = NemotronHRMSNormGated(8192, group_size=1024)
    loss = CrossEntropy(config.vocab_size, LogitTransform())
    models = nn.ModuleList([model, mixture, gated_norm, loss]).requires_grad_(True)
    (layers,) = fusion.layers_by_variant(models.modules())
    fusion.check(layers[0], device, dtype)
    return "output and gradients match the plain layer"


def check_collectives(mesh: Mesh) -> str:
    """Tries the three collectives that FSDP and context parallelism use, and times an all-reduce."""
    world, device = mesh.world, mesh.device
    ranks = torch.arange(world.size, dtype=torch.float32, device=device)
    gathered = [torch.empty(1, device=device) for _ in range(world.size)]
    dist.all_gather(gathered, ranks[world.rank : world.rank + 1], world.group)
    scattered = torch.empty(1, device=device)
    dist.reduce_scatter(scattered, list((ranks + world.rank).split(1)), group=world.group)
    summed = world.sum_(torch.full((_REDUCED_FLOATS,), float(world.rank), device=device))
    right = {
        "all-gather": torch.equal(torch.cat(gathered), ranks),
        "reduce-scatter": float(scattered) == world.rank * world.size + float(ranks.sum()),
        "all-reduce": bool((summed == ranks.sum()).all()),
    }
    bytes_per_second = bus_bandwidth(mesh, _REDUCED_FLOATS)
    if wrong := [name for name, is_right in right.items() if not is_right]:
        raise CheckFailed(f"{' and '.join(wrong)} gave wrong values on rank {world.rank}")
    return f"{', '.join(right)} are correct on {world.size} ranks; all-reduce at {bytes_per_second / 1e9:.1f} GB/s"
