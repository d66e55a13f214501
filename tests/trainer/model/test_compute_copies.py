"""The half-precision gradients of several micro-batches are summed in fp32, whether or not they wait in a bucket."""

import pytest
import torch
from torch import nn

from finetune_trainer.model import compute_copies


@pytest.mark.parametrize("bucket_values", [1, 10, 1000])
def test_masters_get_the_exact_sum_of_all_micro_batches(monkeypatch, bucket_values):
    monkeypatch.setattr(compute_copies, "_BUCKET_VALUES", bucket_values)
    model = nn.ParameterDict({name: torch.ones(size) for name, size in {"a": 3, "b": 20, "c": 8, "idle": 2}.items()})
    copies = compute_copies.ComputeCopies()
    copies.dtypes = {(model, name): torch.bfloat16 for name in model}

    with copies.in_use():
        for names, slope in [("ab", 512), ("abc", 1), ("ac", 1)]:  # In bf16, 512 + 1 is 512.
            sum(slope * getattr(model, name).sum() for name in names).backward()

    gradients = {name: None if weight.grad is None else set(weight.grad.tolist()) for name, weight in model.items()}
    assert gradients == {"a": {514}, "b": {513}, "c": {2}, "idle": None}
