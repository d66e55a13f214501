"""The divergence between a teacher's next-token distributions and the trained model's.

With the model's p, the teacher's q and m = (1 - beta) p + beta q, a token's loss is the generalized Jensen-Shannon
divergence, beta KL(q || m) + (1 - beta) KL(p || m). By convention, beta 0 gives KL(q || p) and beta 1 gives KL(p || q).

If the two heads are padded to different sizes, both distributions are over the rows that both have.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch.nn import functional

from finetune_trainer.kernels.layers.cross_entropy import CHUNK_LOGITS, LogitTransform
from finetune_trainer.packing.packs import Pack

_UNCHANGED = LogitTransform()
_CHUNK_TOKENS = 384
"""With this many tokens, the head's matmuls are limited by arithmetic, so larger chunks would mostly take memory."""


@dataclass(frozen=True)
class LogitFactors:
    """The logits of a pack's targets, kept as the head's input and weights, which are far smaller."""

    hidden: torch.Tensor
    weight: torch.Tensor | None = None
    """None for a head that cannot be computed in chunks. `hidden` then holds the logits themselves."""
    bias: torch.Tensor | None = None
    transform: LogitTransform = _UNCHANGED

    def logits(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        hidden = self.hidden[rows]
        if self.weight is None:
            return hidden.to(torch.float32, copy=True)
        return self.transform.apply_(functional.linear(hidden, self.weight, self.bias).float())


class Teacher(Protocol):
    def logit_factors(self, pack: Pack) -> LogitFactors:
        """Collective. Returns the teacher's logits for this rank's targets of the pack, without gradients."""


@dataclass(frozen=True)
class Divergence:
    teacher: Teacher
    beta: float
    temperature: float
    sampling_temperature: float | None = None
    """The temperature of `Compared.logprobs`. With None they are not computed."""


class Compared(NamedTuple):
    """How the model differs from its teacher on some targets. Only the loss has a gradient."""

    summed_loss: torch.Tensor
    agreements: torch.Tensor
    """The number of positions at which both have the same first choice."""
    logprobs: torch.Tensor
    """The model's log-probability of each target."""


def compare_whole(logits: torch.Tensor, teacher: LogitFactors, targets: torch.Tensor, how: Divergence) -> Compared:
    """Applies the definition to whole logits, and leaves the gradient to autograd."""
    logits, teacher_logits = logits.float(), teacher.logits()
    size = min(logits.size(1), teacher_logits.size(1))
    log_p, log_q = ((own[:, :size] / how.temperature).log_softmax(dim=1) for own in (logits, teacher_logits))

    def kl(log_a: torch.Tensor, log_b: torch.Tensor) -> torch.Tensor:
        return functional.kl_div(log_b, log_a, reduction="sum", log_target=True)

    if how.beta in (0, 1):
        loss = kl(log_p, log_q) if how.beta else kl(log_q, log_p)
    else:
        log_m = torch.logaddexp(log_p + math.log1p(-how.beta), log_q + math.log(how.beta))
        loss = how.beta * kl(log_q, log_m) + (1 - how.beta) * kl(log_p, log_m)
    agreements = (log_p.argmax(dim=1) == log_q.argmax(dim=1)).sum().float()
    return Compared(loss, agreements, _logprobs(logits.detach(), targets, how))


class ChunkDivergence:
    """The loss of one chunk of logits and its gradient, as `chunked_loss` takes them. It also records the metrics."""

    def __init__(
        self, teacher: LogitFactors, targets: torch.Tensor, how: Divergence, transform: LogitTransform, size: int
    ) -> None:
        """`transform` and `size` are those of the trained model's head."""
        self._teacher = teacher
        self._targets = targets
        self._how = how
        self._transform = transform
        # This holds several tensors of a chunk's size at once, where the cross-entropy holds one.
        self.chunk_tokens = min(max(CHUNK_LOGITS // size // 2, 1), _CHUNK_TOKENS)
        self.agreements = targets.new_zeros((), dtype=torch.float32)
        self.logprobs = torch.zeros_like(targets, dtype=torch.float32)

    def __call__(
        self, logits: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor, temperature: float = 1, /
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`rows` holds each token's index among the pack's targets. This overwrites fp32 logits."""
        assert temperature == 1, "the divergence has a temperature of its own"
        rows, how = rows.squeeze(1), self._how
        scores, teacher_scores = self._transform.apply_(logits.float()), self._teacher.logits(rows)
        self.logprobs[rows] = _logprobs(scores, self._targets[rows], how)
        size = min(scores.size(1), teacher_scores.size(1))
        scores, teacher_scores = scores[:, :size], teacher_scores[:, :size]
        slope = self._transform.slope(scores)
        self.agreements += (scores.argmax(dim=1) == teacher_scores.argmax(dim=1)).sum()
        log_q = _log_softmax(teacher_scores, how.temperature)
        del teacher_scores
        losses, gradient = _losses_and_gradient(_log_softmax(scores, how.temperature), log_q, how.beta)
        gradient *= weights / how.temperature
        if self._transform != _UNCHANGED:
            gradient *= slope
        if size < logits.size(1):
            gradient = functional.pad(gradient, (0, logits.size(1) - size))
        return losses, gradient.to(logits.dtype)


def _losses_and_gradient(log_p: torch.Tensor, log_q: torch.Tensor, beta: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's divergence, and its gradient for the scores of p. Both arguments are overwritten."""
    if beta == 0:
        q = log_q.exp()
        return log_q.sub_(log_p).mul_(q).sum(dim=1), log_p.exp_().sub_(q)
    teacher_term, weight = torch.zeros((), device=log_p.device), 1.0
    if beta < 1:
        log_m = torch.logaddexp(log_p + math.log((1 - beta) / beta), log_q).add_(math.log(beta))
        teacher_term, weight = beta * log_q.exp().mul_(log_q.sub_(log_m)).sum(dim=1), 1 - beta
        log_q = log_m
    # The terms that come from m's dependence on p cancel, so this is the gradient of KL(p || m) for a fixed m.
    log_ratios = log_q.neg_().add_(log_p)
    p = log_p.exp_()
    terms = log_ratios.mul_(p)
    kl = terms.sum(dim=1)
    return teacher_term + weight * kl, terms.addcmul_(p, -kl[:, None]).mul_(weight)


def _log_softmax(scores: torch.Tensor, temperature: float) -> torch.Tensor:
    return (scores if temperature == 1 else scores.div_(temperature)).log_softmax(dim=1)


def _logprobs(logits: torch.Tensor, targets: torch.Tensor, how: Divergence) -> torch.Tensor:
    if how.sampling_temperature is None:
        return logits.new_zeros(len(targets))
    return -functional.cross_entropy(logits / how.sampling_temperature, targets, reduction="none")
