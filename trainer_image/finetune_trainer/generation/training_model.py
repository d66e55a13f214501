"""Runs the built-in sampler on the model that is being trained, where FSDP may hold only a shard of each weight."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch.distributed.fsdp import FSDPModule

from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import Interrupted, SharedSignals
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.generation.decoding import using_attention
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.policy import PolicySampler, Sampled
from finetune_trainer.generation.requests import Request
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.forward import logits_of
from finetune_trainer.model.inference import inference
from finetune_trainer.packing.documents import FILLER

T = TypeVar("T")


class BuiltinSampler(PolicySampler):
    name = "builtin"

    def __init__(
        self,
        build: ModelBuild,
        miniature: MiniatureCheck | None,
        stop_ids: Collection[int],
        peers: Axis,
        signals: SharedSignals,
    ) -> None:
        super().__init__(peers, signals)
        settings = build.settings
        assert settings.plan.sampling is not None
        mode, self.notes = find_decoding_mode(miniature, settings.attention, peers)
        self._build = build
        self._sampler = Sampler(build.hf_model, mode, stop_ids, settings.plan.sampling.batch_tokens, settings.images)

    def _sample_own(
        self, requests: Sequence[Request], temperature: float, updates: int, raise_if_signalled: Callable[[], None]
    ) -> Sampled | Interrupted:
        def generate() -> Sampled | Interrupted:
            try:
                return Sampled(self._sampler.sample(requests, temperature, lambda _: raise_if_signalled()), updates)
            except Interrupted as interruption:
                return interruption

        return generate_with_trained_weights(self._build, self._sampler.mode.attention, self._peers, generate)


@torch.no_grad()
def generate_with_trained_weights(build: ModelBuild, attention: str, peers: Axis, generate: Callable[[], T]) -> T:
    """Collective. Calls `generate`, in which each rank may run `build.hf_model` as often as it needs.

    Ranks do not share a sequence here, so those of a context-parallel group generate for different prompts too.
    """
    plan = build.settings.plan
    assert plan.sampling is not None
    keep_gathered = plan.sampling.keep_gathered or plan.keep_gathered
    units = [module for module in build.hf_model.modules() if isinstance(module, FSDPModule)]

    def in_root_forward() -> T:
        with ExitStack() as stack:
            if build.settings.runtime.compile:  # The blocks would be compiled again for every kind of cache.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if units and keep_gathered:
                stack.enter_context(_gathered(units, reshard_later=not plan.keep_gathered))
            if (units and not keep_gathered) or plan.expert_parallel > 1:
                stack.enter_context(_in_lockstep(build, attention, peers))
            return generate()

    with inference(build):
        result: T = build.fsdp_root(in_root_forward)  # The root gathers the embedding and the head.
    return result


@contextmanager
def _gathered(units: list[FSDPModule], *, reshard_later: bool) -> Iterator[None]:
    """Gathers all weights once, after which a forward pass needs other ranks only for their experts."""
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    yield
    for unit in units:
        unit.set_reshard_after_forward(reshard_later, recurse=False)


@contextmanager
def _in_lockstep(build: ModelBuild, attention: str, peers: Axis) -> Iterator[None]:
    """Keeps the ranks' forward passes matched, because each one gathers blocks from other ranks or sends them tokens.

    A rank announces each of its passes. Once it has finished, it runs a filler for as long as another rank needs it.
    """
    model = build.hf_model

    def announce(*_: object) -> None:
        peers.any(True)

    with model.register_forward_pre_hook(announce):
        yield
    filler = torch.from_numpy(FILLER.tokens)[None].to(build.settings.mesh.device)
    with using_attention(model, attention):
        while peers.any(False) == [True]:
            logits_of(model, filler)
