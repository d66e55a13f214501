"""Tries a sampler that runs outside the trainer, before the job relies on it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune_trainer.generation.policy import PolicySampler, SamplerFailed
from finetune_trainer.generation.requests import Request, answer_seeds
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import local, local_shard
from finetune_trainer.model.roles import Adapted
from finetune_trainer.packing.documents import Document
from finetune_trainer.rollouts.comparison import Comparison, tolerance
from finetune_trainer.rollouts.samples import sampled_document

TRIAL_TOKENS = 32
_ANSWERS = 8
_ADAPTER_NOISE, _COLUMN_STRIDE, _TABLE_STRIDE = 0.1, 32, 4
_STRENGTHS = (1, 2, 4, 8, 16, 32)
_MARGIN = 4
"""The disturbance grows to this multiple of what rounding explains, so that ignoring a part of it shows too."""


def try_sampler(
    sampler: PolicySampler, prompts: Sequence[Document], max_length: int, build: ModelBuild, comparison: Comparison
) -> None:
    """Collective. Raises SamplerFailed unless each rank's sampler gives the trainer's log-probabilities.

    Models differ in how much a disturbance changes them, so it grows until a sampler that ignored it would fail.
    """
    prompts = list(islice(cycle(prompts), build.settings.mesh.world.size))
    requests = [
        Request(prompt, min(TRIAL_TOKENS, max_length - len(prompt)), answer_seeds(number, 0, prompt, _ANSWERS))
        for number, prompt in enumerate(prompts)
    ]
    precision, temperature = comparison.model.precision, comparison.temperature
    for strength in _STRENGTHS:
        with _disturbed(build, strength):
            # Each set of weights needs a version of its own, which no step may have.
            groups = sampler.sample(requests, temperature, updates=-strength).answers
            documents = [
                sampled_document(prompt, answer, np.ones(len(answer.ids), bool), 0, build.hf_model)
                for prompt, answers in zip(prompts, groups, strict=True)
                for answer in answers
            ]
            if problem := comparison.problem(comparison.gap(documents), documents):
                raise SamplerFailed(problem)
        effect = comparison.gap(documents) / tolerance(documents, precision, temperature)
        if effect > _MARGIN:
            break
    if effect <= 1:
        raise SamplerFailed(
            f"the trained weights change the model too little to show in {precision} that it loads them"
        )


def _disturbed(build: ModelBuild, strength: int) -> AbstractContextManager[None]:
    """Changes every trained layer for a while.

    Before step 1 the model equals its base, and so would a sampler that ignores some of the weights that it is given.
    """
    role, model = build.settings.role, build.checkpoint_model
    if isinstance(role, Adapted):
        return _with_random_adapters(model, _ADAPTER_NOISE * strength * role.lora.rank**0.5 / role.lora.alpha)
    return _with_halved_columns(model, _COLUMN_STRIDE // strength)


@contextmanager
def _with_random_adapters(model: nn.Module, deviation: float) -> Iterator[None]:
    originals, generator = [], torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            shard = local(parameter.detach())
            originals.append((shard, shard.clone()))
            noise = torch.randn(parameter.shape, generator=generator) * deviation
            shard.add_(local(local_shard(noise.to(shard.device), getattr(parameter, "device_mesh", None))))
    try:
        yield
    finally:
        for shard, original in originals:
            shard.copy_(original)


@contextmanager
def _with_halved_columns(model: Any, stride: int) -> Iterator[None]:
    """Halving is undone exactly, so this needs no copy of the weights."""
    # The embedding and the head act only once, so they need a larger change than the many layers between them.
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    trained = (own for own in model.parameters() if own.requires_grad and own.ndim)
    columns = [local(own.detach())[..., :: _TABLE_STRIDE if own in tables else stride] for own in trained]
    for own in columns:
        own.mul_(0.5)
    try:
        yield
    finally:
        for own in columns:
            own.mul_(2)
