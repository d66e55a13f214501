"""Checks the grouped matmul of MoE experts on this device against one plain matmul per expert on the CPU.

A GPU has a separate kernel for bf16, which the fp32 step check does not reach. The half-precision step check routes
every token to every expert, so uneven groups and idle experts are tested here.
"""

import torch
from transformers.integrations import moe

from finetune_trainer.base.comparison import CheckFailed, gradients_of, random_input, require_close, under_test

_TOKENS_PER_EXPERT = (0, 37, 1, 0, 130, 8, 64, 0)
_INPUTS, _OUTPUTS = 64, 96


def check_grouped_matmul(device: torch.device, dtype: torch.dtype) -> str:
    """Returns a description of what passed, or raises CheckFailed."""
    counts = torch.tensor(_TOKENS_PER_EXPERT)
    ends = counts.cumsum(0, dtype=torch.int32).to(device)
    tokens = random_input(int(counts.sum()), _INPUTS, device=device, dtype=dtype)
    stack = random_input(len(counts), _INPUTS, _OUTPUTS, device=device, dtype=dtype, seed=1)

    cpu_tokens, cpu_stack = (tensor.detach().float().cpu().requires_grad_() for tensor in (tokens, stack))
    products = [own @ weight for own, weight in zip(cpu_tokens.split(_TOKENS_PER_EXPERT), cpu_stack, strict=True)]
    expected = gradients_of(torch.cat(products), {"the tokens": cpu_tokens, "the experts": cpu_stack})

    # Models store experts as [inputs, outputs] or as [outputs, inputs], and each layout has its own kernel.
    for weights in (stack, stack.mT.contiguous().mT):
        # Fill and free a block with NaN. The allocator reuses it, so a gradient that the kernel leaves unwritten cannot
        # be zero by luck.
        torch.full_like(stack, torch.nan)
        with under_test():
            found = gradients_of(moe._grouped_mm(tokens, weights, ends), {"the tokens": tokens, "the experts": weights})
        found = {name: tensor.cpu() for name, tensor in found.items()}
        if found["the gradient of the experts"][counts == 0].any():
            raise CheckFailed("an expert that got no token has a gradient")
        require_close(found, expected, dtype)
    return "output and gradients match one matmul for each expert, with uneven groups and idle experts"
