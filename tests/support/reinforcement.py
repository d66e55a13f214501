"""Tiny GRPO jobs, and a plain loop on stock transformers to compare them with."""

import json
from itertools import groupby

import torch
import yaml

from finetune_trainer.training.engine import Engine
from support.data import jsonl
from support.engines import whole
from support.runs import TinyJob

REWARDS = '''
def by_ids(completion_ids, ties, **_):
    """A tiny model gets nothing right, so this depends on the tokens alone. Rows with `ties` always get 0.1."""
    return [0.1 if tie else sum(ids) % 7 / 3 for ids, tie in zip(completion_ids, ties)]


def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]


def constant(completions, **_):
    return [0.1] * len(completions)


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[-1] % 5 for ids in completion_ids]
'''
GROUP_SIZE = 4
# A tenth of the vocabulary ends an answer, so the answers differ in length and some reach the limit.
STOPS = {"eos_token_id": [2, *range(300, 512, 4)]}


def prompt_rows(count=7, first=0):
    return [
        {"prompt": f"What is {number} and {'1' * (number % 4 * 5 + 1)}?", "ties": number % 3 == 1}
        for number in range(first, first + count)
    ]


def grpo_job(folder, family="llama", model_settings=None, rows=None, graders=("by_ids",), **sections):
    """Two steps of three prompts, of which every third has a tied group."""
    folder.mkdir(exist_ok=True)
    job = TinyJob.create(folder, family, STOPS | (model_settings or {}))
    (folder / "rows.jsonl").write_text(jsonl(rows or prompt_rows()))
    (folder / "rewards.py").write_text(REWARDS)
    training = {"objective": "grpo", "maxSteps": 2, "batchSize": 3, "shuffle": False, "maxGradNorm": 0}
    defaults = {
        "training": training | {"learningRate": 3e-3, "reinforcement": {"groupSize": GROUP_SIZE}},
        "generation": {"maxNewTokens": 9},
        "monitoring": {"samplesPerStep": 100},
        "code": {"uri": "rewards.py"},
    }
    spec = yaml.safe_load(job.manifest.read_text())["spec"] | defaults
    spec["graders"] = [{"function": f"rewards:{own}"} if isinstance(own, str) else own for own in graders]
    return TinyJob.write(folder, "job", spec).variant("job", **sections)


def samples_by_step(job):
    lines = [json.loads(line) for line in (job.output / "samples.jsonl").read_text().splitlines()]
    return [list(of_step) for _, of_step in groupby(lines, lambda line: line["step"])]


def record_updates(monkeypatch):
    """Returns a function for `train(after=...)`, which gives the whole weights and gradients that each update saw."""
    updates, start = [], Engine.__init__

    def recording(engine, *arguments):
        def keep(*_):
            trained = [(name, own) for name, own in engine.model.named_parameters() if own.requires_grad]
            updates.append(({n: whole(own) for n, own in trained}, {n: whole(own.grad) for n, own in trained}))

        start(engine, *arguments)
        engine.optimizer.register_step_pre_hook(keep)

    monkeypatch.setattr(Engine, "__init__", recording)
    return lambda: updates


def load_weights(model, weights):
    for name, value in weights.items():
        model.get_parameter(name).data.copy_(value)


def answer_logprobs(model, line, temperature=1, **inputs):
    prompt, answer = line["promptIds"], line["answerIds"]
    logits = model(input_ids=torch.tensor([prompt + answer[:-1]]), **inputs).logits[0, len(prompt) - 1 :].float()
    return (logits / temperature).log_softmax(dim=-1)[range(len(answer)), answer]


def plain_advantages(lines, scales=True):
    rewards = torch.tensor([torch.nan if line["reward"] is None else line["reward"] for line in lines]).double()
    advantages = []
    for group in rewards.view(-1, GROUP_SIZE):
        scored = group[~group.isnan()]
        divisor = scored.std() + 1e-4 if scales and len(scored) > 1 else 1
        advantages += ((group - scored.mean()) / divisor).nan_to_num().tolist()
    return advantages


def plain_step(model, lines, weights, start, kl=0, temperature=1, scales=True, inputs_of=lambda line: {}):
    """Returns the loss and the gradients of one step on its samples, taking one answer at a time."""
    load_weights(model, start)
    with torch.no_grad():
        references = [answer_logprobs(model, line, temperature, **inputs_of(line)) for line in lines]
    load_weights(model, weights)
    model.zero_grad()
    total = 0
    for line, advantage, reference in zip(lines, plain_advantages(lines, scales), references, strict=True):
        logprobs = answer_logprobs(model, line, temperature, **inputs_of(line))
        difference, ratio = reference - logprobs, (logprobs - logprobs.detach()).exp()
        total = total + (-advantage * logprobs + kl * ratio * (difference.exp() - difference - 1)).sum()
    loss = total / sum(len(line["answerIds"]) for line in lines)
    loss.backward()
    return loss.item(), {name: model.get_parameter(name).grad.clone() for name in weights}
