"""The interface through which a job generates with the model that it trains, on all ranks together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import Interrupted, SharedSignals
from finetune_trainer.generation.requests import Answer, Request


class SamplerFailed(Exception):
    """A sampler's own process has died, or has refused a request. The message says how."""


class Sampled(NamedTuple):
    answers: list[list[Answer]]
    """The answers to each request."""
    weights_step: int
    """The number of updates that the sampler's weights had had."""


class PolicySampler(ABC):
    """Every rank builds one and makes the same calls."""

    name: ClassVar[str]
    """Its name in runtime.sampler."""

    def __init__(self, peers: Axis, signals: SharedSignals) -> None:
        self._peers = peers
        self._signals = signals

    def sample(self, requests: Sequence[Request], temperature: float, updates: int) -> Sampled:
        """Divides the requests among the ranks, and returns all answers on each. The model has had `updates` updates.

        Raises Interrupted or SamplerFailed on all ranks, if that ends the work on any of them.
        """
        longest_first = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        own = longest_first[self._peers.rank :: self._peers.size]
        with self._signals.watching() as raise_if_signalled:
            sampled = self._sample_own([requests[index] for index in own], temperature, updates, raise_if_signalled)
        answers: dict[int, list[Answer]] = {}
        weights_steps = []
        for indices, part in self._peers.all_gather((own, sampled)):
            if isinstance(part, Exception):
                raise part
            answers.update(zip(indices, part.answers, strict=True))
            weights_steps.append(part.weights_step)
        return Sampled([answers[index] for index in range(len(requests))], min(weights_steps))

    @abstractmethod
    def _sample_own(
        self, requests: Sequence[Request], temperature: float, updates: int, raise_if_signalled: Callable[[], None]
    ) -> Sampled | Interrupted | SamplerFailed:
        """Collective. Errors are returned, so that this rank still joins the collectives that follow."""
