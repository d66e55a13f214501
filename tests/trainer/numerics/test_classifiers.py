"""A classifier's loss and every gradient match stock transformers on one row at a time, for each kind of head."""

import pytest
import torch
from transformers import AutoTokenizer

from finetune_trainer.model.quantized_targets import round_weights
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.trainer import Trainer
from support import classifiers
from support.classifiers import loss_and_gradients, save_base, stock_at
from support.engines import record_steps, step_was_checked
from support.labelled import LETTERS, classifier_job, labelled_rows
from support.ranks import run_ranks
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

NAMES = sorted(LETTERS)
LORA = {"rank": 4, "alpha": 8}


def stock_loss(model, tokenizer, row):
    if isinstance(row["label"], list):
        label = [float(name in row["label"]) for name in NAMES]
    else:
        label = NAMES.index(row["label"])
    return model(input_ids=torch.tensor([tokenizer.encode(row["text"])]), labels=torch.tensor([label])).loss


def compare(folder, family, multi_label, ranks, context, lora, settings=None, **sections):
    """The second step is compared, since at the first LoRA's A has no gradient."""
    rows = labelled_rows(8, 2, multi_label)
    rows[0]["text"] += "<|im_start|>a<|endoftext|>"  # One of these two is each model's pad token.
    sections |= {"training": {"epochs": 2, "maxGradNorm": 0}, "runtime": {"contextParallel": context}}
    job = classifier_job(
        folder, family, rows, labelled_rows(1, 1, multi_label), **sections | ({"lora": lora} if lora else {})
    )
    save_base(job.base, family, **settings or {})
    assignment = job.planned(ranks)
    record = run_ranks(ranks, lambda: record_steps(Trainer(assignment, open_prepared(assignment))))[0]

    model, trained = stock_at(job.base, record.weights[1], len(NAMES), lora)
    tokenizer = AutoTokenizer.from_pretrained(job.base)
    loss = torch.stack([stock_loss(model, tokenizer, row) for row in rows]).mean()
    assert_matches_stock(record.result(2), loss_and_gradients(loss, trained))
    assert record.runtime.packing
    assert step_was_checked(record.runtime)


@pytest.mark.parametrize(
    ("family", "multi_label", "ranks", "context", "lora"),
    [
        ("minilm", False, 1, 1, LORA),
        ("roberta", True, 2, 2, None),
        ("modernbert", False, 2, 1, LORA),
        ("modernbert-mean", True, 1, 1, None),
        ("esm", False, 2, 1, None),
        ("qwen3", True, 1, 1, LORA),
    ],
)
def test_the_loss_and_every_gradient_match_stock(tmp_path, family, multi_label, ranks, context, lora):
    compare(tmp_path, family, multi_label, ranks, context, lora)


def test_a_mean_is_taken_over_the_tokens_of_all_ranks(tmp_path):
    """Context parallelism is not exact for ModernBERT's sliding window, so this one has none."""
    compare(tmp_path, "modernbert-mean", False, 2, 2, None, {"global_attn_every_n_layers": 1})


def test_the_head_of_a_4_bit_base_is_not_quantized(tmp_path, monkeypatch):
    load = classifiers.stock_classifier

    def in_nf4(*arguments):
        model = load(*arguments)
        round_weights(model.distilbert, "nf4", torch.float32)
        return model

    monkeypatch.setattr(classifiers, "stock_classifier", in_nf4)
    compare(tmp_path, "distilbert", False, 1, 1, LORA, model={"quantization": "nf4"})
