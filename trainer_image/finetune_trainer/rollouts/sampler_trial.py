"""Tries a sampler that runs outside the trainer, before the job relies on it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle, islice

import numpy as np
import torch
from torch import nn

from finetune_api.spec.training import LoraSpec
from finetune_trainer.generation.policy import PolicySampler, SamplerFailed
from finetune_trainer.generation.requests import Request, answer_seeds
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import local, local_shard
from finetune_trainer.model.roles import Adapted
from finetune_trainer.packing.documents import Document
from finetune_trainer.rollouts.comparison import Comparison
from finetune_trainer.rollouts.samples import sampled_document

TRIAL_TOKENS = 32
_ANSWERS = 8
# Either disturbance changes a layer's output by a little under a tenth.
_ADAPTER_NOISE, _COLUMN_STRIDE = 0.1, 32
_NO_STEP = -1


def try_sampler(
    sampler: PolicySampler, prompts: Sequence[Document], max_length: int, build: ModelBuild, comparison: Comparison
) -> None:
    """Collective. Raises SamplerFailed unless each rank's sampler gives the trainer's log-probabilities."""
    prompts = list(islice(cycle(prompts), build.settings.mesh.world.size))
    requests = [
        Request(prompt, min(TRIAL_TOKENS, max_length - len(prompt)), answer_seeds(number, 0, prompt, _ANSWERS))
        for number, prompt in enumerate(prompts)
    ]
    with _disturbed(build):
        groups = sampler.sample(requests, comparison.temperature, _NO_STEP).answers
        documents = [
            sampled_document(prompt, answer, np.ones(len(answer.ids), bool), 0, build.hf_model)
            for prompt, answers in zip(prompts, groups, strict=True)
            for answer in answers
        ]
        if problem := comparison.problem(comparison.gap(documents), documents):
            raise SamplerFailed(problem)


def _disturbed(build: ModelBuild) -> AbstractContextManager[None]:
    """Changes every trained layer for a while.

    Before step 1 the model equals its base, and so would a sampler that ignores some of the weights that it is given.
    """
    role, model = build.settings.role, build.checkpoint_model
    return _with_random_adapters(model, role.lora) if isinstance(role, Adapted) else _with_halved_columns(model)


@contextmanager
def _with_random_adapters(model: nn.Module, lora: LoraSpec) -> Iterator[None]:
    originals, generator = [], torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            shard = local(parameter.detach())
            originals.append((shard, shard.clone()))
            noise = torch.randn(parameter.shape, generator=generator) * _ADAPTER_NOISE * lora.rank**0.5 / lora.alpha
            shard.add_(local(local_shard(noise.to(shard.device), getattr(parameter, "device_mesh", None))))
    try:
        yield
    finally:
        for shard, original in originals:
            shard.copy_(original)


@contextmanager
def _with_halved_columns(model: nn.Module) -> Iterator[None]:
    """Halving is undone exactly, so this needs no copy of the weights."""
    trained = (local(own.detach()) for own in model.parameters() if own.requires_grad and own.ndim)
    columns = [shard[..., ::_COLUMN_STRIDE] for shard in trained]
    for own in columns:
        own.mul_(0.5)
    try:
        yield
    finally:
        for own in columns:
            own.mul_(2)
