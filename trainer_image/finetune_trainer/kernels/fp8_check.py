"""Bounds the distance of the FP8 matmuls on this device from those in bf16."""

import torch

from finetune_trainer.base.comparison import CheckFailed, random_input, under_test
from finetune_trainer.kernels import fp8
from finetune_trainer.kernels.layers.fusion import sample_token_count

_MAX_DISTANCE = 0.045
"""Rounding to FP8's three bits of mantissa changes each operand by 2.7% on average, and so a product by 3.7%."""
_ROW_MAGNITUDES = (1.0, 3e-6, 700.0, 0.02)
"""Rows this unlike each other do not fit FP8's range together, so a wrong or a shared scale shows."""
_FEWEST_VALUES = 2**13
"""With this many results for each magnitude, their distance is within a few percent of the average."""


@torch.no_grad()
def check_fp8(shape: tuple[int, int], device: torch.device) -> str:
    """Checks a weight of `shape`. Returns a description of what passed, or raises CheckFailed."""
    kinds = len(_ROW_MAGNITUDES)
    tokens = max(sample_token_count(device), kinds * _FEWEST_VALUES // min(shape))
    weight = random_input(*shape, device=device, dtype=torch.bfloat16, seed=1).detach()
    magnitudes = weight.new_tensor(_ROW_MAGNITUDES).repeat(tokens // kinds + 1)[:tokens, None]
    worst = 0.0
    for name, multiply, matrix in (("output", fp8.output, weight.T), ("input gradient", fp8.input_gradient, weight)):
        rows = random_input(tokens, len(matrix), device=device, dtype=torch.bfloat16) * magnitudes
        expected = (rows @ matrix).float()
        # Run twice, because a compiled kernel bypasses torch.compile's dispatch from its second call on.
        for _ in range(2):
            with under_test():
                error = multiply(rows, weight) - expected
            distances = torch.stack([error[kind::kinds].norm() / expected[kind::kinds].norm() for kind in range(kinds)])
            if not (distance := float(distances.max())) <= _MAX_DISTANCE:
                raise CheckFailed(f"a linear layer's {name} is {distance:.1%} away from bf16's")
            worst = max(worst, distance)
    return f"output and input gradient are within {worst:.1%} of bf16's"
