"""The chunked head gives what plain cross-entropy on whole logits gives."""

import pytest
import torch
from torch.nn import functional

from finetune_trainer.kernels.layers import cross_entropy
from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy, LogitTransform
from finetune_trainer.model.heads import chunked_loss

TRANSFORMS = [LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 3.0)]


def head_and_plain_losses(transform, tokens):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((tokens, 6), (20, 6), (20,))]
    targets = torch.randint(20, (tokens,))
    logits = functional.linear(*leaves) * transform.scale
    if transform.cap:
        logits = torch.tanh(logits / transform.cap) * transform.cap
    return chunked_loss.HeadInputs(*leaves, targets), functional.cross_entropy(logits, targets, reduction="none")


@pytest.fixture(autouse=True)
def chunks_of_three(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 3 * 20)


@pytest.mark.parametrize("tokens", [10, 0])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_sum_is_right_whatever_gradient_was_expected(transform, tokens):
    inputs, losses = head_and_plain_losses(transform, tokens)

    found = chunked_loss.summed_loss(inputs, CrossEntropy(20, transform), gradient_scale=torch.tensor(0.25))

    torch.testing.assert_close(found, losses.sum())
    gradients, expected = (torch.autograd.grad(loss / 7, inputs[:3]) for loss in (found, losses.sum()))
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("tokens", [10, 0])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_tokens_logprob_can_have_a_weight_of_its_own(transform, tokens):
    inputs, losses = head_and_plain_losses(transform, tokens)
    weights = torch.randn(tokens)

    found = chunked_loss.token_logprobs(inputs, CrossEntropy(20, transform))

    torch.testing.assert_close(found, -losses)
    gradients, expected = (torch.autograd.grad(values, inputs[:3], weights) for values in (found, -losses))
    torch.testing.assert_close(gradients, expected)


def test_in_fp16_a_large_channel_and_a_repeated_target_do_not_overflow(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 256 * 20)
    hidden = torch.zeros(256, 6, dtype=torch.float16).index_fill(1, torch.tensor(0), 400)
    weight = torch.zeros(20, 6, dtype=torch.float16, requires_grad=True)
    targets, share = torch.zeros(256, dtype=torch.int64), torch.tensor(1 / 256)

    inputs = chunked_loss.HeadInputs(hidden, weight, None, targets)
    found = chunked_loss.summed_loss(inputs, CrossEntropy(20, LogitTransform()), share)

    expected = functional.cross_entropy(functional.linear(hidden, weight).float(), targets)
    torch.testing.assert_close(torch.autograd.grad(found, weight, share), torch.autograd.grad(expected, weight))
