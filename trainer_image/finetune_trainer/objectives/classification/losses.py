"""The losses of transformers' sequence classifiers, as sums over examples. Tensors are [examples, labels]."""

import torch
from torch.nn import functional

from finetune_trainer.data.labels.store import LABEL_VECTOR
from finetune_trainer.model.forward import Forward
from finetune_trainer.objectives.objective import LossSums


def summed_loss(forward: Forward, *, multi_label: bool) -> LossSums:
    scores = forward.sequence_scores()[:, 0]
    targets = forward.sequence_vectors(LABEL_VECTOR, scores.shape[1])[:, 0]
    if multi_label:
        loss = functional.binary_cross_entropy_with_logits(scores, targets, reduction="sum") / scores.shape[1]
        is_right = torch.all((scores > 0) == (targets > 0), dim=1)
    else:
        loss = -(scores.log_softmax(dim=1) * targets).sum()
        is_right = targets.gather(1, scores.argmax(dim=1, keepdim=True))
    return LossSums(loss, {"accuracy": is_right.sum()})
