"""grpo: make the answers likelier that earn a higher reward than the other answers to the same prompt."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Self

from finetune_api.spec.training import ReinforcementSpec
from finetune_trainer.objectives.objective import LossSums
from finetune_trainer.objectives.on_policy import (
    ADVANTAGES,
    REFERENCE_TOKEN_LOGPROBS,
    SAMPLER_LOGPROBS,
    OnPolicyObjective,
    comparison_sums,
)

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward

_MAX_IMPORTANCE_WEIGHT = 2
_STD_EPSILON = 1e-4
_CHECK_TEMPERATURE, _CHECK_KL = 1.25, 0.1


class Reinforcement(OnPolicyObjective):
    @property
    def _settings(self) -> ReinforcementSpec:
        assert self.training.reinforcement is not None
        return self.training.reinforcement

    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        scored = [reward for reward in rewards if reward is not None]
        if len(set(scored)) < 2:  # The mean of equal numbers may differ from them by rounding.
            return [0.0] * len(rewards)
        mean, scale = fmean(scored), stdev(scored) + _STD_EPSILON if self._settings.scale_rewards else 1
        return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]

    def loss(self, forward: "Forward") -> LossSums:
        """Each sampled batch gets one update, so PPO's ratio is exactly 1 and its clipping would never act."""
        logprobs = forward.token_logprobs(self.temperature)
        # This is truncated importance sampling. It corrects for the sampler's different rounding.
        weights = (logprobs.detach() - forward.token_values(SAMPLER_LOGPROBS)).exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)
        losses = -weights * forward.token_values(ADVANTAGES) * logprobs
        metrics = comparison_sums(forward, logprobs)
        if self._settings.kl:
            log_ratios = forward.token_values(REFERENCE_TOKEN_LOGPROBS) - logprobs
            # The last factor is PPO's ratio. Its value is 1, but without its gradient the KL's would be biased.
            kl = (log_ratios.expm1() - log_ratios) * (logprobs - logprobs.detach()).exp()
            losses = losses + self._settings.kl * kl
            metrics["kl"] = kl.sum()
        return LossSums(losses.sum(), metrics)

    def for_miniature(self) -> Self:
        """Returns the objective with a mild temperature and KL weight, as steep ones would amplify rounding errors."""
        settings = self._settings.model_copy(update={"kl": self._settings.kl and _CHECK_KL})
        temperature = 1 if self.temperature == 1 else _CHECK_TEMPERATURE
        training = self.training.model_copy(update={"reinforcement": settings})
        return replace(self, training=training, temperature=temperature)


OBJECTIVE = Reinforcement
