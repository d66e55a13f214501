"""A task that SmolLM2-135M-Instruct learns by GRPO in about eight steps: to name who gave something.

No constant answer wins, and the held-out prompts have other names and things. The rows are made from a template.
"""

import random

_NAMES = "Ann Bob Tom Sam Max Ben Kim Dan Tim Jack Mary John Paul Mark Anna Alex Jane Sarah David Peter".split()  # noqa: SIM905
_THINGS = "cat dog hat pen cup key map bag book ball ring coat".split()  # noqa: SIM905

REWARDS = r"""
import re


def first_word(completions, answer, **columns):
    words = [re.match(r"\s*(\w*)", completion[0]["content"])[1] for completion in completions]
    return [float(word == giver) for word, giver in zip(words, answer)]
"""
SETTINGS = {
    "lora": {"rank": 16, "alpha": 32},
    "graders": [{"function": "rewards:first_word"}],
    "generation": {"maxNewTokens": 4},
}
TRAINING = {"objective": "grpo", "batchSize": 2, "learningRate": 3e-4, "schedule": "constant", "warmupRatio": 0}


def rows(count, *, held_out=False):
    names, things = (_NAMES[14:], _THINGS[8:]) if held_out else (_NAMES[:14], _THINGS[:8])
    draw = random.Random(1000 if held_out else 0)
    for _ in range(count):
        giver, taker = draw.sample(names, 2)
        question = f"{giver} gave {taker} a {draw.choice(things)}. Who gave it?"
        # The empty system turn keeps the template from adding its own, longer one.
        yield {"prompt": [{"role": "system", "content": ""}, {"role": "user", "content": question}], "answer": giver}
