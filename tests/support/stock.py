"""The reference for all numerics: stock transformers, one example at a time."""

import numpy as np
import torch
from peft import get_peft_model

from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.transforms.lora import lora_config
from support.models import VOCABULARY


def random_rows(lengths, seed=0, vocabulary=VOCABULARY):
    """(input_ids, labels) with a prompt of random length, so answers range from one token to nearly all."""
    random = np.random.RandomState(seed)
    rows = []
    for length in lengths:
        ids, prompt = random.randint(vocabulary, size=length).tolist(), random.randint(1, length)
        rows.append((ids, [-100] * prompt + ids[prompt:]))
    return rows


def stock_loss(model, rows, shift=True):
    """The loss for each trained token of all rows."""
    total, count = 0, 0
    for ids, labels in rows:
        ids, labels = (torch.as_tensor(values, device=model.device) for values in (ids, labels))
        logits = model(input_ids=ids[None]).logits[0].float()
        if shift:
            logits, labels = logits[:-1], labels[1:]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def stock_step(model, rows, shift=True):
    """The loss, and the gradient of every trainable parameter."""
    model.zero_grad()
    loss = stock_loss(model, rows, shift)
    loss.backward()
    trainable = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    gradients = {name: torch.zeros_like(weight) if weight.grad is None else weight.grad for name, weight in trainable}
    return loss.item(), {name: gradient.to("cpu", torch.float32, copy=True) for name, gradient in gradients.items()}


def with_random_adapters(model, **lora):
    """PEFT's model on the layers that the trainer adapts, and its adapters. At zero, B would hide A's gradient."""
    adapted = get_peft_model(model, lora_config(model, LoraSpec(**lora), [], causal=True))
    generator = torch.Generator().manual_seed(0)
    adapters = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    for weight in adapters.values():
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * (8 * weight.size(-1)) ** -0.5)
    return adapted, {name: weight.detach().cpu() for name, weight in adapters.items()}


def differences(found, reference):
    """What lies outside |g - r| <= 1e-4 |r| + 1e-7 |all reference gradients|, for two (loss, gradients)."""
    (loss, gradients), (expected_loss, expected) = found, reference
    if gradients.keys() != expected.keys():
        return [f"other parameters: {sorted(gradients.keys() ^ expected.keys())}"]
    floor = 1e-7 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    wrong = [] if abs(loss - expected_loss) <= 1e-4 * abs(expected_loss) else [f"loss {loss} is not {expected_loss}"]
    for name, gradient in expected.items():
        error = (gradients[name] - gradient).norm()
        if not error <= 1e-4 * gradient.norm() + floor:
            wrong.append(f"{name} is off by {error / gradient.norm():.1e}")
    return wrong


def assert_matches_stock(found, reference):
    wrong = differences(found, reference)
    assert not wrong, wrong
