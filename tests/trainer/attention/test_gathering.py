"""Collected keys are not kept for the backward pass."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from finetune_trainer.attention.gathering import gathered_without_saving
from finetune_trainer.checks.kernel import plain_attention
from finetune_trainer.kernels.attention import segmentwise
from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.packing.segments import Segments


@pytest.mark.parametrize("kernel", [segmentwise.sdpa, segmentwise.eager])
def test_collected_keys_are_freed_after_the_forward_pass_and_gradients_are_right(kernel):
    torch.manual_seed(0)
    q, own = torch.randn(10, 2, 8, requires_grad=True), torch.randn(10, 1, 16, requires_grad=True)
    segments = Segments.of([6, 4], [6, 7], np.array([0, 1, 2, 3, 4, 5, 0, 1, 2, 6, 7, 8, 9]))

    with gathered_without_saving(own, segments.key_indices, None) as collected:
        output = kernel(q, *collected.split(8, dim=-1), segments, AttentionOptions(0.3))
    memory = StorageWeakRef(collected.untyped_storage())
    del collected

    assert memory.expired()
    expected = plain_attention(q, *own[segments.key_indices].split(8, dim=-1), segments, AttentionOptions(0.3))
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), (q, own)) for result in (output, expected)))
