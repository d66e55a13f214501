"""Tiny distillation jobs, and a plain loop on stock transformers with TRL's loss to compare them with."""

import json
import os

import torch
import yaml

from support.data import jsonl
from support.models import save_tiny_model
from support.reinforcement import STOPS, load_weights
from support.runs import TinyJob
from support.stock import random_rows
from support.tokenizers import save_tiny_tokenizer

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

BATCH = 4
_PREFIX = list(range(40, 52))


def token_rows(seed=0):
    """Two steps of rows that share a prefix, part of which is trained."""
    rows = random_rows([9, 40, 3, 23, 31, 5, 17, 12], seed)
    return [{"input_ids": _PREFIX + ids, "labels": [-100] * 10 + _PREFIX[10:] + labels} for ids, labels in rows]


def distillation_job(folder, student="llama", teacher="qwen3", settings=None, sizes=({}, {}), **sections):
    """Two steps on rows of tokens or, with `onPolicy`, on prompts. The teacher is in the folder `teacher`."""
    folder.mkdir(exist_ok=True)
    job = TinyJob.create(folder, student, STOPS | sizes[0])
    if not (folder / "teacher").exists():
        save_tiny_model(folder / "teacher", teacher, initializer_range=0.15, **sizes[1])
    save_tiny_tokenizer(folder / "teacher")
    training = {"objective": "distillation", "maxSteps": 2, "batchSize": BATCH, "shuffle": False, "maxGradNorm": 0}
    spec = yaml.safe_load(job.manifest.read_text())["spec"] | {"teacher": {"uri": "teacher"}}
    spec["training"] |= training | {"distillation": settings or {}}
    rows = token_rows()
    if (settings or {}).get("onPolicy"):
        spec |= {"generation": {"maxNewTokens": 9}, "monitoring": {"samplesPerStep": 100}}
        rows = prompts(2 * BATCH)
    (folder / "rows.jsonl").write_text(jsonl(rows))
    return TinyJob.write(folder, "job", spec).variant("job", **sections)


def prompts(count, first=0):
    return [{"prompt": f"What is {number} and {'1' * (number % 4 * 5 + 1)}?"} for number in range(first, first + count)]


def trained_rows(job):
    """The rows of each step, which for a job that samples are its prompts with their answers."""
    if (samples := job.output / "samples.jsonl").exists():
        lines = map(json.loads, samples.read_text().splitlines())
        pairs = ((line["promptIds"], line["answerIds"]) for line in lines)
        rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]
    else:
        rows = token_rows()
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def trl_loss(own, taught, beta=0, temperature=1):
    from trl.experimental.gkd import GKDTrainer  # The GPU images, in which some tests run, do not have TRL.

    return GKDTrainer.generalized_jsd_loss(own, taught, None, beta, temperature, reduction="sum")


def reverse_kl(own, taught):
    return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (own, taught))).sum()


def plain_loss(student, teacher, rows, summed_loss=trl_loss, **settings):
    """Returns the mean loss, and the fraction of equal first choices, taking one row at a time."""
    total, agreements = 0, []
    for row in rows:
        ids, trained = torch.tensor([row["input_ids"][:-1]]), torch.tensor(row["labels"][1:]) != -100
        with torch.no_grad():
            taught = teacher(input_ids=ids).logits[0, trained].float()
        own = student(input_ids=ids).logits[0, trained].float()
        own, taught = own[:, : taught.size(1)], taught[:, : own.size(1)]
        total = total + summed_loss(own, taught, **settings)
        agreements += (own.argmax(dim=1) == taught.argmax(dim=1)).tolist()
    return total / len(agreements), sum(agreements) / len(agreements)


def plain_step(student, teacher, rows, weights, **settings):
    """Returns the loss with the gradients, and the agreement."""
    load_weights(student, weights)
    student.zero_grad()
    loss, agreement = plain_loss(student, teacher, rows, **settings)
    loss.backward()
    return (loss.item(), {name: student.get_parameter(name).grad.clone() for name in weights}), agreement
