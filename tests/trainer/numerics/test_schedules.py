"""Fractional epochs, warm-up steps, a least rate and Adam's settings, compared with transformers' Trainer."""

import json

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, get_scheduler

from finetune_api.spec.training import TrainingSpec
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.packing.steps import StepSchedule
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.optimizer import learning_rates
from support.commands import finetune
from support.runs import TinyJob
from support.stock import assert_matches_stock


def padded(examples):
    ids, labels = zip(*(map(torch.from_numpy, sequence) for (sequence,) in examples), strict=True)
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORED)}


def test_a_run_has_the_steps_rates_and_weights_of_transformers_trainer(tmp_path):
    adam = {"beta1": 0.8, "beta2": 0.9, "epsilon": 1e-3}
    training = {"epochs": 1.6, "warmupSteps": 2, "minLearningRateRatio": 0.25, "adam": adam, "shuffle": False}
    job = TinyJob.create(tmp_path, training=training, runtime={"precision": "fp32"})
    job.train()
    arguments = TrainingArguments(
        str(tmp_path / "stock"),
        num_train_epochs=1.6,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        warmup_steps=2,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.25},
        **{f"adam_{name}": value for name, value in adam.items()},
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=True,
    )
    model = AutoModelForCausalLM.from_pretrained(job.base, dtype=torch.float32)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    trainer = Trainer(model, arguments, padded, list(open_prepared(job.planned()).train))
    trainer.train()
    stock, ours = trainer.state.log_history[:-1], job.metrics()

    def changes(weights):
        return {name: weights[name].detach() - start for name, start in before.items()}

    assert [step["learningRate"] for step in ours] == pytest.approx([step["learning_rate"] for step in stock])
    assert_matches_stock(
        (ours[-1]["loss"], changes(job.weights())), (stock[-1]["loss"], changes(dict(model.named_parameters())))
    )
    assert json.loads(finetune("check", "-f", job.manifest, "-o", "json").out)["steps"] == len(ours) == 7


@pytest.mark.parametrize("warmup", [0, 3, 15])
@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "linear", "minLearningRateRatio": 0.1}, "polynomial", {"lr_end": 0.05}),
    ],
)
def test_warmup_steps_give_transformers_rates(settings, name, options, warmup):
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=0.5) for _ in range(2))
    rate = learning_rates(ours, TrainingSpec(warmupSteps=warmup, **settings), 12)
    scheduler = get_scheduler(name, theirs, warmup, 12, options)

    for step in range(1, 13):
        assert rate(step) == pytest.approx(scheduler.get_last_lr()[0])
        theirs.step()
        scheduler.step()


@pytest.mark.parametrize("epochs", [0.01, 0.5, 1.1, 2.7, 3])
def test_steps_are_counted_as_by_transformers_trainer_with_either_kind_of_batch(tmp_path, epochs):
    arguments = TrainingArguments(str(tmp_path), num_train_epochs=epochs, per_device_train_batch_size=2, use_cpu=True)
    trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=[{}] * 99)
    *_, steps = trainer.set_initial_training_values(arguments, trainer.get_train_dataloader())

    for size in ({"batchSize": 2}, {"tokensPerStep": 11}):
        assert StepSchedule(np.full(99, 5), TrainingSpec(epochs=epochs, **size)).total == steps


def test_check_prints_the_steps_that_a_run_on_a_token_budget_takes(tmp_path):
    training = {"batchSize": None, "tokensPerStep": 150, "epochs": 1.3}
    job = TinyJob.create(tmp_path, training=training, dataset={"evalFraction": 0.2})
    job.train()

    printed = [line.split() for line in finetune("check", "-f", job.manifest).out.splitlines()]
    assert ["Steps:", str(len(job.metrics()))] in printed
