"""The losses on pairs. Tensors are [pairs, 2] with the chosen answer first, or [pairs]."""

import torch
from torch import Tensor
from torch.nn import functional

from finetune_api.spec.training import PreferenceSpec, TrainingSpec
from finetune_trainer.model.forward import Forward
from finetune_trainer.objectives.objective import LossSums
from finetune_trainer.objectives.preference.values import MEAN_CHOSEN_TOKENS, REFERENCE

_LEAST_NLL = 1e-7
"""The lower bound on an answer's mean NLL, without which the odds of a certain answer would be infinite."""


def summed_loss(forward: Forward, training: TrainingSpec) -> LossSums:
    preference = training.preference
    assert preference is not None
    assert preference.beta is not None
    token_logprobs = forward.token_logprobs()
    logprobs = forward.sequence_sums(token_logprobs)
    lengths = forward.sequence_sums(torch.ones_like(token_logprobs))
    if training.objective == "dpo":
        scores = logprobs - forward.sequence_values(REFERENCE)
        losses = _dpo(scores, lengths, preference, preference.beta)
    elif training.objective == "simpo":
        scores = logprobs / lengths
        losses = -functional.logsigmoid(preference.beta * _margin(scores) - preference.gamma)
    else:
        scores = logprobs / lengths
        losses = _orpo(scores, preference.beta)
    if preference.nll_weight:
        # The trainer divides by the step's pairs, which makes this a mean over all of the step's chosen tokens.
        mean_tokens = forward.sequence_values(MEAN_CHOSEN_TOKENS)[:, 0]
        losses = losses - preference.nll_weight * logprobs[:, 0] / mean_tokens
    margins = preference.beta * _margin(scores.detach())
    return LossSums(losses.sum(), {"rewardAccuracy": (margins > 0).sum(), "rewardMargin": margins.sum()})


def _dpo(log_ratios: Tensor, lengths: Tensor, preference: PreferenceSpec, beta: float) -> Tensor:
    if preference.loss == "ipo":
        return (_margin(log_ratios / lengths) - 1 / (2 * beta)).square()
    if preference.loss == "hinge":
        return functional.relu(1 - beta * _margin(log_ratios))
    return -functional.logsigmoid(beta * _margin(log_ratios))


def _orpo(mean_logprobs: Tensor, beta: float) -> Tensor:
    below_certainty = mean_logprobs.clamp(max=-_LEAST_NLL)
    log_odds = below_certainty - torch.log(-torch.expm1(below_certainty))
    return -mean_logprobs[:, 0] - beta * functional.logsigmoid(_margin(log_odds))


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
