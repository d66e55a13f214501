"""A toy objective: each row is two sequences, and the first should become likelier than the second."""

import torch

from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.examples import TokenSequence
from finetune_trainer.objectives.causal_lm import CausalLm
from finetune_trainer.objectives.objective import LossSums


class AnswerAndItsReverse(RowEncoder):
    sequences_per_example = 2

    def examples(self, row):
        (answer,) = self.chat_sequences(row.chat(), row)
        return [(answer, TokenSequence(answer.input_ids[::-1], answer.input_ids[::-1]))]


class Margin(CausalLm):
    encoder = AnswerAndItsReverse

    def count(self, documents):
        return 1

    def loss(self, forward):
        first, second = forward.sequence_sums(forward.token_logprobs()).unbind(dim=1)
        loss = torch.nn.functional.softplus((second - first) / 50).sum()
        return LossSums(loss, {"toyMargin": (first - second).sum()})


OBJECTIVE = Margin
